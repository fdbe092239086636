-- One row for each run of `test --agent`.
CREATE TABLE suite_runs (
    id VARCHAR NOT NULL,
    started_at TIMESTAMP NOT NULL,
    labels VARCHAR NOT NULL,  -- a JSON object, as are the next two columns
    summary VARCHAR USING COMPRESSION zstd,  -- the run without its attempts
    run VARCHAR USING COMPRESSION zstd,  -- like summary, NULL if it is in suite_run_chunks
    position BIGINT NOT NULL,
    content_bytes BIGINT NOT NULL  -- the size of summary and run
);

-- The values of suite_runs that are longer than 8 KiB, with the columns of trace_chunks.
CREATE TABLE suite_run_chunks (
    position BIGINT NOT NULL,
    trace_id VARCHAR,
    name VARCHAR NOT NULL,
    number INTEGER NOT NULL,
    data VARCHAR NOT NULL USING COMPRESSION zstd
);
