"""Finds adapters, bars and volumes through entry points."""

from functools import cache
from typing import Any


@cache
def registered(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points  # 15 ms that `import resumable` need not pay

    return {point.name: point for point in entry_points(group=f"resumable.{group}")}


def load_plugin(group: str, name: str) -> Any:
    try:
        return registered(group)[name].load()
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name!r} needs the package {error.name!r}: pip install 'resumable-training[{name}]' "
            "(See: resumable help missing-package)"
        ) from error
