"""Connections to an SQLite file. Between transactions all their state is in that file, which the journal watches."""

import gc
import sys
from contextlib import closing
from typing import Any

from resumable._protocols import Handler, Role


class _Connection(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return {}

    def concerns(self) -> list[str]:
        if not getattr(self.target, "connection", self.target).in_transaction:
            return []
        return [
            "it has an open transaction, whose rows a kill discards. Collect the values in a list, and write them "
            "after the loops."
        ]


def _has_only_files(connection: Any) -> bool:
    """A temporary table adds a database without a file."""
    sqlite3 = sys.modules["sqlite3"]
    try:
        with closing(sqlite3.Cursor(connection)) as cursor:  # one that has no row factory
            return all(path for _, _, path in cursor.execute("pragma database_list"))
    except sqlite3.Error:  # it is closed, or another thread's, so nothing can be vouched for
        return False


def _has_rows_left(cursor: Any) -> bool:
    """A cursor lets go of its statement with the last row."""
    return any(type(it).__name__ == "Statement" for it in gc.get_referents(cursor))


def handler(value: Any) -> Handler | None:
    cls = type(value)
    if cls.__module__ != "sqlite3" or cls.__name__ not in ("Connection", "Cursor"):
        return None
    if cls.__name__ == "Cursor" and _has_rows_left(value):
        return None
    return _Connection(value) if _has_only_files(getattr(value, "connection", value)) else None
