"""The adapter for Optuna. A study in memory is saved like any object; one in a database or a journal cannot go back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from optuna import Study
from optuna.storages import BaseStorage, InMemoryStorage

from resumable.adapter import Adapter, is_looping, warn_of_loss
from resumable_adapters.patch import around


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

    def is_harmless(self, value: Any) -> bool | None:
        """An external storage needs no saving: a run inside a trial only reports to it."""
        return _is_external(value) or None

    def running(self) -> AbstractContextManager[object]:
        return around(Study, "ask", _ask)
