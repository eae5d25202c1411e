"""The child processes that an adapter answers for, such as a loader's workers."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from resumable._children.witness import Process, children_of, look_at

_REMEMBERED = 3600.0  # seconds for which a helper that has ended is still known as one


class _Block(NamedTuple):
    earlier_children: set[tuple[int, int]]
    collected: int


_open: list[_Block] = []
#: By a helper's key, when it was last seen.
_helpers: dict[tuple[int, int], float] = {}
#: The stretches of this process's `collected` that are due to helpers.
_stretches: deque[tuple[float, float]] = deque(maxlen=1000)


@contextmanager
def tending_helpers() -> Iterator[None]:
    """A signal's effect on the processes that this block starts or collects is no reason to go without a save.

    The adapter itself must then make sure that such a process's death never becomes a result.
    """
    block = _Block({child.key for child in children_of(os.getpid())}, _collected())
    _open.append(block)
    try:
        yield
    finally:
        now = time.monotonic()
        _helpers.update({child.key: now for child in children_of(os.getpid()) if is_helper(child)})
        for key, seen in list(_helpers.items()):
            if seen < now - _REMEMBERED:
                _helpers.pop(key, None)
        _stretches.append((block.collected, _collected()))
        _open.remove(block)


def _collected() -> int:
    itself = look_at(os.getpid())
    return itself.collected if itself else 0


def is_helper(child: Process) -> bool:
    return child.key in _helpers or any(child.key not in block.earlier_children for block in _open)


def collected_from_helpers(start: float, end: float) -> float:
    """How much of the growth of `collected` from `start` to `end` is due to helpers."""
    total = 0.0
    for first, last in sorted([*_stretches, *((block.collected, math.inf) for block in _open)]):
        first, last = max(first, start), min(last, end)
        if first < last:
            total, start = total + last - first, last
    return total
