"""What a rewritten loop calls."""

from __future__ import annotations

import builtins
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from resumable._cpython.user_code import followed_code
from resumable._errors import notify
from resumable._launcher.rewriting import HOOK
from resumable._loops import drop_in
from resumable._loops.loop import Loop, loop, spec_of
from resumable._system.process import launched_rank


class Hook:
    #: For a `while`. It is longer than `len` can tell, so the loop has no total.
    turns = range(1 << 64)
    tqdm, trange = drop_in.tqdm, staticmethod(drop_in.trange)

    def __init__(self, begin: Callable[[], None], has_bars: bool) -> None:
        """`begin` is called as the first loop is. A loop that had no bar gets one only with `has_bars`."""
        self._begin, self.has_begun = begin, False
        self._options: dict[str, Any] = {} if has_bars else {"disable": True}
        self._home = os.getpid(), threading.get_ident()
        self._seen: set[tuple[str, int]] = set()
        self._told: set[str] = set()

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._begin()

    def loop(self, name: str, line: int) -> Callable[[Iterable[Any]], Iterable[Any]]:
        if (os.getpid(), threading.get_ident()) != self._home:
            return _as_it_is
        code = sys._getframe(1).f_code
        if code in followed_code:
            self._tell(f"chose the loops of {followed_code[code].library}")
        elif (code.co_filename, line) not in self._seen:
            self._seen.add((code.co_filename, line))
            self._tell(f"chose the loop at {os.path.relpath(code.co_filename)}:{line}")
        return partial(self._wrap, name)

    def _tell(self, choice: str) -> None:
        if choice not in self._told:
            self._told.add(choice)
            self.begin()
            if launched_rank() == 0:
                notify(choice)

    def _wrap(self, name: str, items: Iterable[Any]) -> Iterable[Any]:
        wrapped = items if isinstance(items, Loop) else loop(items, name, **self._options)
        spec_of(wrapped).is_chosen = True
        return wrapped

    @contextmanager
    def installed(self) -> Iterator[None]:
        vars(builtins)[HOOK] = self
        try:
            yield
        finally:
            del vars(builtins)[HOOK]


def _as_it_is(items: Iterable[Any]) -> Iterable[Any]:
    return items
