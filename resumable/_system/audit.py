"""One audit hook for all who listen. A hook cannot be taken out again, and each would slow every call of `id`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

Hearer = Callable[[str, tuple[Any, ...]], None]
_hearers: dict[str, tuple[Hearer, ...]] = {}


@contextmanager
def auditing(events: Iterable[str], hearer: Hearer) -> Iterator[None]:
    """`hearer` is given each of these events and its arguments, before the deed. What it raises prevents that."""
    _install_hook()
    events = list(events)
    for event in events:
        _hearers[event] = (*_hearers.get(event, ()), hearer)
    try:
        yield
    finally:
        for event in events:
            _hearers[event] = tuple(it for it in _hearers[event] if it is not hearer)


@cache
def _install_hook() -> None:
    hearers = _hearers

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in hearers:
            for hearer in hearers[event]:
                hearer(event, arguments)

    sys.addaudithook(hear)
