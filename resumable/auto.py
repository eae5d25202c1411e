"""Stand-ins for the `tqdm` and `trange` of `tqdm.auto`."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import auto

from resumable._loops import drop_in

__all__ = ["tqdm", "trange"]

T = TypeVar("T")


class tqdm(drop_in.tqdm[T]):
    """`tqdm.auto` opens its iterable once more than `tqdm` does, which changes a loader's shuffle. So this does too."""

    def __init__(self, iterable: Iterable[T] | None = None, *arguments: Any, **options: Any) -> None:
        super().__init__(iterable, *arguments, **options)
        if iterable is not None:
            _Quiet(iterable, disable=True)


class _Quiet(auto.tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm would leave a thread behind


def trange(*bounds: int, **options: Any) -> tqdm[int]:
    """`tqdm(range(*bounds), **options)`."""
    return tqdm(range(*bounds), **options)
