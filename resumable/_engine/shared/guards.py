"""Knows the code under `if not run.replaying:`, which a replay does not come to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from types import CodeType, FrameType

from resumable._cpython.bytecode import flow, reach_if_true
from resumable._loops.driver import Driver


class ReplayGuards:
    def __init__(self) -> None:
        #: The places of the instructions that have read `run.replaying`.
        self._reads: defaultdict[CodeType, frozenset[int]] = defaultdict(frozenset)
        #: How often it has been read.
        self.reads = 0

    def note_read(self, frame: FrameType) -> None:
        self.reads += 1
        self._reads[frame.f_code] |= {flow(frame.f_code).place_of_result(frame.f_lasti)}

    def reach(self, code: CodeType, start: int, wall: int | None = None) -> Set[int]:
        """The places that a replay can reach from `start` without passing `wall`."""
        return reach_if_true(code, self._reads.get(code, frozenset()), start, wall)

    def hide(self, inner: Driver, outer: Driver) -> bool:
        """Whether the inner loop is under a guard, in its own function or in one further out."""
        for frame in inner.frames_up_to(outer) if self._reads else ():
            code, start = frame.f_code, outer.head if frame is outer.frame else 0
            if code in self._reads and flow(code).place(frame.f_lasti) not in self.reach(code, start):
                return True
        return False
