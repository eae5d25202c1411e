"""Checks a program against its checkpoint, restores it on the way back, and checks it again."""

from __future__ import annotations

from collections.abc import Callable
from types import GeneratorType

from msgspec.structs import replace

from resumable._consent import refuse_inexact, way_back
from resumable._cpython.suspended import set_silent
from resumable._engine.resuming.replay import same_data
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._engine.shared.prospects import Prospects
from resumable._engine.shared.state import Resume
from resumable._errors import listed
from resumable._loops.passes import Pass
from resumable._plugins import restoring
from resumable._program.editing import Editing, refuse_missing_keys, with_new_accumulators
from resumable._program.feeding import feeding
from resumable._program.files.keeper import Files
from resumable._program.program import Program
from resumable._program.resizing import (
    check_sizes,
    join_ranks,
    own_values,
    refuse_held_iterators,
    shared_anew,
    without_what_differs,
)
from resumable._protocols import Role
from resumable._records import (
    EarlierLoop,
    Ending,
    RankRecord,
    SavedState,
    Settings,
    TableRecord,
    WholeRecord,
)
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.orders import put_in_order
from resumable._state.changes.settings import (
    ATTRIBUTE,
    SHAPE,
    VALUE,
    Difference,
    compare_settings,
    refuse_reuse,
    retrace,
)
from resumable._state.changes.tracker import Tracker
from resumable._state.checks.checking import differences
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.fit import check_program
from resumable._state.snapshot.own_loads import accept_what_loads_left, owners
from resumable._state.snapshot.references import with_credentials
from resumable._state.snapshot.renaming import in_each_function, with_names
from resumable._state.snapshot.restore import Restore
from resumable._state.snapshot.starting_anew import counts_of, without
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._system.collector import collector_paused

_MOST_TOLD = 20


class ProgramResume(Resume):
    #: The checkpoint is of format 1 or 2. See `_migration/resuming.py`.
    is_older = False

    def __init__(
        self,
        context: Context,
        program: Program,
        files: Files,
        checkpoint: Checkpoint,
        record: RankRecord,
        ending: Ending | None,
    ) -> None:
        super().__init__(context.state, with_names(record, context.options.renamed))
        self._context, self._program, self._files = context, program, files
        self._checkpoint, self._ending = checkpoint, ending
        self._is_resized = context.ranks.size != len(checkpoint.ranks)
        #: Of the program as the loop that is being reopened was entered.
        self.scan: Scan | None = None
        self._set_up: Scan | None = None  # keeps alive what the save refers to and the replay drops
        self._differences: list[Difference] = []
        self._editing: Editing | None = None
        self._anew = Ignored(name for name in context.options.anew if name not in record.anew)
        self._counts: dict[str, dict[str, int]] = {}
        self._changes = [f"{name} starts anew" for name in self._anew.names]
        self._has_other_batches = False
        program.is_itemized, files.checkpoint = record.is_itemized, checkpoint

    def baseline(self, key: str) -> tuple[Tracker, Scan]:
        """The program as set-up code has made it, with its weights in the saved order. It has the credentials too."""
        program = self._program
        tracker, scan = program.baseline()
        self.record = with_credentials(self.record, program.credentials, is_told=self._context.ranks.rank == 0)
        self._take_declared_edits(scan)
        program.left_to_loads = {it.path for it in self.record.now.nodes if it.shared is not None}
        orders = next((earlier.orders for earlier in self.record.earlier if earlier.key == key), self.record.orders)
        return program.baseline() if put_in_order(scan, orders) else (tracker, scan)

    def _take_declared_edits(self, scan: Scan) -> None:
        """Those of `renamed=` that need a look at the code, and `anew=`. A later top-level loop finds them done."""
        options, code = self._context.options, (code for code, _ in scan.reach.code)
        record = with_names(self.record, in_each_function(self.record, options.renamed, code))
        self._counts |= counts_of(record, self._anew)
        self.record = without(record, self._anew)

    def _may_be_new(self, node: Node) -> bool:
        """Also a layer without weights that the user has added, such as an augmentation or a loss."""
        handler = node.handler
        is_bare = handler is not None and handler.role is Role.WEIGHTS and handler.is_complete and not handler.parts()
        return self._anew.covers(node.path) or (is_bare and self.is_edited())

    def _take_scan(self) -> Scan:
        scan, self.scan = self.scan, None
        scan = self._program.scan() if scan is None else scan
        _set_silent(scan, True)
        return scan

    # Before anything is changed

    def losses(self) -> list[str]:
        """Every rank looks at all ranks' losses, so that they refuse together."""
        found = {lost.message: lost for rank in self._checkpoint.ranks for lost in rank.lost}
        return [message for message, lost in found.items() if not self._program.ignore.covers(lost.path)]

    def skip_earlier(self, earlier: EarlierLoop, top: Level) -> None:
        """What it left is part of the next loop's baseline, which no later check can see. So it is checked here."""
        program, scan = self._program, self._take_scan()
        end = next(loop.end for loop in self.record.earlier if loop.key == earlier.key)  # with its credentials
        if self._is_resized:
            end = self._fitting(end)
        self._refuse_losses()
        check_program(RankRecord(end, objects=earlier.objects), program.tracker, scan, program.ignore, self._may_be_new)
        differences = [it for it in compare_settings(earlier.settings, program.settings, set()) if not it.is_data]
        editing = self._begin_editing(scan, earlier.settings, differences)
        self._files.resume()
        with restoring():
            for handler in program.restore(scan, end).apply():
                if handler.role is not Role.LOG:
                    handler.settle()
        self._files.rewind(-1, earlier.key)
        restored = program.scan()
        if not self._is_resized:
            self._refuse_differences(restored, end)
        _set_silent(restored, False)
        with restoring():
            self._changes += editing.finish(lambda steps: steps, tells=False)

    def _begin_editing(self, scan: Scan, saved: Settings, differences: list[Difference]) -> Editing:
        heeded = [change for change in differences if not self._program.ignore.matches(change.path)]
        anew = {node: self._counts.get(node.path, {}) for node, _ in scan.objects() if self._anew.matches(node.path)}
        return Editing(self._program, scan, saved, heeded, self.is_edited(), anew)

    def is_edited(self) -> bool:
        return self.record.program not in ("", self._program.digest)

    @collector_paused()
    def check_program(self) -> None:
        program, scan = self._program, self._take_scan()
        self._refuse_losses()
        self._compare_settings(scan)
        self.record = replace(self.record, now=self._for_these_sources(self.record.now))
        self._follow_devices(0)
        check_program(self.record, program.tracker, scan, program.ignore, self._may_be_new)
        if self.is_edited():
            refuse_missing_keys(self.record, program, scan)
        if self._ending is not None:
            program.retrace = retrace(self._context.options.directory, self._differences, self._ending.steps)
        self._set_up = scan
        self._files.resume()

    def _refuse_losses(self) -> None:
        if not (losses := self.losses()):
            return
        store, said = self._context.store, " ".join(losses[:_MOST_TOLD]).removesuffix(".")
        cause = f"{self._checkpoint.name} lacks something that an exact resume needs. Its run said: {said}"
        exact = [name for name in store.names() if store.summary(name).is_exact]
        refuse_inexact(cause, way_back(str(store), exact), page="not-restored")

    def _changed_settings(self, scan: Scan) -> list[Difference]:
        records = self.record.now.nodes
        restored = {record.path for record in records if isinstance(record, WholeRecord | TableRecord)}
        restored |= {slots.join(record.path, place) for record in records for place, _ in record.slots}
        return compare_settings(self.record.settings, self._program.settings, restored)

    def _compare_settings(self, scan: Scan) -> None:
        changes = [it for it in self._changed_settings(scan) if not self._program.ignore.matches(it.path)]
        self._differences = [it for it in changes if it.kind != ATTRIBUTE and not (it.is_data and it.is_restored)]
        mergeable = [it for it in changes if not it.is_data]
        self._editing = self._begin_editing(scan, self.record.settings, mergeable)
        ranks = len(self._checkpoint.ranks), self._context.ranks.size
        self._has_other_batches = check_sizes(self.record, self._program.settings, self._differences, ranks)

    def _for_these_sources(self, saved: SavedState) -> SavedState:
        sources = [it.path.rpartition(".")[0] for it in self._differences if it.kind == SHAPE and self._is_resized]
        return without_what_differs(saved, sources, self._program.tracker)

    def _follow_devices(self, depth: int) -> None:
        """Maps the saved devices to the present ones. It runs at each loop, as the code above may make the model."""
        for saved in self.record.devices[depth : depth + 1]:
            self._program.note_devices(depth, saved)
            if self._program.devices[depth] != saved:
                self.record = self._checkpoint.with_no_shards(self.record)

    def has_other_settings(self) -> bool:
        return any(change.kind != VALUE or not change.is_restored for change in self._differences)

    def check_inputs(self, is_over: bool) -> None:
        if is_over:
            refuse_reuse(self._context.options.directory, self._differences)
        changes = [it for it in self._differences if it.is_data and not self._files.vouches_for(it.path)]
        for change in changes[:_MOST_TOLD]:
            refuse_inexact(change.plainly(), same_data(self.is_edited()), page="data-changed")

    # The replay

    def before_inner_loop(self, loop: Pass) -> None:
        self._program.refresh()  # for the generators and the weights as they are now
        self._follow_devices(loop.depth)

    @restoring()
    def rewind(self, past: SavedState, chain: list[Level], key: str = "") -> None:
        loop = chain[-1].loop
        restore = self._restore_of(self._fitting(past), self._take_scan(), loop, key)
        restore.feeding = feeding(chain)
        # Settling a model may involve the other ranks, and settling a log cannot be undone. So those wait.
        for handler in restore.apply():
            if handler.role is Role.OPTIMIZER:
                handler.settle()
        self._files.rewind(loop.depth, key)

    def _restore_of(self, past: SavedState, scan: Scan, loop: Pass, key: str) -> Restore:
        named = Prospects(self._program.code, (), self._context.guards).names_between_loops(loop.driver)
        return self._program.restore(scan, past, named)

    def _fitting(self, past: SavedState) -> SavedState:
        return self._for_these_sources(past) if self._is_resized else past

    # The arrival

    @collector_paused()
    def arrive(self, chain: list[Level]) -> None:
        scan = self._take_scan()
        if self.is_edited():
            self.record = with_new_accumulators(self.record, self._program, scan)
        if self._has_other_batches:
            self.record = replace(self.record, now=shared_anew(self.record.now, scan, chain[-1].loop.index))
        restore = self._program.restore(scan, self.record.now)
        restore.feeding, restore.calls_every_load = feeding(chain), self.is_older
        with self._files.arriving(scan), restoring():
            handlers = restore.apply()
            self._context.ranks.gather(True)
            for handler in handlers:
                handler.settle()
        self._program.tracker.made.clear()
        self._set_up = None

    @collector_paused()
    def check_restored(self, are_weights_finite: bool) -> None:
        scan = self._program.scan()
        if self._has_other_batches:
            refuse_held_iterators(self.record.now, scan)
        if self._is_resized:  # the shards are others now, so they cannot be compared
            self._join_ranks(scan)
        else:
            self._refuse_differences(scan, self.record.now)
        _set_silent(scan, False)
        accept_what_loads_left(self._program.tracker, scan, self.record.now)
        if are_weights_finite:
            self._program.health.note_healthy(scan)

    @restoring()
    def _join_ranks(self, scan: Scan) -> None:
        ranks = self._checkpoint.ranks
        join_ranks(ranks, scan)
        said = f"there were {len(ranks)} ranks and are {self._context.ranks.size}, so sums may round otherwise"
        if paths := own_values(ranks):
            said += f" and each goes on with one old rank's {listed(paths, 4)}"
        self._changes.append(said)

    @restoring()
    def take_edits(self, stretch: Callable[[int], int]) -> list[str]:
        editing, self._editing = self._editing, None
        said = editing.finish(stretch, tells=self._context.ranks.rank == 0) if editing else []
        return list(dict.fromkeys(self._changes + said))

    def _refuse_differences(self, scan: Scan, saved: SavedState) -> None:
        reshaped = {change.path.rpartition(".")[0] for change in self._differences if change.kind == SHAPE}
        saved = replace(saved, nodes=[record for record in saved.nodes if record.path not in reshaped])
        own = differences(self._program.tracker, scan, saved, self.is_older)
        paths = list(dict.fromkeys(path for found in self._context.ranks.gather(own) for path in found or ()))
        if paths:
            cause = f"after the restore, {listed(paths)} is not as {self._checkpoint.name} has it"
            refuse_inexact(cause, _mirroring(saved, paths), page="failed-check")


def _set_silent(scan: Scan, is_silent: bool) -> None:
    """A generator that a restore replaces is one that never ended in the saved run. So it must not clean up."""
    for node in scan.nodes:
        if type(node.value) is GeneratorType and node.kind is Kind.REDUCED:
            set_silent(node.value, is_silent)


def _mirroring(saved: SavedState, paths: list[str]) -> str:
    """The remedy for these differences, if they may be the doing of the program's own `load_state_dict`."""
    loaded = [record.path for record in owners(saved.nodes)]
    if not loaded:
        return ""
    remedy = f"Only its own load_state_dict restores {listed(loaded)}, so make that mirror its state_dict."
    generators = [record.path for record in saved.nodes if record.position is not None]
    is_misplaced = any(path in paths for path in loaded + generators)
    return remedy if is_misplaced else f"{remedy} If it changes a value on purpose, pass ignore={paths[:_MOST_TOLD]!r}."
