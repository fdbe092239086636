-- The masks whose secrets other traces may contain. Each pair of session and mask occurs once.
CREATE TABLE trace_masks (
    trace_id VARCHAR NOT NULL,  -- the first trace that had the mask
    position BIGINT NOT NULL,  -- of that trace's row at the time
    session_id VARCHAR,
    mask VARCHAR NOT NULL
);

-- The progress of collector/remasking.py: one row.
CREATE TABLE remasking (
    position BIGINT NOT NULL,  -- every row of traces up to this one was searched
    stale_trace_ids VARCHAR[] NOT NULL,  -- their rows may have a secret that the journal has not
    needs_compaction BOOLEAN NOT NULL  -- a free block of this file may have a secret
);
INSERT INTO remasking VALUES (0, [], false);
