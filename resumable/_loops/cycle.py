"""An endless iterator whose position is saved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from resumable._consent import allows_inexact
from resumable._data.tape import Tape
from resumable._errors import BadOption, Mismatch, WrongType
from resumable._loops.open_loops import skip_items
from resumable._loops.sources import source_for
from resumable._migration.manifests import migrate_state
from resumable._protocols import END, Handler, Role
from resumable._records import SavedState, as_written, map_arrays
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.tree import Encoded, freeze, thaw
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.capture import capture
from resumable._state.snapshot.generators import scan_data
from resumable._state.snapshot.restore import Restore
from resumable._state.snapshot.undo import Undo

T = TypeVar("T")


class Cycle(Iterator[T]):
    """Made by `cycle`. It tracks its own data, since it may start before the run does."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable = iterable
        self._source = source_for(iterable)
        self._tape = Tape(self._source)
        self._iterator: Iterator[T] | None = None
        self._passes = self._index = 0
        self._opening: Any = None  # generators and data as they were when the pass began
        self._pending: dict[str, Any] | None = None
        self._tracker = Tracker()
        scan = scan_data(iterable)
        self._tracker.enter(scan, 0)
        self._undo = Undo(self._tracker, scan)

    def __next__(self) -> T:
        if self._pending is not None:
            self._seek(self._pending)
        item = END if self._iterator is None else next(self._iterator, END)
        if item is END:
            self._opening, self._source = self._capture(), source_for(self._iterable)
            self._tape = Tape(self._source)
            self._iterator, self._passes, self._index = self._tape.open(), self._passes + 1, 0
            item = next(self._iterator, END)
        if item is END:
            raise BadOption("cycle() got no item from a new pass over its data; is the data empty?")
        self._index += 1
        return item

    def _scan(self) -> Scan:
        """Scans the data, without reading the large values that it began with. The run reads those at a save."""
        return scan_data(self._iterable, self._tracker, lambda node: self._tracker.is_old(node.value))

    def _capture(self, skip_data: bool = False) -> dict[str, Any]:
        scan = self._scan()
        # The run itself saves a model that the data holds.
        first_kept = Role.GENERATOR if skip_data else Role.PLAIN
        skip = {id(node.value) for node, handler in scan.objects() if not first_kept <= handler.role < Role.LOG}
        saved = map_arrays(capture(self._tracker, scan, skip).saved, lambda array: array.copy())
        return {"nodes": list(map(as_written, saved.nodes)), "random": saved.random}

    def _apply(self, saved: SavedState | dict[str, Any]) -> None:
        Restore(self._tracker, self._scan(), msgspec.convert(saved, SavedState)).apply()

    def _state(self) -> dict[str, Any]:
        if self._pending is not None:
            return self._pending
        return {
            "passes": self._passes,
            "index": self._index,
            "shape": self._source.shape(),
            "opening": Encoded(self._opening),
            "position": Encoded(freeze(self._source.position() if self._passes else None)),
            "tape": Encoded(self._tape.written()),
            "now": Encoded(self._capture(skip_data=True) | {"random": None}),
        }

    def _seek(self, state: dict[str, Any]) -> None:
        """Goes to a loaded position. This waits until an item is wanted, since a resume loads state more than once."""
        begun, done = self._iterator if self._passes == state["passes"] else None, self._index
        self._pending, self._iterator = None, None
        self._passes, self._index, self._opening = state["passes"], state["index"], state["opening"].tree
        if not self._passes or state["shape"] != self._source.shape():
            return
        random = self._capture(skip_data=True)["random"]
        if begun is not None and not self._source.can_reopen and done <= self._index:
            self._iterator = begun  # set-up code has drawn from it
            skip_items(begun, self._index - done)
        else:
            self._apply(self._undo.first_state(self._tracker, self._scan()))
            self._apply(migrate_state(self._opening))
            self._source = source_for(self._iterable)
            position = thaw(state["position"].tree)
            self._tape = Tape(self._source, state["tape"].tree if "tape" in state else None)
            self._iterator = self._tape.reopen(self._index, position, skip_items)
        self._apply(migrate_state(state["now"].tree) | {"random": random})

    def _resumable_handler(self) -> Handler:
        return _CycleHandler(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the beginning."""
        return Cycle, (self._iterable,)


class _CycleHandler(Handler):
    role = Role.DATA
    target: Cycle[Any]

    def state(self) -> dict[str, Any]:
        return self.target._state()

    def check(self, state: dict[str, Any]) -> None:
        for name, found in self.target._source.shape().items():
            if state["shape"].get(name, found) != found and not allows_inexact():
                raise Mismatch(name.replace(" ", "_"), state["shape"][name], found)

    def load(self, state: dict[str, Any]) -> None:
        for key in state.keys() & {"opening", "position", "tape", "now"}:
            state[key] = state[key].owned()
        self.target._pending = state

    def concerns(self) -> list[str]:
        problem = self.target._tape.problem() if self.target._iterator is not None else None
        return [*self.target._source.concerns(), *([f"{problem}."] if problem else [])]


def cycle(iterable: Iterable[T]) -> Iterator[T]:
    """Pass over `iterable` again and again, for a loop body that calls `next()` itself.

    Unlike `itertools.cycle` it keeps no items, so a loader shuffles anew on each pass.

    >>> batches = resumable.cycle(loader)  # doctest: +SKIP
    >>> x, y = next(batches)               # doctest: +SKIP
    """
    if isinstance(iterable, Iterator):
        raise WrongType(
            "cycle() needs data that can be iterated again, such as a loader, not an iterator", page="live-iterator"
        )
    return Cycle(iterable)
