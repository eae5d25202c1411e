"""Moves on an `enumerate` that counts a resumed pass. This file alone knows where CPython keeps its count."""

import ctypes
from typing import Any


def advance(counter: Any, by: int) -> None:
    """Adds `by` to an `enumerate`'s count. This is safe during its `next`, which reads the count after the item."""
    count = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if count.value != counter.__reduce__()[1][1]:
        raise NotImplementedError("this Python's enumerate cannot be resumed; write loop(enumerate(data)) instead")
    count.value += by
