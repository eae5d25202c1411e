"""Finds adapters, bars and volumes through entry points."""

from functools import cache
from typing import Any


@cache
def _installed() -> Any:
    """Reading them opens a file of every installed package, so all groups are read at once."""
    from importlib.metadata import entry_points  # 15 ms that `import resumable` need not pay

    return entry_points()


@cache
def registered(group: str) -> dict[str, Any]:
    return {point.name: point for point in _installed().select(group=f"resumable.{group}")}


def load_plugin(group: str, name: str) -> Any:
    point = registered(group)[name]
    try:
        return point.load()
    except ModuleNotFoundError as error:
        is_bundled = point.module.startswith("resumable_adapters.")
        remedy = f"pip install 'resumable-training[{name}]'" if is_bundled else f"its entry point is {point.value}"
        raise ModuleNotFoundError(
            f"{name!r} needs the package {error.name!r}: {remedy} (See: resumable help missing-package)"
        ) from error
