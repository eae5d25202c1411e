"""Makes checkpoints and snapshots of the open loops and the program."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from resumable._errors import SaveError, Unstorable, notify
from resumable._logs import open_logs
from resumable._loops.agreement import Agreement, Exchange, Place
from resumable._loops.passes import Pass
from resumable._loops.scene import Scene
from resumable._options import Options
from resumable._plugins import ask
from resumable._protocols import Guard, Handler, Role
from resumable._state import report
from resumable._state.capture import Captured, capture
from resumable._state.graph import Scan
from resumable._state.nodes import Node
from resumable._state.records import Ending, LoopRecord, RankRecord, Record, SavedState
from resumable._state.tracker import Tracker
from resumable._state.tree import freeze
from resumable._state.verdicts import Account, LateModules
from resumable._storage.format import Draft
from resumable._storage.store import Store, snapshot_series
from resumable._storage.writer import Save, Writer


def place_in_data(current: Pass) -> LoopRecord:
    """Where a pass stands, before its next fetch."""
    assert current.data_generators is not None and current.opening is not None
    generators, position = current.data_generators.capture(), freeze(current.source.position())
    return LoopRecord(current.key, current.index, current.base, current.opening, generators, current.total, position)


def owned_by(chain: list[Pass]) -> set[int]:
    return {id(owned) for current in chain for owned in current.source.owned}


def feeding(chain: list[Pass]) -> set[int]:
    """The iterators that feed these loops, and that a replay brings to their places."""
    found = [it for current in chain for it in (current.iterator, current.spec.iterable) if isinstance(it, Iterator)]
    for _ in range(3):
        inner = (it for it in gc.get_referents(*found) if issubclass(type(it), Iterator | tuple))
        found += [it for it in inner if not isinstance(it, tuple) or len(it) < 100]
    return set(map(id, found))


class Saver:
    def __init__(self, options: Options, store: Store, scene: Scene, wake: Callable[[], None]) -> None:
        self._options, self._store, self._scene = options, store, scene
        self.writer = Writer(store, wake)
        self.exchange: Exchange | None = None
        self.agreement: Agreement | None = None
        self.rank = 0
        self.latest: Save | None = None
        self._late_modules = LateModules()
        self._has_reported = False

    def checkpoint(self, chain: list[Pass], place: Place, background: bool) -> None:
        """Start saving at the innermost of `chain`. It is committed at `writer.finish`."""
        self.writer.wait()
        scene, innermost = self._scene, chain[-1]
        earlier = _earlier_captures(chain)
        guards = self._guards() if background else []
        scan = scene.scan(full=True, held=[value for captured in earlier for _, value in captured.held])
        last = replace(place_in_data(innermost), exhausted=innermost.is_exhausted)
        now = self._capture(scan, owned_by(chain))
        for record, value in (pair for captured in earlier for pair in captured.held):
            record.from_save = now.names.get(id(value), "")
        saved = RankRecord(
            now.saved,
            [*map(_outer_loop, chain[:-1]), last],
            scene.loops,
            scene.settings,
            objects=sorted(path for paths in scene.tracker.aliases.values() for path in paths),
            rewritten=sorted(scene.tracker.rewritten),
            lost=self._tell(scan, now, chain),
        )
        save = Save(Draft(saved), [current.progress() for current in chain], keep=self._options.keep, guards=guards)
        if self.agreement is not None and self.exchange is not None:
            if self.agreement.broken:
                raise SaveError(f"cannot save: {self.agreement.broken}")
            save.rank, save.is_agreed = self.rank, self.agreement.verdict
            save.gather = partial(self.exchange.gather, "checkpoint")
            self.agreement.claim(place)
        self.latest = save
        self.writer.start(save, background)

    def rehearse(self, chain: list[Pass]) -> None:
        """Find out what a save would hold and lose here, and tell the user. Nothing is copied or written."""
        place_in_data(chain[-1])  # by which a source decides what it restores itself
        scan = self._scene.scan(full=True)
        self._tell(scan, self._capture(scan, owned_by(chain)), chain)

    def _guards(self) -> list[Guard]:
        """Asked before the scan, whose own references to an object's arrays would look like the program's."""
        handlers = filter(None, (ask("handler", value) for value in self._scene.weights.values()))
        return [guard for handler in handlers if (guard := handler.guard()) is not None]

    def _capture(self, scan: Scan, skip: set[int]) -> Captured:
        for file in open_logs(scan):
            file.flush()
        return self._scene.capture(scan, skip)

    def _tell(self, scan: Scan, now: Captured, chain: list[Pass]) -> list[str]:
        """Warn of all that would make a resume inexact. Returns why each thing that is lost is lost."""
        scene = self._scene
        starts = [(it.start.captured, feeding(chain[: it.level + 1])) for it in chain if it.start is not None]
        account = Account(scan, now, feeding(chain), starts)
        concerns = [*account.concerns(), *self._late_modules.concerns(scan, scene.tracker)]
        if not self._has_reported and any(current.step for current in chain) and self.rank == 0:
            self._has_reported = True
            size, names = report.contents(scan, now)
            loops = ", ".join(current.spec.name for current in chain)
            notify(f"a save to {self._store} will hold about {report.size_text(size)}: {names}")
            lost = report.listed([concern.cause.partition(": ")[0] for concern in concerns])
            notify(f"save points in: {loops}; lost: {lost or 'nothing'}")
        for concern in concerns:
            scene.tell(concern)
        return [concern.message for concern in account.lost()]

    def snapshot(
        self, name: str, scan: Scan, chain: list[Pass], ending: Ending | None = None, tracker: Tracker | None = None
    ) -> None:
        """Rank 0 writes it alone, unless the state is sharded: then every rank must ask for it."""
        is_sharded = self.exchange is not None and any(handler.is_sharded() for _, handler in scan.objects())
        if self.rank and not is_sharded:
            return
        self.writer.wait()
        logs = {id(node.value) for node, handler in scan.objects() if handler.role is Role.LOG and not ending}
        saved = (capture(tracker, scan, logs) if tracker else self._capture(scan, logs)).saved
        save = Save(Draft(RankRecord(saved, ending=ending)), [it.progress() for it in chain], snapshot_series(name))
        if is_sharded and self.exchange is not None:
            save.rank, save.gather = self.rank, partial(self.exchange.gather, "snapshot")
        self._write(save, self._options.background)

    def mark_log_origins(self, scan: Scan) -> None:
        """A run killed before its first checkpoint starts afresh, and so must what it keeps in files."""
        logs = [node for node in scan.nodes if _is_in_a_file(node)]
        if not logs:
            return
        for file in open_logs(scan):
            file.flush()
        series = f"log-origins/{self.rank}"
        origin, _ = self._store.newest(series)
        if origin is None:
            saved = SavedState([record for node in logs if (record := _origin(node))])
            self._write(Save(Draft(RankRecord(saved)), [], series), background=False)
        else:
            self.settle(scan, self._scene.restore(scan, origin.ranks[0].now).apply(), together=False)

    def settle(self, scan: Scan, handlers: list[Handler], together: bool = True) -> None:
        """End a restore."""
        if self.exchange is not None and together:
            self.exchange.gather("resume", True)
        for handler in handlers:
            handler.settle()
        for file in open_logs(scan):
            file.seek(0, 2)

    def _write(self, save: Save, background: bool) -> None:
        self.writer.start(save, background)
        self.writer.finish()
        if not background:
            self.writer.wait()


def _earlier_captures(chain: list[Pass]) -> list[Captured]:
    starts = [current.start for current in chain[:-1] if current.start is not None]
    return [captured for start in starts for captured in (start.captured, *start.finished.values())]


def _outer_loop(current: Pass) -> LoopRecord:
    start = current.start
    assert start is not None
    finished = [(key, captured.saved) for key, captured in start.finished.items()]
    return replace(start.place, start=start.captured.saved, item=start.item, finished=finished)


def _is_in_a_file(node: Node) -> bool:
    return node.handler.role is Role.LOG if node.handler else node.array is not None and node.array.outlives_process


def _origin(node: Node) -> Record | None:
    record = Record(node.path, node.path, "log", old=True)
    try:
        return (
            replace(record, state=freeze(node.handler.state())) if node.handler else replace(record, whole=node.array)
        )
    except Unstorable:  # the first steps warn of it, or refuse it if `state=` names it
        return None
