"""Takes the files back to a checkpoint, through the replay, and on to the moment at which the resume is accepted.

Each stage has a mark of its own. So a refusal can take back the undoing itself, and a kill at any point leaves a
journal from which the next launch does the same again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from resumable._engine.shared.ranks import Ranks
from resumable._errors import listed, notify
from resumable._files.hearing.hearing import unheard
from resumable._files.journal.entries import NOTHING, Append, Change, Cut, Found, Made, Mapped, look
from resumable._files.journal.journal import Head, Journal, Line, discard
from resumable._files.journal.outputs import Glimpse
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.carried import Carried, common_length
from resumable._files.undoing.folders import making_again
from resumable._files.undoing.moves import stranded
from resumable._files.undoing.plan import Step, by_path, learn, plan, what_is_at
from resumable._files.undoing.set_aside import SetAside
from resumable._files.undoing.undoing import Undoing
from resumable._files.undoing.whence import Site, Whence
from resumable._program.files import outline
from resumable._program.files.desk import Desk
from resumable._program.files.displaced import Displaced
from resumable._program.files.doubts import Doubts
from resumable._program.files.history import History, read_history
from resumable._program.files.maps import MappedFiles
from resumable._program.files.reopened import ReopenedLogs
from resumable._program.files.rescue import content_of, part_of, rescue
from resumable._program.files.wiped import load_outputs, wiped_outputs
from resumable._records import CarriedFile, SavedFiles
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.builtin import files
from resumable._storage.reading.checkpoint import Checkpoint

_SPOILED = (
    "has been changed from C or by another process, as the code above the inner loop ran again. "
    "Put that code under `if not run.replaying:`"
)


class WayBack:
    def __init__(
        self,
        desk: Desk,
        ranks: Ranks,
        checkpoint: Checkpoint | None,
        now: outline.Outline,
        ignore: Ignored,
        stack: ExitStack,
        maps: MappedFiles,
    ) -> None:
        self._desk, self._ranks, self._checkpoint, self._now = desk, ranks, checkpoint, now
        self._ignore, self._stack, self._maps = ignore, stack, maps
        self._recorder, self._journal = desk.recorder, desk.journal
        saved = part_of(checkpoint, ranks.rank)
        self._saved = saved if saved is not None and saved.run == desk.site.run else None  # not a fork's
        self.needs = list(self._saved.needs) if self._saved else []
        self._history, self._undoing = History(), Undoing(self._recorder, ())
        self._as_launched: dict[str, Found] = {}
        #: The marks at which the undoing, the replay, the arrival and the restore began.
        self._marks: list[int] = []
        self._doubts = Doubts(desk, ranks)
        self._brought_back: set[str] = set()
        self.own_results: set[str] = set()
        self._before_the_replay: dict[str, Glimpse] = {}
        #: The mark that the files go back to.
        self._since = 0
        #: The folders that the replay may make again.
        self._in_the_replay: set[str] = set()
        #: What changed unheard during the replay, and has been put back. It may have been the user's doing.
        self._mended: set[str] = set()
        self.displaced = Displaced(SetAside(desk.set_aside, desk.site.home))
        self._replay = ExitStack()
        stack.enter_context(self._replay)

    # Going back

    def start_again(self) -> None:
        """There is no checkpoint, so the files go back to where the loops first began."""
        self._read(lambda rank, head: head.start)
        own = self._history.journals.get(self._ranks.rank)
        name = self._reads_its_output(own.head.outline, ()) if own else None
        # Without the first segments, the run has had checkpoints and the user has deleted them.
        if any(self._ranks.gather(bool(name or self._history.gap or self._history.unplaced))):
            if name and self._history.lines:
                notify(f"{name} differs from the last launch's, so the files that it wrote stay as they are")
            self._history.lines, self._history.unplaced, self._history.gap = [], set(), None
            self._recorder.logs.origins.clear()
        self._undo(self._drop_repeated_headers)

    def go_to_checkpoint(self) -> None:
        self._read(self._mark_of)
        if self._saved is not None and self._checkpoint is not None:
            for carried in self._saved.carried:
                self._learn(carried)
            self._adopt_pasts(self._saved)
            self._refuse_if_output_is_read(self._saved, self._checkpoint)
        self._undo(self._bring_back_carried)
        self._desk.own_logs.follow()
        self._desk.watch_what_c_holds()
        self._desk.go_on_with(self._brought_back)
        known = [*self._recorder.outputs.files, *self._brought_back]
        with unheard():
            self._before_the_replay = {path: Glimpse.of(path, path in self._maps) for path in known}
        self._replay.enter_context(making_again(self._in_the_replay))
        self._replay.enter_context(self._recorder.replaying(self._desk.bounds.may_hold_output))

    def _mark_of(self, rank: int, head: Head) -> int:
        """A rank that the checkpoint lacks, as does one of an earlier release or another run, began after it."""
        saved = part_of(self._checkpoint, rank)
        return saved.needs[-1][0] if saved is not None and saved.run == head.run and saved.needs else head.start

    def _is_in_use(self, path: str) -> bool:
        """Whether the program itself shows, in this launch, that it writes this file."""
        return path in self._undoing.held or path in self._desk.named

    def _read(self, mark_of: Callable[[int, Head], int]) -> None:
        held = {path for paths in self._ranks.gather(list(self._desk.keeping_their_inodes())) for path in paths or ()}
        self._undoing.held = held
        self._recorder.job = set(filter(None, self._ranks.gather(os.getpid())))
        with unheard():
            self._history = read_history(self._desk, mark_of, self._is_in_use)
        self._ranks.gather(True)  # before any rank adds to its own
        learn(self._recorder.logs, self._lines_of_own_paths())
        self._undoing.standing |= self._history.standing
        self.own_results = self._history.own_results
        if (own := self._history.journals.get(self._ranks.rank)) is not None:
            self._journal.head = own.head
        else:
            self._journal.head.start = self._journal.mark
        self._since = mark_of(self._ranks.rank, self._journal.head)

    def _lines_of_own_paths(self) -> list[Line]:
        """A rank must not come to carry another's log, since it might read that before the other has flushed it."""
        lines = self._history.lines
        own = {line.entry.path for line in lines if self._stands_for(line.rank)}
        return [line for line in lines if line.entry.path in own]

    def _stands_for(self, rank: int) -> bool:
        """Rank 0 also acts for the ranks that this launch no longer has."""
        return self._ranks.rank == (rank if rank < self._ranks.size else 0)

    def _here(self, path: str) -> str | None:
        """Where a path that the checkpoint names is."""
        assert self._saved is not None
        then = Site(self._saved.run, self._saved.location, self._saved.home)
        here = Whence(then, self._desk.site, self._ranks.rank in self._history.natives, self._is_in_use).here(path)
        return here if here is not None and not self._desk.bounds.is_spared(here) else None

    def _learn(self, carried: CarriedFile) -> None:
        logs = self._recorder.logs
        if (path := self._here(carried.path)) is None or carried.is_unseen:
            return
        if carried.origin is None:
            logs.note_log(path)
        else:
            logs.origins.setdefault(path, carried.origin).is_rewritten |= carried.origin.is_rewritten
        if carried.is_shared:
            logs.shared.add(path)

    def _adopt_pasts(self, saved: SavedFiles) -> None:
        pasts = self._recorder.pasts
        for past in saved.pasts:
            places = {path: here for path in past.used if (here := self._here(path)) is not None}
            past.used = {here: past.used[path] for path, here in places.items()}
            past.changed = {here: past.changed[path] for path, here in places.items() if path in past.changed}
            past.sizes = {here: past.sizes[path] for path, here in places.items() if path in past.sizes}
            pasts.live.append(past)
        pasts.pinned_until = self._journal.mark

    def _reads_its_output(self, then: outline.Outline, restored: Iterable[str]) -> str | None:
        began = self._recorder.logs.launch_began
        paths = {line.entry.path for line in self._history.lines if not isinstance(line.entry, Mapped)}
        was_read = any(outline.is_read_since(path, began) for path in paths if look(path).kind == "file")
        waived = {*restored, *(path for path in map(outline.path_in, self._now) if self._ignore.covers(path))}
        return outline.telling_difference(then, self._now, was_read, waived)

    def _refuse_if_output_is_read(self, saved: SavedFiles, checkpoint: Checkpoint) -> None:
        record = checkpoint.ranks[self._ranks.rank]
        restored = {it.path for it in record.now.nodes}
        restored |= {slots.join(it.path, place) for it in record.now.nodes for place, _ in it.slots}
        then = saved.sizes | outline.values((record.earlier[0] if record.earlier else record).settings)
        name = self._reads_its_output(then, {*restored, outline.LOOP})
        if name is None or not (paths := [step.path for step in self._plan(self._history.lines, {})]):
            return
        reason = f"would go back to the save, but {name} differs from the first run's, as if set-up code had read it"
        self._doubts |= dict.fromkeys(paths, reason)
        self._history.lines, self._doubts.unrelated = [], outline.path_in(name)

    def _plan(self, lines: list[Line], doubts: dict[str, str], wiped: Iterable[Step] = ()) -> list[Step]:
        """A path is for the lowest rank that has touched it, of those that are left."""
        histories, gone = by_path(lines), {step.path: step for step in wiped}
        steps = [step for path, step in gone.items() if path not in histories]
        for path, history in histories.items():
            if not self._stands_for(min(line.rank for line in history)):
                continue
            try:
                with unheard():
                    steps += filter(
                        None, [plan(path, history, self._recorder.logs, gone.get(path), self._journal.launch)]
                    )
            except InDoubt as doubt:
                doubts[path] = str(doubt)
            except OSError as error:
                doubts[path] = f"cannot be read: {error}"
        left = stranded(histories, doubts)
        self._history.stranded = dict.fromkeys(left - doubts.keys(), "") | self._history.stranded
        return [step for step in steps if step.path not in left]

    def _undo(self, then: Callable[[Carried], None]) -> None:
        recorder, history = self._recorder, self._history
        self._clear_strangers()
        self._journal.has_a_budget = False
        paths = {*(line.entry.path for line in history.lines), *recorder.logs.origins, *recorder.logs.carried()}
        self._as_launched = {path: what_is_at(path) for path in paths}
        steps = self._plan(history.lines, self._doubts, self._wiped_outputs())
        self._doubts |= dict.fromkeys(history.unplaced, "is named by a journal that was written somewhere else")
        self._doubts.refuse(history.gap)
        self._marks = [recorder.mark()]
        with self._desk.staying_at_the_end():
            self._doubts.carry_out(self._undoing, steps)
            self._doubts.refuse()
            then(Carried(self._undoing, recorder.logs, self._as_launched))
            self._doubts.refuse()
            is_resume = self._checkpoint is not None
            self._doubts |= self._maps.go_back(history.lines, self._undoing, self._as_launched, is_resume)
            self._doubts.refuse()
        self._maps.watch()
        self._marks.append(recorder.mark())
        recorder.threads.note_checkpoint()

    def _clear_strangers(self) -> None:
        """Another run's journal moves nothing. It may hold the only copy of a file, so it is set aside."""
        for folder in self._history.strangers if self._ranks.rank == 0 else ():
            with unheard():
                aside = SetAside(self._desk.set_aside, self._desk.folder)
                aside.move(folder)

    def _wiped_outputs(self) -> list[Step]:
        if self._saved is None or self._ranks.rank not in self._history.journals:
            return []
        load_outputs(self._desk, self._here, self.displaced)
        return wiped_outputs(self._desk, self._history.lines, self._carried(), self._doubts)

    def _carried(self) -> dict[str | None, CarriedFile]:
        return {self._here(file.path): file for file in self._saved.carried} if self._saved else {}

    def _drop_repeated_headers(self, carried: Carried) -> None:
        origins = self._recorder.logs.origins
        taken = self._taken_by_lower_ranks(origins)
        for path, origin in origins.items():
            if path not in taken:
                self._doubts.attempt(partial(carried.drop_repeated, path, origin.size, origin))

    def _taken_by_lower_ranks(self, own: Iterable[str]) -> set[str]:
        """Every rank must call this, with the paths that it would see to."""
        lower = self._ranks.gather(list(own))[: self._ranks.rank]
        return {path for paths in lower for path in paths or ()}

    def _bring_back_carried(self, carried: Carried) -> None:
        places = self._carried()
        taken = self._taken_by_lower_ranks(filter(None, places))
        self._brought_back = set(filter(None, places))
        has_no_journal = self._saved is not None and self._saved.has_journal and not self._history.journals
        emptied = self._desk.emptied()
        for path, saved in places.items():
            if path is None or path in taken:
                continue
            content = content_of(saved)
            if saved.is_unseen:
                self._check_unseen(path, content or b"")
                continue
            rest = self._doubts.attempt(partial(carried.bring_back, path, content, saved.origin, path in emptied))
            if rest and has_no_journal and not saved.is_shared:
                self._doubts[path] = "has grown since the checkpoint, and no journal here says who wrote that"
        if has_no_journal and self._ranks.rank == 0:
            notify(f"the journal of files is not in {self._desk.folder}, so only logs are put back", page="files")

    def _check_unseen(self, path: str, saved: bytes) -> None:
        if look(path).size != len(saved) or common_length(path, saved) < 0:
            self._doubts[path] = "was being written from C, and has been begun anew as the script started"
            rescue(self._desk, self._checkpoint)

    # The replay

    def go_to_past(self, depth: int, key: str) -> None:
        pasts, steps = self._recorder.pasts, []
        for past in (it for it in pasts.live if (it.depth, it.key) == (depth, key)):
            for path, name in past.changed.items():
                then, now, image = past.used[path], what_is_at(path), pasts.image(os.path.basename(name))
                is_kept = then.kind != "file" or look(image).matches(then)
                is_as_saved = now.size == past.sizes.get(path) and path not in self._recorder.logs.shared
                if is_kept and not now.matches(then) and (is_as_saved or path in self._recorder.images):
                    steps.append(Step(path, now, then, image))
        undoing = Undoing(self._recorder, self._undoing.held)
        with self._desk.staying_at_the_end():
            undoing.try_to_carry_out(steps)  # one that cannot go back is left for the replay to do without
        self._in_the_replay |= undoing.standing

    def arrive(self) -> None:
        self._replay.close()
        self._desk.own_logs.follow()
        self._marks.append(self._recorder.mark())
        replayed = self._ranks.gather(self._marks[1:3])
        with unheard():
            lines = [line for rank, marks in enumerate(replayed) if marks for line in self._lines(rank, *marks)]
        self._ranks.gather(True)
        with self._desk.staying_at_the_end():
            self._doubts.carry_out(Undoing(self._recorder, self._held_now()), self._plan(lines, self._doubts))
            self.displaced.note(self._lines(self._ranks.rank, *self._marks[1:3]), self._doubts.keys(), is_any=True)
            self._mend_unheard({line.entry.path for line in lines if isinstance(line.entry, Change)})
            self._doubts.refuse()
        self._marks.append(self._recorder.mark())

    def _mend_unheard(self, heard: set[str]) -> None:
        """A child process of the replay may have removed or written over earlier output, or changed a database."""
        outputs, logs, steps = self._recorder.outputs, self._recorder.logs, []
        contents = self._carried()
        undoing = Undoing(self._recorder, self._held_now())
        for path, glimpse in self._before_the_replay.items():
            now, before = what_is_at(path), glimpse.found
            with unheard():
                is_intact = glimpse.is_intact(path, now)
            if is_intact or path in heard or path in logs.shared:
                continue
            if path in contents:
                saved = content_of(contents[path]) or b""
                self._doubts.attempt(partial(Carried(undoing, logs, {}).write, path, saved, 0))
            elif (image := outputs.image_of(outputs.files[path])) or before.kind != "file":
                steps.append(Step(path, now, before, image))
            else:
                self._doubts[path] = _SPOILED
        self._doubts |= dict.fromkeys(self._recorder.unseen.changed, _SPOILED)
        self._doubts.carry_out(undoing, steps)
        self._mended = {*undoing.refilled, *(step.path for step in steps)}

    def bring_back_what_loads_removed(self) -> None:
        """A `load_state_dict` may begin with a `reset` that clears the object's folder."""
        if any(path in self._recorder.images for path in self._before_the_replay):
            with unheard():
                lines = self._lines(self._ranks.rank, self._marks[3])
            removed = (step for step in self._plan(lines, {}) if step.present == NOTHING)
            steps = [step for step in removed if step.path in self._before_the_replay]
            self._doubts.carry_out(Undoing(self._recorder, self._held_now()), steps)
        self._doubts.refuse()

    def _held_now(self) -> set[str]:
        return {*self._undoing.held, *self._desk.keeping_their_inodes()}

    def _lines(self, rank: int, since: int, until: float = float("inf")) -> list[Line]:
        """Of this launch."""
        journal = self._journal if rank == self._ranks.rank else Journal(os.path.join(self._desk.journals, str(rank)))
        return [line._replace(rank=rank, is_done=True) for line in journal.read(since, until)]

    def put_back(self, path: Path, saved: bytes) -> None:
        """For a log's handler. Most logs are back already, but not one that has another name in this launch."""
        real = os.path.realpath(path)
        if self._checkpoint is not None and self._checkpoint.ranks[0].files is None:
            files.cut_back(path, saved)  # an earlier release kept no journal, and promised this
        elif real in self._recorder.images:  # a `load_state_dict` has just opened it anew
            Carried(self._undoing, self._recorder.logs, {}).write(real, saved, 0)
        elif real not in self._brought_back and not self._desk.bounds.is_spared(real) and (saved or path.exists()):
            part = part_of(self._checkpoint, self._ranks.rank)
            origins = (it.origin for it in part.carried if it.origin and content_of(it) == saved) if part else iter(())
            carried = Carried(self._undoing, self._recorder.logs, self._as_launched)
            is_emptied = real in self._desk.emptied()
            self._doubts.attempt(partial(carried.bring_back, real, saved, next(origins, None), is_emptied))
            self._doubts.clear()  # it is another file than the one that was saved, so it may stay as it is

    # The end

    def give_up(self) -> None:
        """The resume has been refused or has failed, so the files become what they were before it."""
        self._replay.close()
        if not self._marks:
            return
        self._desk.recorder.flush()
        self._recorder.mark()
        with self._recorder.lock:
            self._recorder.maps.forget()  # else this launch's signs of life would vouch for later writes
        undoing = Undoing(self._recorder, self._held_now())
        doubts: list[InDoubt] = []
        steps: list[Step] = []
        with unheard():
            for path, lines in by_path(self._lines(self._ranks.rank, self._marks[0])).items():
                try:
                    if path in self._recorder.logs.shared and any(isinstance(it.entry, Cut) for it in lines):
                        doubts.append(InDoubt("is shared, so the rows that were cut do not go back in"))
                    else:
                        lines = [it for it in lines if not isinstance(it.entry, Cut)]
                    steps += filter(None, [plan(path, lines, self._recorder.logs, launch=self._journal.launch)])
                except InDoubt as doubt:
                    doubts.append(doubt)
            with self._desk.staying_at_the_end():
                doubts += undoing.try_to_carry_out(steps)
            self.displaced.note(self._lines(self._ranks.rank, self._marks[0]), self._written_in_the_replay())
            if self.displaced.set_aside() and not doubts:  # else the entries and their images stay, for the next launch
                self._void(self._journal, self._marks[0])
        if folder := self.displaced.aside.folder:
            notify(f"what the code before the save point has written again is in {self._desk.shown(folder)}")

    def _written_in_the_replay(self) -> set[str]:
        """A replay may have met input that the first run did not."""
        lines = self._lines(self._ranks.rank, *self._marks[1:3]) if len(self._marks) > 1 else []
        whole = (it.entry for it in lines if isinstance(it.entry, Made | Change | Append))
        return self._mended | {entry.path for entry in whole if not (isinstance(entry, Change) and entry.is_proved)}

    def _void(self, journal: Journal, since: int) -> None:
        with self._recorder.lock:
            journal.void(since, self._recorder.logs.facts())
            self._recorder.mark()

    def accept(self) -> None:
        """Sets aside what was displaced, and forgets all since the checkpoint."""
        desk, recorder = self._desk, self._recorder
        with unheard(), recorder.lock:
            self._note_displaced()
            self.displaced.set_aside()
            try:
                for path in {line.entry.path for line in self._history.lines} & recorder.outputs.files.keys():
                    recorder.outputs.touch(path)  # a save that was never committed may have listed it
                recorder.link_outputs()
                if self.displaced.set_aside():
                    self._begin_anew()
                if self._ranks.rank == 0:
                    self.displaced.aside.keep_the_budget(newest=self._ranks.size)
            except OSError as error:  # the journal still has it all
                notify(f"could not tidy {self._journal.folder}: {error}")
            recorder.forget_the_replay()
            recorder.restate()
            recorder.before_emptying = ReopenedLogs(desk, self._saved_logs()).before_emptying
        if self._undoing.standing:
            self._stack.enter_context(making_again(self._undoing.standing))
        self._tell()
        self._checkpoint = self._saved = None  # which keep its files mapped
        self._history = History()

    def undone_files(self) -> list[str]:
        return [step.path for step in self._undoing.done if "file" in (step.present.kind, step.target.kind)]

    def _tell(self) -> None:
        aside, shown = self.displaced.aside, self._desk.shown
        names = [shown(path) for path in dict.fromkeys([*self.undone_files(), *self._undoing.refilled, *aside.paths])]
        where = f"; what that displaced is in {shown(aside.folder)}" if aside.folder else ""
        if names:
            notify(f"back to {'the save' if self._checkpoint else 'the start'}: {listed(names)}{where}")

    def _saved_logs(self) -> list[str]:
        if self._saved is None:
            return []
        logs = [it.path for it in self._saved.carried if not (it.origin and it.origin.is_rewritten)]
        return [path for path in map(self._here, [*logs, *self._saved.held]) if path is not None]

    def _note_displaced(self) -> None:
        """Also by an earlier launch that was killed on its way back, whatever has become of its entries since."""
        rank, marks = self._ranks.rank, self._marks
        for of, journal in self._history.journals.items():
            if (of if of < self._ranks.size else 0) == rank:
                self.displaced.note(journal.undoings(until=marks[0]), is_any=True)
        self.displaced.note(self._lines(rank, *marks[:2]))
        for path, image in sorted(self._history.stranded.items()) if rank == 0 else ():
            if look(path).kind == "file":  # a step that is done again may move another file there
                self.displaced.owe(path, path)
            elif image and look(image).kind == "file":  # set-up code has cleared its new place
                self.displaced.owe(path, image)
        if len(marks) > 3:
            self.displaced.note(self._lines(rank, *marks[2:4]), self._written_in_the_replay())
            self.displaced.note(self._lines(rank, marks[3]), is_any=True)

    def _begin_anew(self) -> None:
        journal, head = self._journal, self._journal.head
        if self._history.gap or self._ranks.rank not in self._history.natives:
            head.since = self._since  # its older entries name another place, or have a gap
            for segment in journal.outdated(self._since):
                discard(segment)
        head.run, head.location, head.home = self._desk.site
        head.results = 0
        if self._saved is None:
            head.start, head.outline = self._since, self._now
        self._void(journal, self._since)
        for rank, other in self._history.journals.items() if self._ranks.rank == 0 else ():
            if rank >= self._ranks.size:
                other.void(self._mark_of(rank, other.head))
