"""Finds the columns and rows that a query reads, in the plan that DuckDB makes for empty tables.

The query still applies its own filters, so a filter that is not recognized here only costs time.
"""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import duckdb

from spanwarden.storage.sql_views import (
    ColumnFilter,
    Operator,
    Selection,
)

type _Node = dict[str, Any]
type _Comparison = tuple[_Node, Operator, list[_Node]]
"""The name and type of a column, an operator, and constants."""

# Other optimizers use statistics, from which they would infer that empty tables need no scan.
_OPTIMIZERS = (
    "expression_rewriter",
    "filter_pushdown",
    "unused_columns",
    "cte_inlining",
    "cte_filter_pusher",
)
# Another table function might read tables that the plan does not show.
_INDEPENDENT_FUNCTIONS = ("duckdb_", "pragma_", "range", "generate_series", "unnest", "json_each")
_OPERATORS: dict[str, Operator] = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
}
_CONTAINS_FUNCTIONS = ("contains", "list_contains", "list_has", "array_contains", "array_has")
_TEXT = {"id": "VARCHAR"}
_TIMESTAMP_TYPES = ("TIMESTAMP", "TIMESTAMP WITH TIME ZONE")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def plan_selections(sandbox: duckdb.DuckDBPyConnection, query: str) -> dict[str, Selection] | None:
    """Return what `query` reads of each table that it scans, or `None` if that is unknown.

    Run `query` in the same transaction of `sandbox`, since the plan has the value of `now()`.
    The time zone must be UTC.
    """
    names = sandbox.execute(f"FROM duckdb_optimizers() WHERE name NOT IN {_OPTIMIZERS}").fetchall()
    sandbox.execute(f"SET disabled_optimizers = '{','.join(name for (name,) in names)}'")
    plan_sql = "SELECT json_serialize_plan(?, optimize := true, skip_null := true)"
    ((plan_json,),) = sandbox.execute(plan_sql, [query]).fetchall()
    sandbox.execute("RESET disabled_optimizers")
    plan = json.loads(plan_json)
    if plan["error"]:
        return None
    selections: dict[str, Selection] = {}
    for scan, ancestors in _iter_scans(plan["plans"][0]):
        function_name = scan["qname"]["path"][-1]
        if function_name == "seq_scan":
            table, selection = scan["function_data"]["table"], _read_scan(scan, ancestors)
            selections[table] = _merge_selections(selections.get(table, selection), selection)
        elif not function_name.startswith(_INDEPENDENT_FUNCTIONS):
            return None
    return selections


def _iter_scans(root: _Node) -> Iterator[tuple[_Node, list[_Node]]]:
    """Yield each scan with its ancestors, nearest first."""
    stack: list[tuple[_Node, list[_Node]]] = [(root, [])]
    while stack:
        node, ancestors = stack.pop()
        if node["type"] == "LOGICAL_GET":
            yield node, ancestors
        stack += [(child, [node, *ancestors]) for child in node.get("children", ())]


def _merge_selections(first: Selection, second: Selection) -> Selection:
    if first == second:
        return first
    columns = list(dict.fromkeys(first.columns + second.columns))
    alternatives = first.alternatives + second.alternatives
    return Selection(columns, alternatives if all(alternatives) else [[]])


def _read_scan(scan: _Node, ancestors: list[_Node]) -> Selection:
    table_columns = {
        index: {"name": name, "type": scan["returned_types"][index]}
        for index, name in enumerate(scan["names"])
    }
    # A scan that only counts rows reads a virtual column.
    columns = [table_columns.get(column["index"], {}) for column in scan["column_indexes"]]
    comparisons = [
        comparison
        for entry in scan["table_filters"].get("filters", ())
        if scan["table_filters_by_projection"]
        for comparison in _read_table_filter(entry["value"], columns[entry["key"]])
    ]
    if ancestors and ancestors[0]["type"] == "LOGICAL_FILTER":
        output_columns = [columns[index] for index in scan["projection_ids"]] or columns
        for expression in ancestors[0]["expressions"]:
            comparisons += _read_expression(expression, output_columns)
    filters = [each for comparison in comparisons if (each := _build_filter(*comparison))]
    limit = None if any(scan["table_filters"].values()) else _read_limit(ancestors)
    names = list(dict.fromkeys(column["name"] for column in columns if column))
    return Selection(names, [filters], limit)


def _read_limit(ancestors: list[_Node]) -> int | None:
    match next((node for node in ancestors if node["type"] != "LOGICAL_PROJECTION"), None):
        case {
            "type": "LOGICAL_LIMIT",
            "limit_val": {"type": "CONSTANT_VALUE", "constant_integer": int(limit)},
            "offset_val": {"type": "CONSTANT_VALUE" | "UNSET", "constant_integer": int(offset)},
        } if limit + offset < 2**62:
            return limit + offset
    return None


def _read_table_filter(node: _Node, column: _Node) -> Iterator[_Comparison]:
    """Yield comparisons that the filter `node` on `column` implies."""
    match node["filter_type"].removeprefix("LEGACY_"), node:
        case "CONSTANT_COMPARISON", {"comparison_type": name} if name in _OPERATORS:
            yield column, _OPERATORS[name], [node["constant"]]
        case "IN_FILTER", {"values": values}:
            yield column, "=", values
        case "OPTIONAL_FILTER", {"child_filter": child}:
            yield from _read_table_filter(child, column)
        case "CONJUNCTION_AND", {"child_filters": children}:
            for child in children:
                yield from _read_table_filter(child, column)
        case "CONJUNCTION_OR", {"child_filters": children}:
            operands = [next(_read_table_filter(child, column), None) for child in children]
            equalities = [each[2] for each in operands if each and each[1] == "="]
            if len(equalities) == len(children):
                yield column, "=", [value for values in equalities for value in values]
        case "EXPRESSION_FILTER", {"expr": expression}:
            yield from _read_expression(expression, [column])


def _read_expression(node: _Node, columns: list[_Node]) -> Iterator[_Comparison]:
    """Yield comparisons that the condition `node` on `columns` implies."""
    match node:
        case {"type": "BOUND_REF", "index": index}:
            yield columns[index], "=", [{"type": {"id": "BOOLEAN"}, "value": True}]
        case {"type": "OPERATOR_NOT", "children": [{"type": "BOUND_REF", "index": index}]}:
            yield columns[index], "=", [{"type": {"id": "BOOLEAN"}, "value": False}]
        case {
            "qname": {"path": [*_, name]},
            "children": [{"type": "BOUND_REF", "index": index}, {"value": value}],
        } if name in _CONTAINS_FUNCTIONS:
            yield columns[index], "contains", [value]
        # A comparison with `now()` casts the column.
        case {
            "type": name,
            "children": [
                {
                    "type": "OPERATOR_CAST",
                    "return_type": {"id": "TIMESTAMP WITH TIME ZONE"},
                    "children": [
                        {"type": "BOUND_REF", "index": index, "return_type": {"id": "TIMESTAMP"}}
                    ],
                },
                {"value": value},
            ],
        } if name in _OPERATORS:
            yield columns[index], _OPERATORS[name], [value]


def _build_filter(column: _Node, operator: Operator, constants: list[_Node]) -> ColumnFilter | None:
    """Return the filter of a comparison, unless a constant has no exact text form."""
    if not column or not constants:
        return None
    value_type = column["type"].get("type_info", {}).get("child_type", column["type"])
    if (operator == "contains") != (column["type"]["id"] == "LIST"):
        return None
    values = []
    for constant in constants:
        match value_type["id"], constant["type"]["id"], constant.get("value"):
            case "VARCHAR", "VARCHAR", str(text) if value_type == _TEXT and "\0" not in text:
                values.append(text)
            case "BOOLEAN" | "INTEGER" | "BIGINT", type_id, int(number) if (
                type_id == value_type["id"]
            ):
                values.append(str(number))
            case "TIMESTAMP", type_id, int(micros) if (
                type_id in _TIMESTAMP_TYPES and 0 <= micros < 2**57
            ):
                values.append(f"{_EPOCH + timedelta(microseconds=micros):%F %T.%f}")
            case _:
                return None
    return ColumnFilter(column["name"], operator, values)
