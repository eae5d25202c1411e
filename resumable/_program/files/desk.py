"""Where one rank's journal lies, and what the program has open."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resumable._files.hearing import hearing, taps
from resumable._files.hearing.bounds import JOURNAL, Bounds, is_within
from resumable._files.hearing.hearing import open_files
from resumable._files.hearing.recorder import Recorder
from resumable._files.journal.journal import Head, Journal
from resumable._files.journal.origins import digest
from resumable._files.undoing.whence import Site
from resumable._logs import LogFile
from resumable._plugins import is_left_alone
from resumable._program.files import own_logs
from resumable._protocols import Role
from resumable._state.builtin.files import OutputFile
from resumable._state.scan.graph import Scan
from resumable._storage.directory.identity import read_id
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import SET_ASIDE, SNAPSHOTS, Store
from resumable._storage.directory.volume import TEMPORARY, Disk
from resumable._system.process import files_being_written, is_appending, mapped_files, path_of

#: What follows the run's directory in the paths of the library's own files. A script may delete those, as may anyone.
_THE_RUNS_OWN = re.compile(rf"$|/({PREFIX}|{re.escape(TEMPORARY)}-|({SNAPSHOTS}/[^/]+/)?ckpt-\d{{8,18}}(/|$))")


def _local_folder(store: Store) -> str:
    """The run's directory. A bucket has a stand-in on this machine, for each working directory."""
    if isinstance(store.volume, Disk):
        return os.path.realpath(store.volume.root)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(os.path.realpath(state), "resumable", digest(os.fsencode(f"{store} {_home()}")))


class Desk:
    def __init__(self, store: Store, rank: int, scan: Scan, wake_up: Callable[[], None]) -> None:
        self.rank, self.folder = rank, _local_folder(store)
        self.is_on_disk = isinstance(store.volume, Disk)
        self.site = Site(read_id(store) or "", self.folder if self.is_on_disk else str(store), _home())
        self.journals = os.path.join(self.folder, JOURNAL)
        self.set_aside = os.path.join(self.folder, SET_ASIDE)
        homes = [self.site.home, *([self.folder] if self.is_on_disk else [])]
        self.bounds = Bounds(homes, _ignored_paths(scan, self.site.home), self._spares)
        self.journal = Journal(os.path.join(self.journals, str(rank)), Head(*self.site))
        self.recorder = Recorder(self.journal, self.bounds, wake_up)
        #: The files that the user has named as this run's logs.
        self.named: set[str] = set()
        self.own_logs = own_logs.OwnLogs(self.recorder)

    def _spares(self, path: str) -> bool:
        is_the_runs = is_within(path, self.folder) and _THE_RUNS_OWN.match(path, len(self.folder)) is not None
        return is_the_runs or is_left_alone(path)

    def tap_open_files(self, scan: Scan) -> None:
        """Finds the file objects that set-up code has opened, wherever they are held."""
        found = [handler.target for _, handler in scan.objects() if isinstance(handler, OutputFile)]
        if any(map(self.bounds.covers, files_being_written())):
            found += taps.file_objects()
        for file in filter(None, map(taps.raw_of, found)):
            if self.bounds.covers(path_of(io.FileIO.fileno(file)) or ""):
                hearing.tap(file)
        taps.note_layers(found)
        self.note_names(scan)

    def note_names(self, scan: Scan) -> None:
        self.named |= {os.path.realpath(node.value) for node in scan.nodes if type(node.value) is LogFile}

    def in_reach(self, scan: Scan) -> set[str]:
        files = (handler.path() for _, handler in scan.objects() if isinstance(handler, OutputFile))
        return {*self.named, *map(os.path.realpath, files)}

    def held(self) -> dict[str, taps.Tap]:
        """By path, the files that are open as Python's objects."""
        return {path: tap for path, tap in open_files() if self.recorder.is_in_bounds(path)}

    def keeping_their_inodes(self) -> set[str]:
        """The files that the job holds open."""
        return {*self.held(), *own_logs.live().intersection(files_being_written())}

    def look_around(self) -> None:
        """Tells the recorder of all that is open, or named, and that it has not heard being opened."""
        recorder, held = self.recorder, self.held()
        self.own_logs.drop_closed()
        self.own_logs.follow()
        for path in held:
            recorder.note_held(path)
        for path in self.named:
            recorder.expect_growth(path, "does")
        self.watch_what_c_holds()

    def watch_what_c_holds(self) -> None:
        held = self.held()
        others = [path for path in files_being_written() if path not in held and self.bounds.covers(path)]
        mapped = mapped_files() if others else set()  # a map is an array's, or a database's adapter's
        for path in set(others) - self.own_logs.followed - mapped:
            self.recorder.note_held_in_c(path)

    def flush(self, scan: Scan) -> None:
        """Writes out all that the program has buffered."""
        for _, handler in scan.objects():
            if handler.role is Role.LOG:
                handler.flush()
        own_logs.flush()
        for buffering in _logging_handlers(getattr(sys.modules.get("logging.handlers"), "MemoryHandler", ())):
            buffering.flush()
        taps.note_layers(handler.target for _, handler in scan.objects() if isinstance(handler, OutputFile))
        self.recorder.flush()

    def go_on_with(self, logs: Collection[str]) -> None:
        """A handler with `delay=True` that had begun one of these would empty it at its first record."""
        for handler in _logging_handlers(logging.FileHandler):
            if handler.stream is None and handler.mode == "w" and os.path.realpath(handler.baseFilename) in logs:
                handler.mode = "a"

    def emptied(self) -> set[str]:
        """The open files that the program has emptied itself, with the mode "w"."""
        return {path for path, tap in self.held().items() if tap.file.mode == "wb" and not is_appending(tap.descriptor)}

    @contextmanager
    def staying_at_the_end(self) -> Iterator[None]:
        """A file that stands at its end does so again after the block, which may change its length."""
        self.recorder.flush()
        ends = [tap for tap in self.held().values() if tap.file.tell() == os.fstat(tap.descriptor).st_size]
        try:
            with own_logs.staying_at_the_end():
                yield
        finally:
            for tap in (tap for tap in ends if not tap.file.closed):
                tap.file.seek(0, os.SEEK_END)
                for layer in filter(None, (reference() for reference in tap.layers or ())):
                    layer.seek(0, os.SEEK_END)

    def shown(self, path: str) -> str:
        return path.removeprefix(self.site.home.rstrip(os.sep) + os.sep)

    def as_ignored(self, path: str) -> str:
        """How to name the path in `ignore=`."""
        shown = self.shown(path)
        return shown if os.sep in shown else os.path.join(os.curdir, shown)


def _logging_handlers(kind: Any) -> list[Any]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())] if kind else []
    return [it for logger in loggers for it in getattr(logger, "handlers", ()) if isinstance(it, kind)]


def _home() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return os.sep


def _ignored_paths(scan: Scan, home: str) -> list[str]:
    """A plain name is a path too, unless it has matched a variable. So is an ignored file object's."""
    names = [name for name in scan.ignore.names if name not in scan.ignored or not name.isidentifier()]
    for value in scan.ignored.values():
        if type(value) is LogFile:
            names.append(os.fspath(value))
        elif (file := taps.raw_of(value)) is not None:
            names.append(path_of(io.FileIO.fileno(file)) or os.devnull)
    return [os.path.realpath(Path(home, os.path.expanduser(os.path.expandvars(name)))) for name in names]
