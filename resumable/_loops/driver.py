"""Which `for` statement drives an iterator."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import dropwhile, pairwise, takewhile
from types import CodeType, FrameType, GeneratorType
from typing import Any

from resumable._cpython.bytecode import Site, flow
from resumable._cpython.frames import module_of, outward, read_locals
from resumable._cpython.heap import instances_of
from resumable._cpython.user_code import adopt, followed_code, is_user_module
from resumable._loops import counters
from resumable._loops.wrappers import hands_items_on
from resumable._protocols import Source

_LOOP_CODE = ("resumable._loops.", "resumable._engine.", "resumable._data.", "resumable._program.")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

#: By `for` statement and the wrappers in it: whether nothing else but an `enumerate` lies between it and the pass.
_is_only_counted_at: dict[tuple[Site, tuple[CodeType, ...]], bool] = {}


def _callers() -> Iterator[FrameType]:
    """The frames outside the loops' own code, innermost first."""
    return dropwhile(lambda frame: module_of(frame).startswith(_LOOP_CODE), outward(sys._getframe(1)))


def _is_asked_by_another_pass() -> bool:
    """As the inner one is in `loop(tqdm(data))`. The `for` statement then drives only the outer one."""
    own = takewhile(lambda frame: module_of(frame).startswith(_LOOP_CODE), outward(sys._getframe(1)))
    return sum(frame.f_code.co_qualname == "Pass.items" for frame in own) > 1


def _is_wrapper(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _SUSPENDS) and hands_items_on(frame.f_code, frame.f_lasti)


class Driver:
    """The code that consumes an iterator. Made when `iter` is called."""

    def __init__(self) -> None:
        self.frame = next(dropwhile(_is_wrapper, _callers()))
        self.site = Site(self.frame.f_code, self.frame.f_lasti)  # where `iter` was called; the first `next` replaces it
        self.where = f"{self.frame.f_code.co_filename}:{self.frame.f_lineno}"
        self.suspends = bool(self.frame.f_code.co_flags & _SUSPENDS)
        #: Another pass is opening it as its source, as in `loop(tqdm(data))`.
        self.is_a_source = module_of(self.frame) == Source.__module__
        #: Whether a `for` statement drives it, at most through `enumerate` and wrappers. Known from the first `next`.
        self.is_for = False
        self.feeds_a_for = False  # a `for` consumes the items, perhaps through `zip` or a generator
        self._items: Callable[[], object] = lambda: None
        self._wrappers: list[CodeType] = []
        self._is_direct = self._is_released = False
        # Now, since the first scan comes before the first `next`, and must already see this frame.
        if not self.suspends and not is_user_module(module_of(self.frame)) and self._is_in_a_for():
            self._adopt()

    def _adopt(self) -> None:
        if self.frame.f_code not in followed_code:
            adopt(module_of(self.frame))

    def _is_in_a_for(self) -> bool:
        return flow(self.site.code).leads_to_a_for(self.site.offset)

    def attach(self, items: Iterator[Any]) -> None:
        self._items = weakref.ref(items)

    def identify(self) -> None:
        """At the first `next`, finds the code that consumes the items, and whether it is a `for` statement."""
        opener, opened = self.frame, self.site.offset
        self._wrappers = [frame.f_code for frame in takewhile(_is_wrapper, _callers())]
        self.frame = next(dropwhile(_is_wrapper, _callers()))
        code = self.frame.f_code
        self.site = Site(code, flow(code).start(self.frame.f_lasti))
        asker = next(dropwhile(lambda frame: frame.f_code.co_flags & _SUSPENDS, _callers()), self.frame)
        self.feeds_a_for = flow(asker.f_code).is_for_statement(asker.f_lasti) and not _is_asked_by_another_pass()
        if self.feeds_a_for and code.co_flags & _SUSPENDS:
            self.site = Site(asker.f_code, flow(asker.f_code).start(asker.f_lasti))
            self.where = f"{asker.f_code.co_filename}:{asker.f_lineno}"
        if code.co_flags & _SUSPENDS or not self.feeds_a_for:
            return
        self._is_direct = (
            not self._wrappers and opener is self.frame and flow(code).is_iter_of(opened, self.site.offset)
        )
        route = self.site, tuple(self._wrappers)
        if not self._is_direct and route not in _is_only_counted_at:  # searching the heap is slow
            _is_only_counted_at[route] = all(type(it) is enumerate and not _holders(it) for it in self._between())
        self.is_for = self._is_direct or _is_only_counted_at[route]
        if self.is_for:
            self._adopt()

    def _between(self) -> list[Any]:
        """Returns the iterators, other than wrappers, between the pass and its `for`. Call it only during a fetch."""
        frames = list(takewhile(_is_wrapper, _callers()))
        generators = [it for it in instances_of([GeneratorType]) if it.gi_running] if frames else []
        wrappers = [it for it in generators if it.gi_frame in frames]
        del generators
        return [holder for iterator in [self._items(), *wrappers] for holder in _holders(iterator)]

    def count_from(self, index: int) -> None:
        """Have any `enumerate` around a resumed pass go on at the right count."""
        for holder in self._between() if index and not self._is_direct else ():
            counters.advance(holder, index)

    def release(self) -> None:
        """Let go of the frame, which holds every variable in it."""
        self._is_released = True
        del self.frame

    @property
    def head(self) -> int:
        """The place of its `for` among the instructions."""
        return flow(self.site.code).place(self.site.offset)

    def frames_up_to(self, outer: "Driver") -> Iterator[FrameType]:
        """From this loop's frame out to that of a loop around it."""
        for frame in outward(self.frame):
            yield frame
            if frame is outer.frame:
                return

    def is_asking(self) -> bool:
        """Whether the `for` itself wants the next item, rather than a `next` in its body."""
        offset = self.frame.f_lasti
        return offset == self.site.offset or flow(self.site.code).start(offset) == self.site.offset

    def advanced_by_body(self) -> list[Any]:
        """The values of the variables that the `for` statement's body gives to `next`."""
        paths = flow(self.site.code)
        steps = [it for it in paths.instructions if it.opname != "PUSH_NULL"]
        pairs = (pair for pair in pairwise(steps) if pair[0].opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        names = [
            it.argval for call, it in pairs if call.argval == "next" and paths.is_inside(it.offset, self.site.offset)
        ]
        variables = self.frame.f_globals | read_locals(self.frame) if names else {}
        return [variables.get(name) for name in names if isinstance(name, str)]

    def has_left(self) -> bool:
        """Whether the `for` was left while something still refers to its iterator."""
        if not self.is_for or self._is_released:
            return False
        running = any(frame is self.frame for frame in outward(sys._getframe(1)))
        return not (running and flow(self.site.code).is_inside(self.frame.f_lasti, self.site.offset))

    def is_leaving_plainly(self) -> bool:
        """Whether the code goes on from here just as if the loop had run out."""
        caller = next(dropwhile(lambda frame: frame.f_code in self._wrappers, _callers()), None)
        if not self.is_for or caller is not self.frame:
            return False
        return self.is_asking() or flow(self.site.code).is_plain_break(self.frame.f_lasti, self.site.offset)


def _holders(iterator: object) -> list[Any]:
    """What holds `iterator`, besides variables. `zip` and `map` show as their tuple of iterators."""
    holders = gc.get_referrers(iterator)
    return [it for it in holders if issubclass(type(it), tuple | Iterator) and not inspect.isgenerator(it)]
