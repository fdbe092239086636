"""The LLM judge's verdicts, human labels for the same items, and the cost of live judging."""

import itertools
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from spanwarden.errors import NotFoundError
from spanwarden.storage.chunked_records import delete_records, insert_records, select_records
from spanwarden.storage.operations import operation
from spanwarden.storage.queries.traces import TraceFilter
from spanwarden.storage.sql import build_limit_clause
from spanwarden.storage.trace_chunks import JUDGMENTS
from spanwarden.storage.trace_rows import to_naive_utc

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from spanwarden.storage.database import Store

JudgeLabel = Literal["pass", "fail", "unknown"]

_IN_LIST_SQL = "IN (SELECT unnest(string_split(?, ',')))"
_JUDGE_VERSION_SQL = "rubric = ? AND version = ? AND model = ?"
_FIRST_OF_ITEM_SQL = "QUALIFY position = min(position) OVER (PARTITION BY item)"
_WIRE_NAMES = {"judge_version": "instrument", "judgments": "rulings", "item_ids": "items"}


class TranscriptMessage(msgspec.Struct, omit_defaults=True, frozen=True):
    """A message or tool call of a conversation, or a generated `note` about the next ones."""

    role: Literal["user", "tool", "agent", "note"]
    text: str | None
    """The message or the tool's result; `None` if it was not captured."""
    tool: str | None = None
    args: str | None = None
    failed: bool = False
    truncated: bool = msgspec.field(default=False, name="cut_short")


class JudgeInput(msgspec.Struct, frozen=True):
    """The item that the judge or a human labeler receives. It contains no verdict."""

    id: str
    rubric: str
    question: str
    transcript: list[TranscriptMessage] = msgspec.field(name="exhibit")
    subject: str | None = None
    trace_id: str | None = None


class JudgeVersion(msgspec.Struct, frozen=True):
    """A rubric version and a model. A calibration is valid for one such combination."""

    rubric: str
    version: str
    model: str


class Judgment(msgspec.Struct, frozen=True):
    verdict: JudgeLabel
    reason: str


class JudgmentCounts(msgspec.Struct):
    judge_version: JudgeVersion = msgspec.field(name="instrument")
    passed: int
    failed: int
    unknown: int
    items: int
    """The number of distinct items, each of which can be labeled once."""
    labelled: int


class LabelPair(msgspec.Struct):
    human: str
    judge: str
    subject: str | None = None
    question: str | None = None


@operation("save_rulings", wire_names=_WIRE_NAMES)
def save_judgments(
    store: Store, judge_version: JudgeVersion, judgments: list[tuple[JudgeInput, Judgment]]
) -> None:
    """Store judgments, replacing those of the same judge version on the same trace or case item."""
    version_values = msgspec.structs.astuple(judge_version)
    rows = {}
    for item, judgment in judgments:
        content = {"text": [judgment.reason, item.question], "messages": item.transcript}
        masked = store.masker.mask_data(msgspec.to_builtins(content), ("text", "args"))
        rows[item.trace_id or item.id] = [
            *(item.id, *version_values, judgment.verdict, *masked["text"]),
            *(msgspec.json.encode(masked["messages"]).decode(), item.subject, item.trace_id),
        ]
    condition = f"{_JUDGE_VERSION_SQL} AND coalesce(trace_id, item) {_IN_LIST_SQL}"
    with store.open_transaction() as cursor:
        delete_records(cursor, JUDGMENTS, condition, [*version_values, ",".join(rows)])
        now = to_naive_utc(datetime.now(UTC))
        insert_records(cursor, JUDGMENTS, [(*row, now) for row in rows.values()])


def _select_judgments(
    store: Store, judge_version: JudgeVersion, columns: str, clauses: str, *parameters: object
) -> list[tuple[Any, ...]]:
    """Return `columns` of the rows that `clauses` select. Its first parameters are the version."""
    with store.open_snapshot() as cursor:
        all_parameters = [*msgspec.structs.astuple(judge_version), *parameters]
        return select_records(cursor, JUDGMENTS, columns, clauses, all_parameters)


@operation("read_rulings", wire_names=_WIRE_NAMES)
def read_judgments(
    store: Store, judge_version: JudgeVersion, item_ids: list[str]
) -> dict[str, Judgment]:
    """Return one judge version's stored judgments on the requested items, by item id."""
    clauses = f"WHERE {_JUDGE_VERSION_SQL} AND item {_IN_LIST_SQL}"
    rows = _select_judgments(
        store, judge_version, "item, verdict, reason", clauses, ",".join(item_ids)
    )
    return {item_id: Judgment(verdict, reason) for item_id, verdict, reason in rows}


@operation("list_judges")
def list_judges(store: Store, rubric: str | None = None) -> list[JudgmentCounts]:
    """Return the counts of each judge version of `rubric`, the most recently used first."""
    rows = store.query_rows(
        """
        SELECT rubric, version, model, count_if(verdict = 'pass'), count_if(verdict = 'fail'),
            count_if(verdict = 'unknown'), count(DISTINCT item),
            count(DISTINCT item) FILTER (label IS NOT NULL)
        FROM judgements LEFT JOIN human_labels USING (item) WHERE rubric = coalesce(?, rubric)
        GROUP BY ALL ORDER BY max(judged_at) DESC
        """,
        rubric,
    )
    return [JudgmentCounts(JudgeVersion(*row[:3]), *row[3:]) for row in rows]


@operation("list_failures", wire_names=_WIRE_NAMES)
def list_failures(
    store: Store, judge_version: JudgeVersion, limit: int = 0
) -> list[tuple[str, str]]:
    """Return the trace or case id and the judge's reason for each `fail` verdict, newest first."""
    return _select_judgments(
        store,
        judge_version,
        "coalesce(trace_id, subject, item), reason",
        f"WHERE {_JUDGE_VERSION_SQL} AND verdict = 'fail' "
        f"ORDER BY judged_at DESC {build_limit_clause(limit)}",
    )


@operation("sample_items", wire_names=_WIRE_NAMES)
def sample_judge_inputs(
    store: Store, judge_version: JudgeVersion, limit: int = 1, unlabelled: bool = True
) -> list[JudgeInput]:
    """Return up to `limit` judged items without their verdicts; if `unlabelled`, with no label.

    Items are sorted by their hash, so the order is pseudorandom and repeatable.
    """
    label_condition = "item NOT IN (SELECT item FROM human_labels)" if unlabelled else "true"
    rows = _select_judgments(
        store,
        judge_version,
        "item, rubric, question, exhibit, subject, trace_id",
        f"WHERE {_JUDGE_VERSION_SQL} AND {label_condition} {_FIRST_OF_ITEM_SQL} "
        f"ORDER BY item {build_limit_clause(limit)}",
    )
    decode_transcript = msgspec.json.Decoder(list[TranscriptMessage]).decode
    return [
        JudgeInput(item_id, rubric, question, decode_transcript(transcript_json), subject, trace_id)
        for item_id, rubric, question, transcript_json, subject, trace_id in rows
    ]


@operation("save_labels")
def save_labels(store: Store, labels: dict[str, JudgeLabel | None]) -> list[str]:
    """Store the human `labels` by item id, and return the items' rubrics. Null deletes a label."""
    with store.open_transaction() as cursor:
        return _write_labels(cursor, labels)


def _write_labels(cursor: DuckDBPyConnection, labels: dict[str, JudgeLabel | None]) -> list[str]:
    item_ids = ",".join(labels)
    cursor.execute(
        f"SELECT DISTINCT item, rubric FROM judgements WHERE item {_IN_LIST_SQL}", [item_ids]
    )
    rubric_by_item = dict(cursor.fetchall())
    if unknown_ids := [item_id for item_id in labels if item_id not in rubric_by_item]:
        raise NotFoundError(f"the store has no judged item {unknown_ids[0]!r}; nothing was saved")
    cursor.execute(f"DELETE FROM human_labels WHERE item {_IN_LIST_SQL}", [item_ids])
    if new_labels := {item_id: label for item_id, label in labels.items() if label}:
        now = to_naive_utc(datetime.now(UTC))
        cursor.execute(
            "INSERT INTO human_labels "
            "SELECT unnest(string_split(?, ',')), unnest(string_split(?, ',')), ?",
            [",".join(new_labels), ",".join(new_labels.values()), now],
        )
    return sorted(set(rubric_by_item.values()))


@operation("replace_label")
def replace_label(
    store: Store, item_id: str, expected: JudgeLabel | None, label: JudgeLabel | None
) -> bool:
    """Set the item's label to `label` only if it is `expected`, and return whether it was set.

    Null means no label.
    """
    with store.open_transaction() as cursor:
        cursor.execute("SELECT any_value(label) FROM human_labels WHERE item = ?", [item_id])
        if is_expected := cursor.fetchall() == [(expected,)]:
            _write_labels(cursor, {item_id: label})
    return is_expected


@operation("read_label_pairs", wire_names=_WIRE_NAMES)
def read_label_pairs(store: Store, judge_version: JudgeVersion) -> list[LabelPair]:
    """Return the human label and the judge's verdict of each labeled item, oldest label first."""
    with store.open_snapshot() as cursor:
        labels = dict(cursor.execute("SELECT item, label FROM human_labels").fetchall())
        rows = select_records(
            cursor,
            JUDGMENTS,
            "item, verdict, subject, question",
            f"JOIN human_labels USING (item) WHERE {_JUDGE_VERSION_SQL} {_FIRST_OF_ITEM_SQL} "
            "ORDER BY labelled_at, item",
            msgspec.structs.astuple(judge_version),
        )
    return [LabelPair(labels[item_id], *values) for item_id, *values in rows]


def sample_traffic(
    store: Store,
    judge_version: JudgeVersion,
    where: TraceFilter,
    sample_ratio: float,
    time_range: tuple[datetime, datetime],
    after_position: int,
    limit: int,
) -> dict[str, int]:
    """Return the positions, by trace id, of sampled live traces that are not judged yet.

    The traces are after `after_position`, and their last span arrived within `time_range`. The
    result ends before the first later trace, so that the caller's position never skips one.
    """
    condition, parameters = where.to_sql()
    since, until = map(to_naive_utc, time_range)
    rows = store.query_rows(
        f"""
        SELECT trace_id, position, received_at FROM traces
        WHERE position > ? AND received_at >= ? AND trace_key < ? AND counted AND NOT imported
            AND {condition} AND answers IS DISTINCT FROM '[]'
            AND trace_id NOT IN (
                SELECT trace_id FROM judgements
                WHERE trace_id IS NOT NULL AND judged_at >= ? AND {_JUDGE_VERSION_SQL}
            )
        ORDER BY position LIMIT {limit:d}
        """,
        after_position,
        since,
        sample_ratio * 2**32,
        *parameters,
        since,
        *msgspec.structs.astuple(judge_version),
    )
    rows_in_range = itertools.takewhile(lambda row: row[2] <= until, rows)
    return {trace_id: position for trace_id, position, _ in rows_in_range}


@operation("read_spending")
def read_spending(store: Store) -> list[tuple[date, float]]:
    """Return the dollars that live judging spent on each of the last seven days that it ran."""
    return store.query_rows("SELECT day, dollars FROM judge_spending ORDER BY day DESC LIMIT 7")


def add_spending(store: Store, day: date, dollars: float) -> float:
    """Add `dollars` to the spending of `day`, and return the new total.

    This is not an operation, because an API client could use it to bypass the spending cap.
    """
    with store.open_transaction() as cursor:
        cursor.execute("DELETE FROM judge_spending WHERE day = ? RETURNING dollars", [day])
        total_dollars: float = sum(amount for (amount,) in cursor.fetchall()) + dollars
        cursor.execute("INSERT INTO judge_spending VALUES (?, ?)", [day, total_dollars])
    return total_dollars
