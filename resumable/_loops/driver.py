"""Which `for` statement drives an iterator."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from resumable._bytecode import flow
from resumable._frames import module_of, outward
from resumable._loops import counters
from resumable._user_code import adopt

_LOOP_CODE = ("resumable._loops.", "resumable._engine.")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def _caller() -> FrameType:
    """The innermost frame outside the loops' own code."""
    return next(frame for frame in outward(sys._getframe(1)) if not module_of(frame).startswith(_LOOP_CODE))


_is_counted_at: dict[tuple[CodeType, int], bool] = {}


class Driver:
    """The code that consumes an iterator. Made when `iter` is called."""

    def __init__(self) -> None:
        self._frame = _caller()
        self._opened = self._frame.f_lasti
        self._head: int | None = None
        self._items: Callable[[], object] = lambda: None
        self._is_direct = False
        #: Whether a `for` statement drives it, at most through `enumerate`. Known from the first `next`.
        self.is_for = False
        self.where = f"{self._frame.f_code.co_filename}:{self._frame.f_lineno}"
        self.suspends = bool(self._frame.f_code.co_flags & _SUSPENDS)

    def is_given(self, items: Iterator[Any]) -> None:
        self._items = weakref.ref(items)

    def identify(self) -> None:
        """At the first `next`."""
        self.is_for = self._find_for()

    def _find_for(self) -> bool:
        opener, self._frame = self._frame, _caller()
        code = self._frame.f_code
        head = flow(code).start(self._frame.f_lasti)
        if code.co_flags & _SUSPENDS or not flow(code).is_for_statement(head):
            return False
        self._is_direct = opener is self._frame and flow(code).is_iter_of(self._opened, head)
        if not self._is_direct:
            if (code, head) not in _is_counted_at:  # searching the heap is slow: once for each `for`
                holders = _holders(self._items())
                _is_counted_at[code, head] = all(type(it) is enumerate and not _holders(it) for it in holders)
            if not _is_counted_at[code, head]:
                return False
        self._head = head
        adopt(module_of(self._frame))
        return True

    def count_from(self, index: int) -> None:
        """Have any `enumerate` around a resumed pass go on at the right count."""
        for holder in _holders(self._items()) if index and not self._is_direct else ():
            counters.advance(holder, index)

    def release(self) -> None:
        """Let go of the frame, which holds every variable in it."""
        self._head = None
        del self._frame

    def is_asking(self) -> bool:
        """Whether the `for` itself wants the next item, rather than a `next` in its body."""
        offset = self._frame.f_lasti
        return offset == self._head or flow(self._frame.f_code).start(offset) == self._head

    def has_left(self) -> bool:
        """Whether the `for` was left while something still refers to its iterator."""
        if self._head is None:
            return False
        running = any(frame is self._frame for frame in outward(sys._getframe(1)))
        return not (running and flow(self._frame.f_code).is_inside(self._frame.f_lasti, self._head))

    def is_leaving_plainly(self) -> bool:
        """Whether the code goes on from here just as if the loop had run out."""
        if self._head is None or _caller() is not self._frame:
            return False
        return self.is_asking() or flow(self._frame.f_code).is_plain_break(self._frame.f_lasti, self._head)


def _holders(iterator: object) -> list[Any]:
    """What holds `iterator`, besides variables. `zip` and `map` show as their tuple of iterators."""
    holders = gc.get_referrers(iterator)
    return [it for it in holders if issubclass(type(it), tuple | Iterator) and not inspect.isgenerator(it)]
