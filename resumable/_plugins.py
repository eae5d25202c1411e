"""Finds adapters, bars and volumes through entry points."""

import sys
from functools import cache
from typing import Any

from resumable._protocols import Adapter


@cache
def registered(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points  # 15 ms that `import resumable` need not pay

    return {point.name: point for point in entry_points(group=f"resumable.{group}")}


def load_plugin(group: str, name: str) -> Any:
    try:
        return registered(group)[name].load()
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name!r} needs the package {error.name!r}: pip install 'resumable-training[{name}]'"
        ) from error


def adapters() -> tuple[Adapter, ...]:
    """The adapters of the frameworks that the program has imported, then those for NumPy and Python."""
    return _adapters(*filter(sys.modules.__contains__, registered("adapters")))


@cache
def _adapters(*names: str) -> tuple[Adapter, ...]:
    from resumable._state.python import PythonAdapter
    from resumable._state.standard import StandardAdapter

    classes = dict.fromkeys(
        [*(load_plugin("adapters", name) for name in sorted(names)), PythonAdapter, StandardAdapter]
    )
    return tuple(map(_instance, classes))


@cache
def _instance(cls: type[Adapter]) -> Adapter:
    return cls()


def adapter_named(name: str) -> Adapter | None:
    return next((adapter for adapter in adapters() if adapter.name == name), None)


@cache
def _methods(loaded: tuple[Adapter, ...], name: str) -> list[Any]:
    """Those that are overridden: a scan asks about every value."""
    return [getattr(it, name) for it in loaded if getattr(type(it), name) is not getattr(Adapter, name)]


def ask(question: str, *arguments: Any) -> Any:
    """The first answer that an adapter has."""
    for method in _methods(adapters(), question):
        answer = method(*arguments)
        if answer is not None:
            return answer
    return None
