"""The way back into the loops that were open at a save."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from resumable._arrays import Array
from resumable._consent import refuse_inexact, way_back
from resumable._credentials.known import HIDDEN, stands_for
from resumable._engine.context import Context
from resumable._engine.levels import Level
from resumable._engine.prospects import Prospects
from resumable._engine.saver import Saver, feeding
from resumable._errors import ResumeError, notify, warn
from resumable._loops.passes import Pass
from resumable._loops.replayed.fingerprints import matches
from resumable._loops.replayed.tape import Tape
from resumable._loops.sources import END, prepend
from resumable._plugins import restoring
from resumable._progress import describe
from resumable._protocols import Role, Skip
from resumable._state import report, slots
from resumable._state.checking import differences
from resumable._state.fit import check_program
from resumable._state.graph import Scan
from resumable._state.orders import put_in_order
from resumable._state.own_loads import accept_what_loads_left
from resumable._state.partial_pasts import PartialRestore
from resumable._state.records import Ending, Opening, Record, SavedState, map_arrays
from resumable._state.references import with_credentials
from resumable._state.restore import Restore, set_random_state
from resumable._state.settings import SHAPE, VALUE, Difference, compare_settings, refuse_reuse, retrace
from resumable._state.tracker import Tracker
from resumable._state.tree import thaw
from resumable._state.windows import Windows
from resumable._storage.checkpoint import Checkpoint

_MOST_TOLD = 20
_SAME_SIZE = "Undo the change, or consent to a restart of the interrupted pass with the saved state."
_SAME_DATA = (
    "Seed whatever builds or splits the data, sort what comes from a set or a folder, and do not change it between "
    "launches."
)


class Replay:
    """One resume from a checkpoint. `ending` is given if the saved run left its loop by `break` after it."""

    def __init__(self, checkpoint: Checkpoint, context: Context, saver: Saver, ending: Ending | None) -> None:
        self.checkpoint, self._options, self._program, self._saver = checkpoint, context.options, context.program, saver
        self._ranks, self._files, self._guards = context.ranks, context.files, context.guards
        self._rank, size = context.ranks.rank, context.ranks.size
        self._ending, self._observers, self._store = ending, context.observers, context.store
        self._set_up: Scan | None = None  # keeps alive what the save refers to and the replay drops
        self._differences: list[Difference] = []
        self._is_resized = size != len(checkpoint.ranks)
        if self._is_resized:
            cause = f"the checkpoint's world size is {len(checkpoint.ranks)}, and now it is {size}"
            refuse_inexact(cause, _SAME_SIZE, page="size-changed")
        self._record = checkpoint.resharded(self._rank) if self._is_resized else checkpoint.ranks[self._rank]
        self._program.is_itemized = self._record.is_itemized
        self._saved_loops = self._record.loops
        self._history = self._record.history
        self._innermost = len(self._saved_loops) - 1
        self._save: Restore | None = None
        self._has_arrived = self._is_run_finished = False
        self._is_over: bool | None = None

    def reopens(self, current: Pass) -> bool:
        return current.depth <= self._innermost and stands_for(self._saved_loops[current.depth].key, current.key)

    def left_by(self, current: Pass) -> SavedState | None:
        """What a loop left behind, if it had finished in the iteration that is being replayed."""
        is_inner = 0 < current.depth <= self._innermost
        return dict(self._saved_loops[current.depth - 1].finished).get(current.key) if is_inner else None

    def leads_through(self, level: Level) -> bool:
        """False for a loop that runs as it did the first time: one without save points, or one in set-up code."""
        current, known = level.loop, self._history.get(level.loop.key)
        if not current.driver.is_for or (level.parent is not None and not level.parent.can_save):
            return False
        if self.reopens(current) or self.left_by(current) is not None or known is None:
            return True
        return level.parent is not None and known.trains  # one that does not train may be a validation run on a timer

    def is_last(self, current: Pass) -> bool:
        return current.depth == self._innermost

    def astray(self, instead: str) -> ResumeError:
        return ResumeError(
            f"the checkpoint was saved at {describe(self.checkpoint.progress)}, but on the way back {instead}. "
            "The code above an inner loop must lead to it again: undo the change, or use a new directory.",
            page="way-back",
        )

    def baseline(self) -> tuple[Tracker, Scan]:
        """The program as set-up code has made it, with its weights in the saved order. It has the credentials too."""
        tracker, scan = self._program.baseline()
        self._record = with_credentials(self._record, self._program.credentials, is_told=self._rank == 0)
        self._saved_loops, self._history = self._record.loops, self._record.history
        return self._program.baseline() if put_in_order(scan, self._record.orders) else (tracker, scan)

    def check(self, scan: Scan) -> None:
        """Refuses a program that does not fit the checkpoint. It runs at the top-level loop, before any restore."""
        self._refuse_losses()
        program, now, saved = self._program, self._record.now, self._record.settings
        restored = {it.path for it in now.nodes if it.whole is not None or it.table is not None}
        restored |= {slots.join(it.path, place) for it in now.nodes for place, _ in it.slots}
        found = compare_settings(saved, program.settings, restored)
        if self._record.format is not None:  # it hashed credentials, and each element of a window, so these differ
            windows = {node.path for node in scan.nodes if isinstance(node.array, Windows)}
            found = [it for it in found if HIDDEN not in str(it.found) and not (it.is_data and it.path in windows)]
        self._differences = [change for change in found if not program.ignore.matches(change.path)]
        fed = tuple(f"{loop.data}." for loop in self._history.values() if loop.data is not None)
        for change in self._differences:
            if change.kind == SHAPE and change.path.startswith(fed):
                self._refuse_change(change.path, change.saved, change.found)
            if change.saved_wins:
                program.settings[change.path] = saved[change.path]
        self.follow_devices(0)
        check_program(self._record, program.tracker, scan, program.ignore)
        if self._ending is not None:
            program.retrace = retrace(self._options.directory, self._differences, self._ending.steps)
        program.histories, self._set_up = dict(self._history), scan

    def follow_devices(self, depth: int) -> None:
        """Maps the saved devices to the present ones. It runs at each loop, as the code above may make the model."""
        for saved in self._record.devices[depth : depth + 1]:
            self._program.note_devices(depth, saved)

    def _refuse_change(self, what: str, saved: Any, found: Any) -> None:
        refuse_inexact(f"{what} was {saved} at the save, and now it is {found}", _SAME_SIZE, page="size-changed")

    def reopen(self, level: Level, skip: Skip) -> bool:
        """Bring a pass to its saved item. False if it had to start over, which ends the replay there."""
        current = level.loop
        saved, source = self._saved_loops[current.depth], current.source
        progress = self.checkpoint.progress[current.depth]
        level.opening = deepcopy(saved.opening)  # it lasts for the pass, and must not keep the files mapped
        shape = source.shape()
        changed = [(name, was) for name, was in saved.opening.shape.items() if shape.get(name, was) != was]
        for name, was in changed:
            self._refuse_change(f"the {name} of the loop {current.spec.label!r}", was, shape[name])
        is_range = isinstance(source.iterable, range)
        if changed or (self._is_resized and not is_range):
            current.base, level.opening = (
                saved.base + saved.index,
                replace(level.opening, shape=shape),
            )
            return False
        assert level.data_generators is not None
        current.index, current.base = saved.index, saved.base
        if is_range and current.parent is not None:
            self._keep_stop(current, saved.opening.stop)
        if saved.exhausted and not is_range and current.total is not None and current.total == saved.total:
            current.iterator = iter(())
        else:
            self._set_randomness(saved.opening, level)
            level.tape = Tape(source, saved.tape)
            current.iterator = level.tape.reopen(saved.index, thaw(saved.position), skip)
            if level.tape.has_other_items and not self._is_resized:
                self._refuse_other_data(
                    f"the first {saved.index} items of the loop {current.spec.label!r} are not those"
                )
        if is_range and current.spec.total is None:
            current.total = source.length()
        level.data_generators.restore(saved.generators)
        current.meter.stand_at(progress)
        return True

    def _keep_stop(self, current: Pass, stop: int | None) -> None:
        """Format 1 has no pasts, so replayed code may work out an inner range from a buffer that has since grown."""
        found: Any = current.source.iterable
        if stop is None:
            return
        if found.stop != stop and any(change.kind != VALUE or not change.saved_wins for change in self._differences):
            warn(
                f"the range of the loop {current.spec.label!r} ended at {stop} at the save, and now at {found.stop}",
                page="size-changed",
            )
        elif found.stop != stop:
            current.source.iterable = range(found.start, stop, found.step)

    def _set_randomness(self, opening: Opening, level: Level) -> None:
        assert level.data_generators is not None
        inside = {it.path for it in self._record.now.nodes if it.shared is not None}  # left to their owners' loads
        self._program.generators.restore(it for it in opening.generators if it[0] not in inside)
        level.data_generators.restore(opening.data_generators)
        set_random_state(opening.random)

    @restoring()
    def rewind(self, level: Level, scan: Scan) -> None:
        """Give an outer loop the start of its iteration."""
        current = level.loop
        start = self._saved_loops[current.depth].start
        if start is None:
            raise ResumeError(
                f"the checkpoint does not say how its iteration of {current.spec.label!r} began", page="damaged"
            )
        restore = self._restore_of(start, scan, current)
        restore.feeding = feeding(level.chain())
        if isinstance(restore, PartialRestore) and current.depth == 0 and not start.is_first:
            restore.restructure()
            pasts = [past for it in self._saved_loops for past in (it.start, *dict(it.finished).values()) if past]
            restore.borrow_large_values({name for past in pasts for name in past.read})
        _apply(restore)
        self._files.rewind(current.depth)

    @restoring()
    def skip_finished(self, level: Level, scan: Scan, left: SavedState) -> None:
        """Hand back what a finished inner loop left behind."""
        current, restore = level.loop, self._restore_of(left, scan, level.chain()[-2].loop)
        restore.feeding = feeding(level.chain()[:-1])
        _apply(restore)
        self._files.rewind(current.depth - 1, current.key)
        current.skip_as_finished(self._saved_loops[current.depth - 1].counts.get(current.key, 0))

    def _restore_of(self, past: SavedState, scan: Scan, outer: Pass) -> Restore:
        program, past = self._program, self._fitting(past)
        if self._record.format is None:
            named = Prospects(program.code, (), self._guards).names_between_loops(outer.driver)
            return program.restore(scan, past, named)
        self._save = self._save or program.restore(scan, self._record.now)
        return PartialRestore(program.tracker, scan, past, program.ignore, self._save)

    def _fitting(self, past: SavedState) -> SavedState:
        """If the world size has changed, a rank's shards no longer fit. The save's whole tensors stand in for them."""
        if not self._is_resized:
            return past
        whole = {it.name: it for it in self._record.now.nodes if it.old}
        nodes = [whole.get(it.name) if _has_shards(it) else it for it in past.nodes]
        return replace(past, nodes=[it for it in nodes if it is not None])

    def _is_finished(self, level: Level) -> bool:
        current = level.loop
        if not self._saved_loops[-1].exhausted and (current.depth or not isinstance(current.source.iterable, range)):
            return False
        # Fetching before the restore is safe: either the save came after this fetch, or the source is a range.
        item = current.fetch()
        current.iterator = prepend(item, current.iterator)
        level.was_finished = item is END and self._saved_loops[-1].exhausted
        return item is END

    def take_stock(self, level: Level) -> None:
        """Work out where the run stands; refuse a finished one that was set up otherwise."""
        current, is_finished = level.loop, self._is_finished(level)
        is_over = is_finished or current.is_at_limit
        if is_over:
            refuse_reuse(self._options.directory, self._differences)
        self._refuse_other_inputs()
        self._is_over, self._is_run_finished = is_over, is_finished

    def _say_where(self) -> None:
        """After the files have gone back, since these lines may go to one of them."""
        if self._is_over is None:  # a pass has had to start over
            return
        is_over, where = self._is_over, describe(self.checkpoint.progress)
        if self._rank == 0:
            is_finished = self._is_run_finished
            notify(f"the run is finished ({where}); restoring its end" if is_finished else f"resuming at {where}")
        told = [change for change in self._differences if not (change.is_data or (is_over and change.kind == VALUE))]
        for change in sorted(told, key=lambda it: it.kind == VALUE)[:_MOST_TOLD] if self._rank == 0 else ():
            if change.saved_wins and change.kind != VALUE:
                warn(str(change), page="setting-changed")
            else:
                notify(str(change))

    def _refuse_other_inputs(self) -> None:
        changes = [it for it in self._differences if it.is_data and not self._files.vouches_for(it.path)]
        for change in changes[:_MOST_TOLD]:
            refuse_inexact(change.plainly(), _SAME_DATA, page="data-changed")

    def _refuse_losses(self) -> None:
        """Every rank looks at all ranks' losses, so that they refuse together."""
        found = {lost.message: lost for rank in self.checkpoint.ranks for lost in rank.lost}
        losses = [lost for lost in found.values() if not self._program.ignore.covers(lost.path)]
        if not losses:
            return
        self._saver.note_earlier_losses()
        said = " ".join(lost.message for lost in losses[:_MOST_TOLD]).removesuffix(".")
        cause = f"{self.checkpoint.name} lacks something that an exact resume needs. Its run said: {said}"
        exact = [name for name in self._store.names() if self._store.summary(name).is_exact]
        refuse_inexact(cause, way_back(str(self._store), exact), page="not-restored")

    def arrive(self, scan: Scan, chain: list[Level]) -> None:
        """Restore everything, which undoes whatever the replayed code did."""
        restore = self._program.restore(scan, self._record.now)
        restore.feeding, restore.calls_every_load = feeding(chain), self._record.format is not None
        with self._files.arriving(scan), restoring():
            handlers = restore.apply()
            self._ranks.gather(True)
            for handler in handlers:
                handler.settle()
        self._say_where()
        self._program.tracker.made.clear()
        self._program.histories, self._save, self._set_up = dict(self._history), None, None
        restored = self._program.scan()
        self._check_restored(restored)
        self._has_arrived = True
        accept_what_loads_left(self._program.tracker, restored, self._record.now)
        if not self._saver.writer.inspector.known:  # the checkpoint's weights were finite
            self._program.health.note_healthy(restored)
        weights = self._program.weights_stamp()  # the restore has touched them, but that was no training
        for level in chain:
            level.loop.meter.start()
            level.saved_step, level.weights_stamp = level.loop.step, weights
        for observer in self._observers:
            observer.on_restore(self._record.memos)

    def _check_restored(self, scan: Scan) -> None:
        if self._is_resized:  # the shards are others now, and the user has consented to that
            return
        own = differences(self._program.tracker, scan, self._record.now, is_older=self._record.format is not None)
        paths = list(dict.fromkeys(path for found in self._ranks.gather(own) for path in found or ()))
        if not paths:
            return
        cause = f"after the restore, {report.listed(paths)} is not as {self.checkpoint.name} has it"
        refuse_inexact(cause, _mirroring(self._record.now, paths), page="failed-check")

    def compare_item(self, current: Pass, item: Any, is_comparable: bool) -> None:
        """Refuses an item that is not the saved run's. For the item after the save, all ranks refuse together."""
        is_other = is_comparable and self._is_other_item(current, item)
        if any(self._ranks.gather(is_other)) if self._has_arrived else is_other:
            self._refuse_other_data(f"item {current.index + 1} of the loop {current.spec.label!r} is not the one")

    def _is_other_item(self, current: Pass, item: Any) -> bool:
        if item is END and not self.is_last(current):
            raise self.astray(f"the loop {current.spec.label!r} had no item {current.index + 1}")
        expected = self._record.next_item if self.is_last(current) else self._saved_loops[current.depth].item
        if expected is None or self._is_resized or isinstance(current.source.iterable, range):
            return False
        return not matches(expected, item, current.spec.iterable)

    def _refuse_other_data(self, what: str) -> None:
        refuse_inexact(f"{what} that the saved run had: the data differs", _SAME_DATA, page="data-changed")


def _has_shards(record: Record) -> bool:
    arrays: dict[Array, Array] = {}
    map_arrays(record, lambda array: arrays.setdefault(array, array))
    return any("shard" in array.meta for array in arrays)


def _apply(restore: Restore) -> None:
    """Restores in mid-replay. Settling is left for later, except for optimizers.

    Settling a model may involve the other ranks, and settling a log cannot be undone.
    """
    for handler in restore.apply():
        if handler.role is Role.OPTIMIZER:
            handler.settle()


def _mirroring(saved: SavedState, paths: list[str]) -> str:
    """The remedy for these differences, if they may be the doing of the program's own `load_state_dict`."""
    owners = [it.path for it in saved.nodes if it.turn is not None]
    if not owners:
        return ""
    remedy = f"Only its own load_state_dict restores {report.listed(owners)}, so make that mirror its state_dict."
    is_misplaced = any(it.path in paths for it in saved.nodes if it.turn is not None or it.position is not None)
    return remedy if is_misplaced else f"{remedy} If it changes a value on purpose, pass ignore={paths[:_MOST_TOLD]!r}."
