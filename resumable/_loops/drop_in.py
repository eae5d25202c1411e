"""`tqdm` and `trange`: `loop` with tqdm's arguments, so that a script need only change its import."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from resumable._errors import WrongType
from resumable._loops.loop import Loop, make_spec
from resumable._system.streams import is_terminal

T = TypeVar("T")

#: tqdm takes these by position too, after the first three.
_IN_ORDER = """
    leave file ncols mininterval maxinterval miniters ascii disable unit unit_scale dynamic_ncols smoothing bar_format
    initial position postfix unit_divisor
    """.split()


class tqdm(Loop[T]):
    """A stand-in for `tqdm.tqdm`. In a run, a `for` over it has save points, and a count made by `update` is saved.

    It also takes `name`, `save_every` and `stop_at`, as `loop` does.

    >>> for batch in resumable.tqdm(loader, desc="train"):  # doctest: +SKIP
    """

    def __init__(
        self,
        iterable: Iterable[T] | None = None,
        desc: str | None = None,
        total: float | None = None,
        *in_order: Any,
        **options: Any,
    ) -> None:
        options = {"leave": True} | dict(zip(_IN_ORDER, in_order)) | options
        if options.get("disable", False) is None:  # tqdm's way to say "only on a terminal"
            options["disable"] = not is_terminal(options.get("file") or sys.stderr)
        given = {name: value for name, value in options.items() if value is not None}
        whole = None if total is None or not 0 <= total < math.inf else math.ceil(total)
        super().__init__(make_spec(() if iterable is None else iterable, total=whole, desc=desc, **given))
        self.iterable = iterable
        if iterable is None:
            self._count_by_hand().total = None if whole is None else total

    def __iter__(self) -> Iterator[T]:
        if self.iterable is None:
            raise WrongType("this tqdm has no iterable. Give it one, or count with its update()")
        return super().__iter__()

    def __len__(self) -> int:
        return len(self.iterable) if isinstance(self.iterable, Sized) else math.ceil(super().__len__())

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"iterable": None if self.iterable is None else state["_spec"].iterable}


def trange(*bounds: int, **options: Any) -> tqdm[int]:
    """`tqdm(range(*bounds), **options)`."""
    return tqdm(range(*bounds), **options)


# A script that had `import tqdm` writes `tqdm.tqdm(...)` and `tqdm.trange(...)`.
tqdm.tqdm, tqdm.trange = tqdm, staticmethod(trange)  # type: ignore[attr-defined]
