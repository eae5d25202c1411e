"""Finds a tensor that lies in a read-only memory map. PyTorch has no flag for that, and a write to one is a crash."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch

_MAPS = Path("/proc/self/maps")
#: A tensor of fewer bytes is quicker to hash than to look up in the memory maps.
_WORTH_ASKING = 4 << 20
_answers: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def _read_bounds() -> list[int]:
    """The start and the end of each range of addresses that cannot be written, in rising order."""
    lines = (line.split(b" ", 2) for line in (_MAPS.read_bytes().splitlines() if _MAPS.exists() else ()))
    return [int(it, 16) for bounds, permissions, _ in lines if b"w" not in permissions for it in bounds.split(b"-")]


_look: ContextVar[Callable[[], list[int]]] = ContextVar("look", default=_read_bounds)


@contextmanager
def at_one_look() -> Iterator[None]:
    """For a block that asks of many tensors, all older than itself. After a `torch.load`, each would need a look."""
    token = _look.set(cache(_read_bounds))
    try:
        yield
    finally:
        _look.reset(token)


def is_read_only(tensor: torch.Tensor, however_small: bool = False) -> bool:
    """Whether the tensor lies in a read-only memory map. It is always False except on Linux."""
    storage = tensor.untyped_storage()
    if storage.resizable() or not tensor.is_cpu or (storage.nbytes() < _WORTH_ASKING and not however_small):
        return False
    if storage not in _answers:
        _answers[storage] = bisect_right(_look.get()(), storage.data_ptr()) % 2 == 1
    return _answers[storage]
