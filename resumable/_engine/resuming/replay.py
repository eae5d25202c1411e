"""The way back into the loops that were open at a save."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from resumable._consent import refuse_inexact
from resumable._credentials.known import stands_for
from resumable._engine.saving.saver import Saver
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Bookmark
from resumable._engine.shared.prospects import Prospects
from resumable._errors import ResumeError, notify, warn
from resumable._loops.passes import Pass
from resumable._loops.sources import prepend
from resumable._progress import describe
from resumable._protocols import END, Skip
from resumable._records import Ending, LoopRecord
from resumable._storage.reading.checkpoint import Checkpoint

_MOST_TOLD = 12
SAME_SIZE = "Undo the change, or consent. The pass then goes on from the same sample if it can, and else begins again."
_SAME_DATA = (
    "Seed whatever builds or splits the data, sort what comes from a set or a folder, and do not change it between "
    "launches."
)


def same_data(is_edited: bool) -> str:
    return "That is to be expected if you have changed the data or its augmentation." if is_edited else _SAME_DATA


def refuse_change(what: str, saved: Any, found: Any) -> None:
    refuse_inexact(f"{what} was {saved} at the save, and now it is {found}", SAME_SIZE, page="size-changed")


class Replay:
    """One resume from a checkpoint. `ending` is given if the saved run left its loop by `break` after it."""

    def __init__(self, checkpoint: Checkpoint, context: Context, saver: Saver, ending: Ending | None) -> None:
        self.checkpoint, self._context, self._saver = checkpoint, context, saver
        rank, size = context.ranks.rank, context.ranks.size
        self._is_resized = size != len(checkpoint.ranks)
        #: The keys of the loops whose sources have another shape, and the innermost one's steps then and now.
        self._moved: set[str] = set()
        self._steps = 1, 1
        record = checkpoint.resharded(rank) if self._is_resized else checkpoint.ranks[rank]
        self._resume = context.state.resume(checkpoint, record, ending)
        self._innermost = len(record.loops) - 1
        self._has_arrived = self._is_run_finished = False
        self._is_over: bool | None = None
        self._added: set[str] = set()

    @property
    def _saved_loops(self) -> list[LoopRecord]:
        return self._resume.record.loops

    def reopens(self, current: Pass) -> bool:
        return current.depth <= self._innermost and stands_for(self._saved_loops[current.depth].key, current.key)

    def skips(self, current: Pass) -> bool:
        """Whether a loop had finished: in the iteration that is being replayed, or before the top-level loop."""
        if current.parent is None:
            return any(earlier.key == current.key for earlier in self._resume.record.earlier)
        return current.depth <= self._innermost and current.key in dict(self._saved_loops[current.depth - 1].finished)

    def leads_through(self, level: Level) -> bool:
        """False for a loop that runs as it did the first time: one without save points, or one in set-up code."""
        current, known = level.loop, self._resume.record.history.get(level.loop.key)
        if not current.driver.is_for or (level.parent is not None and not level.parent.can_save):
            return False
        if self.reopens(current) or self.skips(current):
            return True
        if known is None:
            return not self._runs_as_new(level)
        return level.parent is not None and known.trains  # one that does not train may be a validation run on a timer

    def _runs_as_new(self, level: Level) -> bool:
        """As a validation does that the user has added above the loop that trains."""
        context, current = self._context, level.loop
        if level.parent is None or not self._resume.is_edited():
            return False
        prospects = Prospects(context.state.functions(), context.levels, context.guards)
        if prospects.trains_inside(current.driver) or not prospects.is_loop_after(
            current.driver, level.parent.loop.driver
        ):
            return False
        self._added.add(current.key)
        context.changes.append(f"the loop {current.spec.label!r} is new")
        return True

    def is_last(self, current: Pass) -> bool:
        return current.depth == self._innermost

    def astray(self, instead: str, begun: Pass | None = None) -> ResumeError:
        renaming = ""
        if begun is not None and begun.depth <= self._innermost:
            old, new = (key.rpartition("/")[2] for key in (self._saved_loops[begun.depth].key, begun.key))
            renaming = f" If that is the same loop under another name, pass renamed={{{old!r}: {new!r}}}."
        return ResumeError(
            f"the checkpoint was saved at {describe(self.checkpoint.progress)}, but on the way back {instead}. "
            f"The code above an inner loop must lead to it again: undo the change, or use a new directory.{renaming}",
            page="way-back",
        )

    def check_program(self) -> None:
        skipped = {earlier.key for earlier in self._context.earlier}
        if missed := [earlier.key for earlier in self._resume.record.earlier if earlier.key not in skipped]:
            raise self.astray(f"the program did not come by the loop {missed[0]!r}")
        self._resume.check_program()
        self._context.histories = dict(self._resume.record.history)

    def reopen(self, level: Level, skip: Skip) -> bool:
        """Bring a pass to its saved item. False if it has to start over, which ends the replay there."""
        current, source = level.loop, level.loop.source
        saved, is_range = self._saved_loops[current.depth], isinstance(source.iterable, range)
        if current.parent is not None:
            self._resume.before_inner_loop(current)
        level.bookmark = self._context.state.bookmark(current)
        if self._changes_of_shape(current) or (self._is_resized and not is_range):
            if (moved := self._move(current, level.bookmark, saved)) is None:
                current.base = saved.base + saved.index
                return False
            saved = moved
        current.index, current.base = saved.index, saved.base
        if is_range and current.parent is not None:
            self._keep_stop(current, saved.opening.stop)
        if is_range and self._resume.is_edited():
            self._tell_of_another_start(current, saved.position)
        is_used_up = saved.exhausted and not is_range and current.total is not None and current.total == saved.total
        current.iterator = level.bookmark.reopen(saved, skip, is_used_up)
        if level.bookmark.has_other_items() and not self._moved:
            self._refuse_other_data(f"the first {saved.index} items of the loop {current.spec.label!r} are not those")
        if is_range and current.spec.total is None:
            current.total = source.length()
        current.meter.stand_at(self.checkpoint.progress[current.depth])
        return True

    def _changes_of_shape(self, current: Pass) -> list[tuple[str, Any, Any]]:
        then, now = self._saved_loops[current.depth].opening.shape, current.source.shape()
        return [(name, was, now[name]) for name, was in then.items() if now.get(name, was) != was]

    def _move(self, current: Pass, bookmark: Bookmark, saved: LoopRecord) -> LoopRecord | None:
        """Its record for a source of another shape. Unless each step keeps its samples, that needs consent."""
        label, ranks = f"the loop {current.spec.label!r}", (len(self.checkpoint.ranks), self._context.ranks.size)
        moved = bookmark.moved(saved, ranks)
        if moved is None or not moved.keeps_steps:
            changes = sorted(self._changes_of_shape(current), key=lambda it: it[0] != "order")
            for name, was, now in changes or [("number of ranks", *ranks)]:
                refuse_change(f"the {name} of {label}", was, now)
        if moved is None:
            return None
        self._moved.add(current.key)
        base = saved.base
        if not moved.keeps_steps and saved.total and current.total:
            base = round(base * current.total / saved.total)
            self._steps = saved.base + saved.index, base + moved.done
            again = f", which has {moved.samples_again} samples that were seen" * bool(moved.samples_again)
            self._context.changes.append(f"{label} goes on with its batch {moved.done + 1} of {current.total}{again}")
        opening = replace(saved.opening, shape=current.source.shape())
        return replace(
            saved, index=moved.done, base=base, position=moved.position, opening=opening, total=current.total
        )

    def _tell_of_another_start(self, current: Pass, start: int) -> None:
        found: Any = current.source.iterable
        if found.start != start and not self._context.ranks.rank:
            goes_on = range(start, found.stop, found.step)[current.index :]
            self._context.changes.append(
                f"the range of the loop {current.spec.label!r} began at {start} and begins at {found.start}, but it "
                f"goes on by its saved values, so what is left of it is {goes_on}"
            )

    def _keep_stop(self, current: Pass, stop: int | None) -> None:
        """Format 1 has no pasts, so replayed code may work out an inner range from a buffer that has since grown."""
        found: Any = current.source.iterable
        if stop is None:
            return
        if found.stop != stop and self._resume.has_other_settings():
            warn(
                f"the range of the loop {current.spec.label!r} ended at {stop} at the save, and now at {found.stop}",
                page="size-changed",
            )
        elif found.stop != stop:
            current.source.iterable = range(found.start, stop, found.step)

    def rewind(self, level: Level) -> None:
        """Give an outer loop the start of its iteration."""
        current = level.loop
        start = self._saved_loops[current.depth].start
        if start is None:
            raise ResumeError(
                f"the checkpoint does not say how its iteration of {current.spec.label!r} began", page="damaged"
            )
        self._resume.rewind(start, level.chain())

    def skip_finished(self, level: Level) -> None:
        """Hand back what a finished loop left behind."""
        current, record = level.loop, self._resume.record
        if current.parent is None:
            earlier = next(earlier for earlier in record.earlier if earlier.key == current.key)
            self._resume.skip_earlier(earlier, level)
            current.base, level.was_finished = earlier.count, True
            current.skip_as_finished(earlier.count)
            return
        around = self._saved_loops[current.depth - 1]
        self._resume.rewind(dict(around.finished)[current.key], level.chain()[:-1], current.key)
        current.skip_as_finished(around.counts.get(current.key, 0))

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
        self._resume.check_inputs(is_over)
        self._is_over, self._is_run_finished = is_over, is_finished

    def _say_where(self) -> None:
        """After the files have gone back, since these lines may go to one of them."""
        if self._is_over is None or self._context.ranks.rank:  # None if a pass has had to start over
            return
        where = describe(self.checkpoint.progress)
        notify(f"the run is finished ({where}); restoring its end" if self._is_run_finished else f"resuming at {where}")

    def _take_edits(self) -> None:
        changes = self._context.changes
        changes[:0] = self._resume.take_edits(self._stretched)
        if changes and not self._is_over and not self._context.ranks.rank:
            rest = len(changes) - _MOST_TOLD
            said = "; ".join(changes[:_MOST_TOLD]) + f"; and {rest} more" * (rest > 0)
            notify(f"changed since the save: {said}", page="setting-changed")

    def _stretched(self, steps: int) -> int:
        """A count that is no higher than that of the outer loop's steps is taken to be one of those."""
        then, now = self._steps
        outer = self._saved_loops[0].base + self._saved_loops[0].index + 1 if self._innermost else 0
        return round(steps * now / then) if then and steps > outer else steps

    def arrive(self, chain: list[Level]) -> None:
        self._resume.arrive(chain)
        self._say_where()
        added = {key: loop for key, loop in self._context.histories.items() if key in self._added}
        self._context.histories = added | self._resume.record.history
        self._resume.check_restored(are_weights_finite=not self._saver.writer.inspector.known)
        self._take_edits()
        self._has_arrived = True
        weights = self._context.state.weights_stamp()  # the restore has touched them, but that was no training
        for level in chain:
            level.loop.meter.start()
            level.saved_step, level.weights_stamp = level.loop.step, weights
        for observer in self._context.observers:
            observer.on_restore(self._resume.record.memos)

    def compare_item(self, level: Level, item: Any, is_comparable: bool) -> None:
        """Refuses an item that is not the saved run's. For the item after the save, all ranks refuse together."""
        current, is_other = level.loop, is_comparable and self._is_other_item(level, item)
        if any(self._context.ranks.gather(is_other)) if self._has_arrived else is_other:
            self._refuse_other_data(f"item {current.index + 1} of the loop {current.spec.label!r} is not the one")

    def _is_other_item(self, level: Level, item: Any) -> bool:
        current = level.loop
        if item is END and not self.is_last(current):
            raise self.astray(f"the loop {current.spec.label!r} had no item {current.index + 1}")
        expected = self._resume.record.next_item if self.is_last(current) else self._saved_loops[current.depth].item
        if expected is None or self._moved or self._is_resized or isinstance(current.source.iterable, range):
            return False
        return level.bookmark is not None and not level.bookmark.is_same(expected, item)

    def _refuse_other_data(self, what: str) -> None:
        refuse_inexact(
            f"{what} that the saved run had: the data differs", same_data(self._resume.is_edited()), page="data-changed"
        )
