"""Makes checkpoints and snapshots of the open loops and the program."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from resumable._errors import SaveError, notify
from resumable._logs import open_logs
from resumable._loops.agreement import Agreement, Exchange, Place
from resumable._loops.passes import Pass
from resumable._loops.scene import Scene
from resumable._options import Options
from resumable._protocols import Guard, Role
from resumable._state import report
from resumable._state.capture import Moment, freeze
from resumable._state.discovery import Scan
from resumable._state.tree import Encoder
from resumable._storage.format import Draft
from resumable._storage.store import Store, snapshot_series
from resumable._storage.writer import Save, Writer


def place_in_data(current: Pass) -> dict[str, Any]:
    """Where a pass stands, before its next fetch."""
    assert current.data_generators is not None
    return {
        "key": current.key,
        "index": current.index,
        "base": current.base,
        "total": current.total,
        "opening": current.opening,
        "position": freeze(current.source.position()),
        "generators": current.data_generators.capture(),
    }


def owned_by(chain: list[Pass]) -> set[int]:
    return {id(owned) for current in chain for owned in current.source.owned}


class Saver:
    def __init__(self, options: Options, store: Store, scene: Scene, wake: Callable[[], None]) -> None:
        self._options, self._store, self._scene = options, store, scene
        self.writer = Writer(store, wake)
        self.exchange: Exchange | None = None
        self.agreement: Agreement | None = None
        self.rank = 0
        self.latest: Save | None = None
        self._has_reported = False

    def checkpoint(self, chain: list[Pass], place: Place, background: bool) -> None:
        """Start saving at the innermost of `chain`. It is committed at `writer.finish`."""
        self.writer.wait()
        scene, innermost = self._scene, chain[-1]
        scan = scene.scan()
        loops = [self._outer_loop(current) for current in chain[:-1]]
        loops.append(place_in_data(innermost) | {"exhausted": innermost.is_exhausted})
        guards = self._guards(scan) if background else []
        moment = self._capture(scan, owned_by(chain))
        self._report(scan, moment, chain)
        record = {
            "loops": loops,
            "now": moment.tree(),
            "objects": sorted(path for paths in scene.tracker.aliases.values() for path in paths),
            "lost": list(moment.lost.values()),
            "history": Encoder().encode(scene.loops),
            "settings": Encoder().encode(scene.settings),
            "rewritten": sorted(scene.tracker.rewritten),
        }
        save = Save(Draft(record), [current.progress() for current in chain], keep=self._options.keep, guards=guards)
        if self.agreement is not None and self.exchange is not None:
            if self.agreement.broken:
                raise SaveError(f"cannot save: {self.agreement.broken}")
            save.rank, save.is_agreed = self.rank, self.agreement.verdict
            save.gather = partial(self.exchange.gather, "checkpoint")
            self.agreement.claim(place)
        self.latest = save
        self.writer.start(save, background)

    def _outer_loop(self, current: Pass) -> dict[str, Any]:
        assert current.start is not None
        finished = [[key, moment.tree()] for key, moment in current.start.finished.items()]
        start = current.start
        return start.place | {"start": start.moment.tree(), "item": start.item, "finished": finished}

    def _guards(self, scan: Scan) -> list[Guard]:
        return [guard for _, handler in scan.objects() if (guard := handler.guard()) is not None]

    def _capture(self, scan: Scan, skip: set[int]) -> Moment:
        for file in open_logs(scan):
            file.flush()
        return self._scene.capture(scan, full=True, skip=skip)

    def _report(self, scan: Scan, moment: Moment, chain: list[Pass]) -> None:
        if not self._has_reported and self.rank == 0:
            notify(f"saving to {self._store}; {report.contents(scan, moment)}")
        self._has_reported = True
        starts = [current.start.moment for current in chain if current.start is not None]
        for message in report.concerns(scan, [moment, *starts], set(self._replayed(chain))):
            self._scene.warn_once(message)

    def _replayed(self, chain: list[Pass]) -> Iterator[int]:
        """The iterators that feed the open loops and that a replay makes anew."""
        for current in chain:
            feeding = [current.iterator, current.spec.iterable]
            for _ in range(3):
                inner = (it for it in gc.get_referents(*feeding) if isinstance(it, Iterator | tuple))
                feeding += [it for it in inner if not isinstance(it, tuple) or len(it) < 100]
            yield from (id(it) for it in feeding if current.level == 0 or not self._scene.tracker.is_old(it))

    def snapshot(self, name: str, scan: Scan, chain: list[Pass], notes: dict[str, Any] | None = None) -> None:
        """Rank 0 writes it alone, unless the state is sharded: then every rank must ask for it."""
        is_sharded = self.exchange is not None and any(handler.is_sharded() for _, handler in scan.objects())
        if self.rank and not is_sharded:
            return
        self.writer.wait()
        logs = {id(node.value) for node, handler in scan.objects() if handler.role is Role.LOG and not notes}
        record = {"now": self._capture(scan, logs).tree(), "notes": notes or {}}
        save = Save(Draft(record), [current.progress() for current in chain], snapshot_series(name))
        if is_sharded and self.exchange is not None:
            save.rank, save.gather = self.rank, partial(self.exchange.gather, "snapshot")
        self._write(save, self._options.background)

    def mark_log_origins(self, scan: Scan) -> None:
        """A run killed before its first checkpoint starts afresh, and so must its logs."""
        logs = {node.path: handler for node, handler in scan.objects() if handler.role is Role.LOG}
        if not logs:
            return
        for file in open_logs(scan):
            file.flush()
        series = f"log-origins/{self.rank}"
        origin, _ = self._store.newest(series)
        if origin is None:
            nodes = [
                {"name": path, "path": path, "type": "log", "old": True, "state": freeze(handler.state())}
                for path, handler in logs.items()
            ]
            self._write(Save(Draft({"now": {"nodes": nodes, "random": None}}), [], series), background=False)
        else:
            self.settle(scan, self._scene.restore(scan, origin.ranks[0]["now"]).apply(), together=False)

    def settle(self, scan: Scan, handlers: list[Any], together: bool = True) -> None:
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
