-- One row for each judgment. The table is also the judge's cache.
CREATE TABLE judgements (
    item VARCHAR NOT NULL,  -- a hash of the rubric name and the judge input
    rubric VARCHAR NOT NULL,
    version VARCHAR NOT NULL,  -- a hash of the rubric text
    model VARCHAR NOT NULL,
    verdict VARCHAR NOT NULL,
    reason VARCHAR USING COMPRESSION zstd,  -- like the next two, NULL if it is in judgement_chunks
    question VARCHAR USING COMPRESSION zstd,
    exhibit VARCHAR USING COMPRESSION zstd,  -- JSON: the anonymized transcript that was sent
    subject VARCHAR,  -- the case, or the tools that the trace called
    trace_id VARCHAR,
    judged_at TIMESTAMP NOT NULL,
    position BIGINT NOT NULL,
    content_bytes BIGINT NOT NULL  -- the size of reason, question and exhibit
);

-- The values of judgements that are longer than 8 KiB, with the columns of trace_chunks.
CREATE TABLE judgement_chunks (
    position BIGINT NOT NULL,
    trace_id VARCHAR,
    name VARCHAR NOT NULL,
    number INTEGER NOT NULL,
    data VARCHAR NOT NULL USING COMPRESSION zstd
);

-- A human label for an item. It remains valid when the rubric text or the model changes.
CREATE TABLE human_labels (
    item VARCHAR NOT NULL,
    label VARCHAR NOT NULL,
    labelled_at TIMESTAMP NOT NULL
);

-- The cost of judging live traffic, by UTC day.
CREATE TABLE judge_spending (day DATE NOT NULL, dollars DOUBLE NOT NULL);
