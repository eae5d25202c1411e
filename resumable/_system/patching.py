"""Puts a function of ours in the place of one in `os`, for a while."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def in_os(name: str, function: Callable[..., Any]) -> Iterator[None]:
    stock = getattr(os, name)
    setattr(os, name, function)
    try:
        yield
    finally:
        if getattr(os, name) is function:  # else the program has put in one of its own meanwhile
            setattr(os, name, stock)
