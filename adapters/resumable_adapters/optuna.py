"""The adapter for Optuna. A study in memory is saved like any object; one in a database or a journal cannot go back."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from optuna import Study
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from resumable.adapter import Adapter, instances_of, is_looping, warn_of_loss
from resumable_adapters.patch import around
from resumable_adapters.stores import is_at_work, is_database_file


def _is_external(value: Any) -> bool:
    return issubclass(type(value), BaseStorage) and not issubclass(type(value), InMemoryStorage)


def _ask(stock: Callable[..., Any], study: Any, *args: Any, **kwargs: Any) -> Any:
    if is_looping() and _is_external(study._storage):
        warn_of_loss(
            "the loops ask for trials of a study whose database a resume cannot take back to the save. Keep the study "
            "in memory, where it is saved with the rest; or give each trial a run of its own.",
            page="trackers",
        )
    return stock(study, *args, **kwargs)


class OptunaAdapter(Adapter):
    name = "optuna"

    def __init__(self) -> None:
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_harmless(self, value: Any) -> bool | None:
        """An external storage needs no saving: a run inside a trial only reports to it."""
        return _is_external(value) or None

    def is_left_alone(self, path: str) -> bool | None:
        """Other trials write to the same storage."""
        return is_at_work("optuna.storages", "optuna.artifacts") or is_database_file(path, self._engines) or None

    def _connect(self, stock: Callable[..., None], storage: Any, *args: Any, **kwargs: Any) -> None:
        stock(storage, *args, **kwargs)
        self._engines.add(storage.engine)

    @contextmanager
    def running(self) -> Iterator[None]:
        storages = instances_of([RDBStorage])
        self._engines.update(storage.engine for storage in storages if hasattr(storage, "engine"))
        with around(Study, "ask", _ask), around(RDBStorage, "__init__", self._connect):
            yield
