"""The adapter for LMDB. What is only read needs no saving, and is opened again if the loops had opened it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import lmdb

from resumable import ResumeError
from resumable.adapter import Adapter, Handler, Role, Unstorable, is_looping

_COLLECT = "Collect the records in a dictionary, and write them after the loops."
_WRITTEN = f"the loops write to its LMDB database, which a resume cannot take back to the save. {_COLLECT}"
_OPEN_FOR_WRITING = f"it is an open write transaction, whose records a kill discards. {_COLLECT}"
#: The options of `lmdb.open` that `Environment.flags` gives back.
_FLAGS = ("subdir", "readonly", "metasync", "sync", "map_async", "readahead", "writemap", "meminit", "lock")
#: An environment does not tell how many named databases it was opened for, and room for more changes nothing.
_MOST_DATABASES = 1024
#: The environments that are known, each with the number of its last commit when it was first seen.
_first_commits: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()


def _last_commit(environment: Any) -> int | None:
    """None once it is closed."""
    try:
        return int(environment.info()["last_txnid"])
    except lmdb.Error:  # it has no other way to say so
        return None


def _open_environments() -> list[Any]:
    return [it for it in _first_commits if _last_commit(it) is not None]


def _can_write(transaction: Any) -> bool | None:
    """None once it has ended. No key is empty, so nothing is deleted; the error tells what kind it is."""
    try:
        transaction.delete(b"")
    except lmdb.ReadonlyError:
        return False
    except lmdb.BadValsizeError:
        return True
    except lmdb.Error:
        return None
    return True


def _reads_all_of(transaction: Any, environment: Any) -> bool:
    """Whether a new transaction of `environment` would read what this one does."""
    main = environment.open_db()
    try:
        statistics = transaction.stat(main)
    except lmdb.Error:  # it is another environment's. A transaction does not tell whose
        return False
    is_latest = transaction.id() == _last_commit(environment)
    is_like_main = statistics == transaction.stat() and _first_key(transaction, main) == _first_key(transaction)
    return bool(is_latest and is_like_main)


def _first_key(transaction: Any, *database: Any) -> Any:
    with transaction.cursor(*database) as cursor:
        cursor.first()
        return cursor.key()


class _Unchanging(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return {}


class _Environment(_Unchanging):
    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if not (is_looping() and target in _first_commits):
            _first_commits[target] = _last_commit(target)

    def concerns(self) -> list[str]:
        commit = _last_commit(self.target)
        if commit is None or self.target.flags()["readonly"]:
            return []
        return [] if commit == _first_commits.get(self.target) else [_WRITTEN]


class _Transaction(_Unchanging):
    def concerns(self) -> list[str]:
        return [_OPEN_FOR_WRITING] if _can_write(self.target) else []


class _Cursor(Handler):
    role = Role.DATA

    def _position(self) -> dict[str, Any]:
        cursor = self.target
        try:
            key = bytes(cursor.key())
        except lmdb.Error:  # it is closed
            return {"key": None}
        return {"key": key, "duplicate": bytes(cursor.value()) if self._has_duplicates() else None} if key else {}

    def _has_duplicates(self) -> bool:
        try:
            return bool(self.target.count() > 1)
        except lmdb.Error:  # its database allows none
            return False

    def state(self) -> dict[str, Any]:
        if state := self._position():
            return state
        raise Unstorable(
            "an LMDB cursor is at no record, and does not tell whether it has yet to begin or has run off the end",
            "Call its first() before the step ends",
        )

    def load(self, state: dict[str, Any]) -> None:
        cursor, key = self.target, state["key"]
        if key is None:
            cursor.close()
            return
        is_found = cursor.set_key(key) if state["duplicate"] is None else cursor.set_key_dup(key, state["duplicate"])
        if not is_found:
            raise ResumeError(
                f"an LMDB cursor was at the key {key!r:.80}, which is gone. Put the database back as it was.",
                page="data-changed",
            )


_HANDLERS: dict[type, type[Handler]] = {
    lmdb.Environment: _Environment,
    lmdb.Transaction: _Transaction,
    lmdb.Cursor: _Cursor,
    lmdb._Database: _Unchanging,
}


def _describe(environment: Any) -> list[Any]:
    return [environment.path(), environment.flags(), environment.max_readers()]


def _open(path: str, flags: dict[str, Any], readers: int) -> Any:
    """A process may open a database only once, so one that is open already is used."""
    for environment in _open_environments():
        if environment.path() == path:
            return environment
    options = {name: bool(flags[name]) for name in _FLAGS}
    try:
        lmdb.open(path, subdir=options["subdir"], readonly=True, lock=False).close()  # or one might be created
        environment = lmdb.open(path, max_readers=readers, max_dbs=_MOST_DATABASES, create=False, **options)
    except lmdb.Error as error:
        raise ResumeError(
            f"the loops had opened {path}, which cannot be opened as it was: {error}. Put it back.", page="data-changed"
        ) from error
    _first_commits[environment] = _last_commit(environment)
    return environment


class LmdbAdapter(Adapter):
    name = "lmdb"

    def handler(self, value: Any) -> Handler | None:
        kind = _HANDLERS.get(type(value))
        return kind(value) if kind else None

    def reduce(self, value: Any) -> Any | None:
        if type(value) is lmdb.Environment and _last_commit(value) is not None:
            return ["environment", *_describe(value)]
        if type(value) is not lmdb.Transaction or _can_write(value) is not False:
            return None
        for environment in _open_environments():
            if _reads_all_of(value, environment):
                return ["transaction", *_describe(environment), type(_first_key(value)) is not bytes]
        return None

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["environment", str(path), dict(flags), int(readers)]:
                return _open(path, flags, readers)
            case ["transaction", str(path), dict(flags), int(readers), bool(gives_buffers)]:
                return _open(path, flags, readers).begin(buffers=gives_buffers)
        raise ValueError("unknown LMDB value")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            _first_commits.clear()
