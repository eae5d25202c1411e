"""Shows a rerun's set-up code the folders as the first launch's found them, so that it takes the same way.

A script with resume code of its own looks for its newest checkpoint, which the loops have written since. The first
launch notes where set-up looked, and what was there as the loops began. A resume leaves out what has come since. It
also gets the same stamps and folders for its output. No file is touched, and opening one by its name still works.
"""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from types import FrameType
from typing import Any, Self

import msgspec

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._errors import Damaged, ResumeError, listed, notify
from resumable._files.hearing.bounds import Bounds
from resumable._launcher.numbered_logs import NumberedLogs, are_ours, made_after
from resumable._launcher.once_only import explain, keeping_older_files, may_be_caught
from resumable._launcher.own_folders import Made, inside, still_ours
from resumable._launcher.sight import Sight
from resumable._launcher.stamps import Stamps
from resumable._options import DRILL_VARIABLE
from resumable._plugins import is_left_alone
from resumable._program.files.early_reads import noting_reads
from resumable._services import program_digest
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.status import read_status
from resumable._storage.directory.store import Store
from resumable._system.patching import in_os
from resumable._system.process import START_ROUNDING, launched_rank, started_at

#: Past these, a folder or a path is not noted, and a rerun sees it as it is.
MOST_ENTRIES, MOST_PLACES = 1000, 1000
_MOST_BYTES = 1 << 28
#: The folder of the runs that are named after their commands. No listing has it, as none would under `python`.
RUNS = "resumable-runs"


class FirstSight:
    def __init__(self, store: Store, is_fresh: bool, script: str) -> None:
        self._store, self._file = store, f"{PREFIX}first-sight-{launched_rank()}.json"
        self._is_drilled = bool(os.environ.get(DRILL_VARIABLE))  # whose runs are in other directories
        self._is_resume = not is_fresh and not self._is_drilled and bool(store.names())
        self._home, self._run = os.getcwdb(), os.fsencode(str(store))
        self._sight = self._stored() if self._is_resume else Sight()
        self._sight.follow_the_project(self._home, self._run)
        #: What a first launch has looked at: each path with its entries, which are None if it was missing.
        self._looks: dict[bytes, set[bytes] | None] = {}
        self._listed: dict[bytes, set[bytes] | None] = {}
        self._hidden: dict[bytes, None] = {}
        self._began = started_at() + START_ROUNDING  # what was made just before the launch is not its own
        self._process: int | None = None
        self._stamps = Stamps(self._sight.stamps, self._is_resume)
        #: The folders that set-up has made in this launch, and those that a resume's has yet to make again.
        self._made: dict[bytes, None] = {}
        self._to_make = set(self._own_folders())
        #: Those inside them may hold data, and are not hidden. But a `mkdir` that would end the script passes.
        self._inside_ours = set(inside(self._sight.made, self._to_make))
        self._shown_as_missing: dict[bytes, None] = {}
        self._program = program_digest(script)
        self._is_fresh = is_fresh or self._is_drilled
        self._numbered = NumberedLogs(self._sight.numbered if self._may_number_again() else {})

    def _last_alive(self) -> float:
        status = read_status(self._store)
        return status.updated if status else 0

    def _may_number_again(self) -> bool:
        """No call tells that a file is about to be opened. So only the very same program is sure to find its own."""
        is_the_same = bool(self._sight.numbered) and self._sight.program == self._program
        return is_the_same and are_ours(self._sight.numbered, self._sight.loops_began, self._last_alive())

    def _own_folders(self) -> list[bytes]:
        if not self._sight.made:
            return []
        ours = still_ours(self._sight.made, self._sight.loops_began, self._last_alive())
        # Where a folder is no longer ours, the script must see all that is there to find a free name.
        others = {os.path.abspath(it.path) for it in self._sight.made if os.path.isdir(it.path)}.difference(ours)
        for path in others:
            self._sight.before_ours.pop(os.path.dirname(path), None)
        return ours

    def _stored(self) -> Sight:
        if self._file not in self._store.listing(""):
            return Sight()
        try:
            return msgspec.json.decode(self._store.file("", self._file, _MOST_BYTES).tobytes(), type=Sight)
        except msgspec.DecodeError as error:
            raise Damaged(f"{self._store}/{self._file} is damaged ({error}). Delete it to go on") from error

    @contextmanager
    def during_set_up(self) -> Iterator[None]:
        ways = {"stat": self._stat, "lstat": self._stat, "listdir": self._listdir, "scandir": self._scandir}
        with ExitStack() as patches:
            for name, way in (ways | {"mkdir": self._mkdir}).items():
                patches.enter_context(self._in_place_of(name, way))
            if not self._is_drilled:
                patches.enter_context(self._stamps.during_set_up())
            patches.enter_context(self._watching_files())
            self._process = os.getpid()
            patches.callback(setattr, self, "_process", None)
            try:
                yield
            except Exception as error:
                explain(error, self._shown_as_missing)
                raise

    def _watching_files(self) -> AbstractContextManager[None]:
        """For the very same program. An edit may be the reason why another does otherwise."""
        earlier = self._sight if self._is_resume or self._is_fresh else self._stored()
        if earlier.program != self._program:
            return nullcontext()
        if self._is_resume:
            return keeping_older_files(earlier.began, self._shown_as_missing)
        return noting_reads(earlier.began, self._began, _is_the_programs_own)

    @contextmanager
    def _in_place_of(self, name: str, way: Callable[..., Any]) -> Iterator[None]:
        stock = getattr(os, name)

        def look(path: Any = ".", *more: Any, **options: Any) -> Any:
            call = partial(stock, path, *more, **options)
            is_by_name = isinstance(path, str | bytes | os.PathLike) and options.get("dir_fd") is None
            if self._process != os.getpid() or not is_by_name or not _is_the_programs_own(sys._getframe(1)):
                return call()
            whole = os.path.abspath(os.fsencode(path))
            if is_left_alone(os.fsdecode(whole)):  # its library must see what is there, to keep it right
                return call()
            return way(call, whole)

        ours = staticmethod(update_wrapper(look, stock))  # like one in C, it is no method of a class that holds it
        abilities = [it for it in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks) if stock in it]
        with in_os(name, ours), ExitStack() as listings:
            for able in abilities:  # which `shutil` asks
                able.add(ours)
                listings.callback(able.discard, ours)
            yield

    def _stat(self, call: Callable[[], Any], path: bytes) -> Any:
        try:
            found = call()
        except FileNotFoundError:
            self._note(path, is_missing=True)
            raise
        if path in self._to_make:
            self._shown_as_missing[path] = None
            if path in self._sight.folders:  # it may be looking for its own checkpoint
                self._hidden[path] = None
        if path in self._to_make or self._numbered.hides(path) or self._hides(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fsdecode(path))
        return found

    def _mkdir(self, call: Callable[[], Any], path: bytes) -> None:
        try:
            call()
        except FileExistsError:
            if path not in self._to_make and self._is_later_than_ours(path):
                raise ResumeError(
                    f"set-up code now names its folder {os.fsdecode(path)}, which was made after this run began, "
                    "perhaps by another job. Undo the change to how it is named, or pass --fresh.",
                    page="own-resume",
                ) from None
            if path not in self._to_make and (path not in self._inside_ours or may_be_caught()):
                raise
            if may_be_caught():
                self._shown_as_missing[path] = None
        self._to_make.discard(path)
        self._inside_ours.discard(path)
        if len(self._made) < MOST_PLACES:
            self._made[path] = None

    def _is_later_than_ours(self, path: bytes) -> bool:
        """Whether it has come beside a folder that set-up is about to name."""
        folder, name = os.path.split(path)
        is_new = name not in self._sight.before_ours.get(folder, {name}) and path not in self._made
        return is_new and any(os.path.dirname(ours) == folder for ours in self._to_make)

    def _lists(self, folder: bytes, name: str | bytes) -> bool:
        path = os.path.join(folder, os.fsencode(name))
        if os.fsdecode(name) == RUNS:
            return False
        if path in self._to_make:
            self._shown_as_missing[path] = None
        is_new = os.fsencode(name) not in self._sight.listed.get(folder, {os.fsencode(name)})
        if self._is_resume and is_new and not self._is_this_launchs(path):
            self._hidden[path] = None
            return False
        is_named_by_number = self._is_later_than_ours(path) or self._numbered.hides(path)
        return not (path in self._to_make or is_named_by_number or self._hides(path))

    def _listdir(self, call: Callable[[], Any], folder: bytes) -> list[Any]:
        self._note_listing(folder)
        return [name for name in call() if self._lists(folder, name)]

    def _scandir(self, call: Callable[[], Any], folder: bytes) -> Any:
        self._note_listing(folder)
        if not self._is_resume and folder != self._home:
            return call()
        return _Entries(call(), lambda entry: self._lists(folder, entry.name))

    def _note_listing(self, folder: bytes) -> None:
        self._note(folder)
        if not self._is_resume and folder in self._looks and folder not in self._listed:
            self._listed[folder] = _entries(folder)

    def _note(self, path: bytes, is_missing: bool = False) -> None:
        if not self._is_resume and len(self._looks) < MOST_PLACES and path not in self._looks:
            self._looks[path] = None if is_missing else _entries(path)

    def _hides(self, path: bytes) -> bool:
        if not self._is_resume or not self._sight.lacks(path) or self._is_this_launchs(path):
            return False
        self._hidden[path] = None
        return True

    def _is_this_launchs(self, path: bytes) -> bool:
        """As a folder with a new time stamp is."""
        try:
            return os.lstat(path).st_ctime >= self._began
        except FileNotFoundError:
            return False

    def keep(self) -> None:
        """As the loops begin."""
        if names := [os.path.relpath(os.fsdecode(path)) for path in self._hidden]:
            notify(f"set-up was not shown what has come since the run began: {listed(names, 3)}", page="own-resume")
        if not self._is_resume and not self._is_drilled:
            self._sight = self._first_sight()
        elif not self._sight.made and not self._made and not self._sight.numbered:
            return
        else:
            self._sight.numbered = self._numbered.before
        if not self._is_drilled:
            self._note_folders()
            self._store.put(self._file, msgspec.json.encode(self._sight))

    def _note_folders(self) -> None:
        """A resume notes them anew, since it may have had to take others."""
        unique = {it.path for it in self._sight.made if it.is_unique}
        bounds = Bounds([os.fsdecode(self._home)])
        kept = (path for path in self._made if os.path.isdir(path) and bounds.covers(os.fsdecode(path)))
        paths = (os.path.relpath(path, self._home) for path in kept)
        self._sight.made = [Made(path, path in unique or self._stamps.is_in(os.fsdecode(path))) for path in paths]

    def _first_sight(self) -> Sight:
        """It leaves out a folder in which set-up has looked and then made a file. That may be to find a free name,
        and a resume must not take one that another job has since."""
        bounds, sight = Bounds([os.getcwd()]), Sight(stamps=self._sight.stamps, loops_began=time.time())
        sight.home, sight.run, sight.program = self._home, self._run, self._program
        sight.began = self._began
        made = {path for path, entries in self._looks.items() if entries is None and os.path.lexists(path)}
        written_in = set(map(os.path.dirname, made))
        ours = set(map(os.path.realpath, self._made))
        for path, before in self._looks.items():
            if not bounds.covers(os.fsdecode(path)):
                continue
            now = _entries(path)
            if not os.path.lexists(path):
                sight.missing.add(path)
            elif now is not None and len(now) <= MOST_ENTRIES and path not in written_in and now == (before or set()):
                sight.folders[path] = now
            elif now is not None and len(now) <= MOST_ENTRIES and now == self._listed.get(path):
                sight.listed[path] = now
            elif _has_gained_only(ours, path, before or set(), now or set()):
                sight.before_ours[path] = before or set()
        listings = ((folder, before, _entries(folder)) for folder, before in self._listed.items())
        sight.numbered = {file: it for file, it in made_after(listings) if bounds.covers(os.fsdecode(file))}
        return sight


def _has_gained_only(ours: set[bytes], folder: bytes, before: set[bytes], now: set[bytes]) -> bool:
    """`ours` are the real paths of the folders that set-up made. A link to one counts too, such as `latest`."""
    gained = [os.path.join(folder, name) for name in now - before]
    return len(now) <= MOST_ENTRIES and bool(gained) and ours.issuperset(map(os.path.realpath, gained))


def _entries(folder: bytes) -> set[bytes] | None:
    try:
        return set(os.listdir(folder)) - {os.fsencode(RUNS)}
    except OSError:  # it is no folder, or may not be read
        return None


def _is_the_programs_own(asker: FrameType) -> bool:
    """Whether the user's code has asked, through whatever library. Not one that is being imported, nor this one."""
    for frame in outward(asker):
        module = module_of(frame)
        if module.startswith(("resumable.", "importlib.", "_frozen_importlib", "linecache")):
            return False
        if is_user_module(module):
            return True
    return False


class _Entries(Iterator[Any]):
    """What `os.scandir` gives, less some entries."""

    def __init__(self, entries: Any, is_shown: Callable[[Any], bool]) -> None:
        self._shown, self.close = filter(is_shown, entries), entries.close

    def __next__(self) -> Any:
        return next(self._shown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
