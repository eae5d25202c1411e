"""Gives a resume's set-up code the time stamps and `uuid`s that the first launch's got, so its names stay the same."""

from __future__ import annotations

import builtins
import datetime
import os
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import islice
from typing import Any

import msgspec
import xxhash

from resumable._cpython.frames import module_of, outward
from resumable._launcher.rewriting import STAMP_HOOK
from resumable._state.base import clock
from resumable._system.entry_points import registered
from resumable._system.patching import in_module

#: Past this many at one place in the code, a stamp is the launch's own.
MOST_AT_A_SITE = 100
#: So many frames tell apart the uses of one helper, as for a name and for lines of a log.
_CALLERS = 3
_KINDS = (str, int, float, datetime.datetime, datetime.date, uuid.UUID, time.struct_time)


class Stamps:
    def __init__(self, taken: dict[str, list[Any]], is_resume: bool) -> None:
        """`taken` has them by their places in the code, in order. A first launch fills it."""
        self._taken, self._is_resume = taken, is_resume
        self._calls: Counter[str] = Counter()
        self._home: tuple[int, int] | None = None
        self._drawn: list[str] = []

    @contextmanager
    def during_set_up(self) -> Iterator[None]:
        stock = time.strftime

        @wraps(stock)
        def strftime(*arguments: Any) -> Any:
            """`datetime` calls it too. Most libraries need the true time, for a log or a signature."""
            module, text = module_of(sys._getframe(1)), stock(*arguments)
            return self._as_at_first(f"{module} {arguments[0]}", text) if module in registered("stamps") else text

        self._home = os.getpid(), threading.get_ident()
        vars(builtins)[STAMP_HOOK] = self._as_at_first
        try:
            with in_module(time, "strftime", staticmethod(strftime)):
                yield
        finally:
            self._home = None
            del vars(builtins)[STAMP_HOOK]

    def _as_at_first(self, site: str, value: Any) -> Any:
        kind = type(value)
        if self._home != (os.getpid(), threading.get_ident()) or kind not in _KINDS:
            return value
        callers = [frame.f_code.co_name for frame in islice(outward(sys._getframe(1)), _CALLERS)]
        site = xxhash.xxh3_64_hexdigest(ascii([site, kind.__name__, callers]).encode())
        earlier = self._calls[site]
        self._calls[site] += 1
        if earlier >= MOST_AT_A_SITE:
            return value
        clock.repeated_stamps.add(site)
        if not self._is_resume:
            self._taken.setdefault(site, []).append(list(value) if kind is time.struct_time else value)
            self._drawn += [value.hex[:6]] if kind is uuid.UUID else []
            return value
        if earlier >= len(self._taken.get(site, ())):
            return value
        first = self._taken[site][earlier]
        return time.struct_time(first) if kind is time.struct_time else msgspec.convert(first, kind)

    def is_in(self, path: str) -> bool:
        """For a first launch: whether the path has a name that no other job would make up."""
        return clock.is_named_after_this_launch(path) or any(drawn in path for drawn in self._drawn)
