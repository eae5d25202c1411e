"""The command's files: finds those that a trial wrote, and puts the user's back, so that all trials start alike."""

import json
import os
import shutil
import tempfile
import time
from itertools import count
from pathlib import Path

from resumable._files.hearing.recorder import Recorder
from resumable._files.journal.entries import NOTHING, Change, Found, look
from resumable._files.journal.journal import BROKEN, Journal, Line
from resumable._files.journal.logs import Logs
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.moves import stranded
from resumable._files.undoing.plan import Step, by_path, plan
from resumable._files.undoing.set_aside import SetAside
from resumable._files.undoing.undoing import Undoing
from resumable._probe import writes
from resumable._probe.survey import Stamps, Survey, stamp_of
from resumable._probe.writes import Ground
from resumable._tools.drill.contents import file_digest, is_binary
from resumable._tools.drill.report import listed

MAX_COPIED_BYTES = 2 << 30
MAX_COPIED_FILES = 5000


class _WithoutImages(Journal):
    """For the undoing between trials. What that displaces is a trial's own output, or has been set aside."""

    def keep_as(self, image: str, path: str, found: Found, may_link: bool) -> bool:
        return True


class _Nowhere:
    def covers(self, path: str) -> bool:
        return False

    def is_spared(self, path: str) -> bool:
        return True


class Workspace:
    """It undoes what the journals prove to be the command's: an editor or another job may be at work here too.

    A file that was written unheard is **presumed** to be the command's if it is new and the command held it open or
    made its folder, or if two trials wrote the same binary data to it. What such a file holds is set aside.
    """

    def __init__(self, cwd: str, scratch: str) -> None:
        self._ground = Ground(scratch, cwd)
        self.variables = {writes.VARIABLE: json.dumps(self._ground)}
        self.notes: list[str] = []
        self.held: set[str] = set()  # files that the command had open for writing
        self._survey = Survey(self._ground)
        self._before = self._survey.stamps()
        self._names_before = dict(self._survey.folders)
        #: By path, a copy of what it held before the drill.
        self._copies = self._copy_newest()
        self._digests: dict[str, str] = {}
        self._presumed: set[str] = set()
        self._made_in_set_up: set[str] = set()
        self._made: set[str] = set()
        #: The files that have been put back, with their stamps then, and those that could not be.
        self._put_back: dict[str, list[int] | None] = {}
        self._in_doubt: set[str] = set()
        self._aside: SetAside | None = None

    def _copy_newest(self) -> dict[str, str]:
        """Code in C overwrites a file unannounced, so its copy must be made beforehand."""
        copies: dict[str, str] = {}
        room = min(MAX_COPIED_BYTES, shutil.disk_usage(self._ground.scratch).free // 4)
        for path, (size, _) in sorted(self._before.items(), key=lambda item: -item[1][1]):
            if size <= room and len(copies) < MAX_COPIED_FILES and os.access(path, os.R_OK):
                try:
                    copies[path] = shutil.copy2(path, os.path.join(self._ground.scratch, f"copy-{len(copies)}"))
                except FileNotFoundError:  # another job has just removed it
                    continue
                room -= size
        return copies

    def shown(self, path: str) -> str:
        return path.removeprefix(self._ground.cwd + os.sep)

    def outputs(self, at_start: Stamps | None) -> list[str]:
        """The files that have changed since training began, oldest first. `at_start` is None if it never did."""
        now = self._survey.stamps()
        at_start = now if at_start is None else at_start
        changed = [path for path in now if now[path] != at_start.get(path)]
        self._made_in_set_up = now.keys() - changed
        histories = by_path(self._ground.lines())
        self._made |= {path for path, lines in histories.items() if _first_found(lines) == NOTHING}
        for path in changed:
            is_in_own_folder = any(str(folder) in self._made for folder in Path(path).parents)
            is_held = path in self.held and bool(self._new_parts(path))
            if is_in_own_folder or is_held or (path not in histories and self._is_written_alike(path)):
                self._presumed.add(path)
        return sorted(changed, key=lambda path: (now[path][1], path))

    def _is_written_alike(self, path: str) -> bool:
        earlier, self._digests[path] = self._digests.get(path), file_digest(path) or ""
        return bool(earlier) and earlier == self._digests[path] and is_binary(path)  # an editor may save a text twice

    def _new_parts(self, path: str) -> list[str]:
        """`path` and its folders, as far as they are known not to have been there before the drill."""
        parts = [path]
        while (folder := os.path.dirname(parts[-1])) not in self._names_before:
            if folder == parts[-1]:
                return []
            parts.append(folder)
        return parts if os.path.basename(parts[-1]) not in self._names_before[folder] else []

    # Between trials

    def reset(self) -> None:
        """Puts the command's files back as they were. A file that set-up code made, such as a download, stays."""
        now = time.time_ns()  # a process writes out its buffers after its last entry
        histories = by_path(line._replace(death=now) for line in self._ground.lines())
        steps, proved = {}, set()
        if any(Path(self._ground.journals).glob(f"*/{BROKEN}")):
            self.notes.append("a trial could not record all that it did to files, so some may not have been put back")
        for path, lines in histories.items():
            try:
                steps[path] = plan(path, lines, Logs())
                proved.add(path)
            except InDoubt:
                self._note_doubt(path, lines)
        for path in self._presumed - proved - self._made_in_set_up:
            steps = {step.path: step for step in self._presuming(path)} | steps
        for path in stranded(histories, histories.keys() - proved) & proved:
            self._note_doubt(path, histories[path])
            proved.remove(path)
            del steps[path]
        for path in self._carry_out([step for step in steps.values() if step is not None and not self._stays(step)]):
            self._note_doubt(path, histories.get(path, []))
            proved.discard(path)
        self._put_back |= {path: stamp_of(path) for path in proved}
        shutil.rmtree(self._ground.journals, ignore_errors=True)  # what is left goes with the scratch directory

    def _stays(self, step: Step) -> bool:
        is_cached = not self._ground.may_be_output(step.path)
        return step.target == NOTHING and (is_cached or step.path in self._made_in_set_up)

    def _note_doubt(self, path: str, lines: list[Line]) -> None:
        """Keeps its first image, if it has no copy."""
        if self._ground.may_be_output(path):
            self._in_doubt.add(path)
        images = ((line.folder, line.entry) for line in lines if isinstance(line.entry, Change) and line.entry.image)
        folder, change = next(images, ("", None))
        if change is not None and path not in self._copies and _first_found(lines) != NOTHING:
            copy = os.path.join(self._ground.scratch, f"copy-{len(self._copies)}")
            self._copies[path] = shutil.copy2(os.path.join(folder, change.image), copy)
            self._before.setdefault(path, [change.found.size, change.found.time or 0])

    def _presuming(self, path: str) -> list[Step]:
        present, copy = look(path), self._copies.get(path)
        if present.kind != "file" or stamp_of(path) == self._before.get(path) or (path in self._before and not copy):
            return []
        is_new = self._new_parts(path) or any(str(folder) in self._made for folder in Path(path).parents)
        if copy is None and not is_new:
            return []
        if self._aside is None:
            self._aside = SetAside(tempfile.mkdtemp(prefix="resumable-set-aside-"), self._ground.cwd)
        shutil.copy2(path, self._aside.place_for(path))
        self._in_doubt.discard(path)
        if copy is not None:
            return [Step(path, present, look(copy), copy)]
        return [Step(part, look(part), NOTHING) for part in self._new_parts(path) or [path]]

    def _carry_out(self, steps: list[Step]) -> list[str]:
        """Returns the paths that could not go back."""
        journal = _WithoutImages(os.path.join(self._ground.scratch, "undoing"))
        recorder = Recorder(journal, _Nowhere())
        with recorder.running():
            doubts = Undoing(recorder, ()).try_to_carry_out(steps)
            for step in steps:  # a large copy comes back as a link, and the next trial may write through that
                if step.source == self._copies.get(step.path):
                    journal.part_from(look(step.path).inode)
        return [doubt.args[0] for doubt in doubts]

    # The end

    def close(self) -> None:
        try:
            self.reset()
            self._keep_overwritten()
        except BaseException as error:  # also a second Ctrl-C, after which the copies may be the only ones
            rescue = shutil.move(self._ground.scratch, tempfile.mkdtemp(prefix="resumable-originals-"))
            raise OSError(f"the drill could not put a file back ({error!r}). Its copies are in {rescue}") from error
        left = (self._digests.keys() | self._in_doubt) - self._before.keys()
        if names := [self.shown(path) for path in sorted(left) if os.path.lexists(path)]:
            self.notes.append(
                f"left as they are, since nothing shows that only the command wrote them: {listed(names)}"
            )
        if self._aside is not None:
            self.notes.append(
                f"what was written from C or by another program, and taken away, is in {self._aside.folder}"
            )
        if not self._survey.is_whole:
            self.notes.append("some folders are too large to search for files that were written from C or C++")

    def _keep_overwritten(self) -> None:
        for path, stamp in self._before.items():
            copy = self._copies.get(path)
            if stamp_of(path) == stamp or (copy is None and self._put_back.get(path, stamp) == stamp_of(path)):
                continue
            if copy is None:
                self.notes.append(f"{self.shown(path)} changed during the drill, which had no room for a copy of it")
            elif not _begins_with(path, copy):
                names = (f"{path}.before-drill-{number}" for number in count(1))
                beside = next(name for name in names if not os.path.lexists(name))
                os.makedirs(os.path.dirname(beside), exist_ok=True)
                shutil.copy2(copy, beside)
                self.notes.append(
                    f"{self.shown(path)} changed during the drill; what it held is in {self.shown(beside)}"
                )
            elif look(path).size > stamp[0]:
                self.notes.append(f"{self.shown(path)} grew from {stamp[0]} bytes during the drill, and stays so")


def _first_found(lines: list[Line]) -> Found | None:
    return lines[0].entry.found if isinstance(lines[0].entry, Change) else None


def _begins_with(path: str, start: str) -> bool:
    if not (os.path.isfile(path) and os.path.isfile(start)):
        return False
    with Path(path).open("rb") as file, Path(start).open("rb") as other:
        return all(file.read(len(block)) == block for block in iter(lambda: other.read(1 << 20), b""))
