"""Runs the `sql` command's queries in this process."""

from contextlib import nullcontext

from spanwarden.storage.client import LocalConnection
from spanwarden.storage.sql_sandbox import run_sandboxed_query


def run_sql(store, query):
    with run_sandboxed_query(nullcontext(LocalConnection(store)), query, 0) as relation:
        return relation.fetchall()
