"""Puts a function of ours in the place of one in Python's own modules, for a while."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def in_module(module: ModuleType, name: str, function: Callable[..., Any]) -> Iterator[None]:
    stock = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        if getattr(module, name) is function:  # else the program has put in one of its own meanwhile
            setattr(module, name, stock)


def in_os(name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    return in_module(os, name, function)
