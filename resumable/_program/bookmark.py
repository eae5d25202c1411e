"""Brings a source back to an item by reading it again, with the random numbers that it had the first time.

That is the last resort. If reading it runs any code, its iterator is saved with the program's state, while that works.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

from resumable._data.fingerprints import matches, next_item, outer_item
from resumable._data.tape import Tape
from resumable._engine.shared.parts import Bookmark
from resumable._loops.passes import Pass
from resumable._program.program import Program
from resumable._protocols import Moved, Skip, Source
from resumable._records import LoopRecord, Opening
from resumable._state.codec.tree import freeze, thaw
from resumable._state.snapshot.capture import random_state
from resumable._state.snapshot.generators import Generators, scan_data
from resumable._state.snapshot.restore import set_random_state


def may_be_stored(loop: Pass) -> bool:
    """An adapter's source knows a better way. And a rerun may move the end of a top-level `islice`, to train on."""
    if loop.parent is None and type(loop.spec.iterable) is islice:
        return False
    return type(loop.source).reopen is Source.reopen


class TapedBookmark(Bookmark):
    def __init__(self, loop: Pass, program: Program) -> None:
        super().__init__(loop)
        self._program, self._generators = program, Generators(scan_data(loop.spec.iterable))
        self._opening: Opening | None = None
        self.tape: Tape | None = None

    @property
    def iterator(self) -> Iterator[Any] | None:
        return self.loop.iterator if self.tape is None else self.tape.iterator

    def go_on_with(self, restored: Iterator[Any]) -> None:
        if restored is self.iterator:  # the tape of a pass that has just begun is still good, and may yet be needed
            return
        self.loop.iterator, self.tape = restored, None

    def read_again_instead(self) -> None:
        self.is_stored = False
        self._program.read_again.add(self.loop.key)

    def _is_worth_storing(self) -> bool:
        if self.tape is None or not self.tape.runs_code or self.loop.key in self._program.read_again:
            return False
        return self._program.sees_iterators and may_be_stored(self.loop)

    def open(self) -> Iterator[Any]:
        iterable, source = self.loop.spec.iterable, self.loop.source
        self.tape = Tape(source)
        stop = iterable.stop if isinstance(iterable, range) else None
        generators = self._program.generators.capture(), self._generators.capture()
        self._opening = Opening(random_state(), *generators, source.shape(), stop)
        iterator = self.tape.open()
        self.is_stored = self._is_worth_storing()
        return iterator

    def record(self) -> LoopRecord:
        loop = self.loop
        assert self._opening is not None
        generators, position = self._generators.capture(), freeze(loop.source.position())
        record = LoopRecord(loop.key, loop.index, loop.base, self._opening, generators, loop.total, position)
        record.is_stored = self.is_stored and loop.index > 0
        record.tape = self.tape.written() if self.tape and not record.is_stored else None
        return record

    def reopen(self, saved: LoopRecord, skip: Skip, is_used_up: bool) -> Iterator[Any]:
        self._opening = deepcopy(saved.opening)  # it lasts for the pass, and must not keep the files mapped
        iterator: Iterator[Any] = iter(())
        if saved.is_stored:
            self._set_randomness(saved.opening)
            self.is_stored = True
            iterator = iterator if saved.exhausted else self.loop.source.open()  # until the restore replaces it
        elif not is_used_up:
            self._set_randomness(saved.opening)
            self.tape = Tape(self.loop.source, saved.tape)
            iterator = self.tape.reopen(saved.index, thaw(saved.position), skip)
            self.is_stored = saved.index == 0 and self._is_worth_storing()
        self._generators.restore(saved.generators)
        return iterator

    def moved(self, saved: LoopRecord, ranks: tuple[int, int]) -> Moved | None:
        if saved.is_stored:
            return None
        found = self.loop.source.moved(saved.opening.shape, saved.index, thaw(saved.position), ranks)
        return found and found._replace(position=freeze(found.position))

    def _set_randomness(self, opening: Opening) -> None:
        self._program.generators.restore(it for it in opening.generators if it[0] not in self._program.left_to_loads)
        self._generators.restore(opening.data_generators)
        set_random_state(opening.random)

    def has_other_items(self) -> bool:
        return self.tape is not None and self.tape.has_other_items

    def problem(self) -> str | None:
        return self.tape.problem() if self.tape and not self.is_stored else None

    def fingerprint(self, item: Any, is_outer: bool = False) -> str | None:
        return outer_item(item) if is_outer else next_item(item, self.loop.spec.iterable)

    def is_same(self, fingerprint: str, item: Any) -> bool:
        return matches(fingerprint, item, self.loop.spec.iterable)
