"""Shows a rerun's set-up code the folders as the first launch's found them, so that it takes the same way.

A script with resume code of its own looks for its newest checkpoint, which the loops have written since. The first
launch notes where set-up looked, and what was there as the loops began. A resume leaves out what has come since. So
only what set-up does not write itself is ever hidden. No file is touched, and opening one by its name still works.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any, Self

import msgspec

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._errors import Damaged, listed, notify
from resumable._files.hearing.bounds import Bounds
from resumable._options import DRILL_VARIABLE
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import Store
from resumable._system.patching import in_os
from resumable._system.process import launched_rank, started_at

#: Past these, a folder or a path is not noted, and a rerun sees it as it is.
MOST_ENTRIES, MOST_PLACES = 1000, 1000
_MOST_BYTES = 1 << 28


class _Sight(msgspec.Struct):
    missing: set[bytes] = msgspec.field(default_factory=set)
    folders: dict[bytes, set[bytes]] = msgspec.field(default_factory=dict)

    def lacks(self, path: bytes) -> bool:
        folder, name = os.path.split(path)
        if not name:
            return False
        is_new = folder in self.folders and name not in self.folders[folder]
        return is_new or path in self.missing or self.lacks(folder)


class FirstSight:
    def __init__(self, store: Store, is_fresh: bool) -> None:
        self._store, self._file = store, f"{PREFIX}first-sight-{launched_rank()}.json"
        self._is_drilled = bool(os.environ.get(DRILL_VARIABLE))  # whose runs are in other directories
        self._is_resume = not is_fresh and not self._is_drilled and bool(store.names())
        self._sight = self._stored() if self._is_resume else _Sight()
        #: What a first launch has looked at: each path with its entries, which are None if it was missing.
        self._looks: dict[bytes, set[bytes] | None] = {}
        self._hidden: dict[bytes, None] = {}
        self._began = started_at()
        self._process: int | None = None

    def _stored(self) -> _Sight:
        if self._file not in self._store.listing(""):
            return _Sight()
        try:
            return msgspec.json.decode(self._store.file("", self._file, _MOST_BYTES).tobytes(), type=_Sight)
        except msgspec.DecodeError as error:
            raise Damaged(f"{self._store}/{self._file} is damaged ({error}). Delete it to go on") from error

    @contextmanager
    def during_set_up(self) -> Iterator[None]:
        ways = {"stat": self._stat, "lstat": self._stat, "listdir": self._listdir, "scandir": self._scandir}
        with ExitStack() as patches:
            for name, way in ways.items():
                patches.enter_context(self._in_place_of(name, way))
            self._process = os.getpid()
            patches.callback(setattr, self, "_process", None)
            yield

    @contextmanager
    def _in_place_of(self, name: str, way: Callable[..., Any]) -> Iterator[None]:
        stock = getattr(os, name)

        def look(path: Any = ".", **options: Any) -> Any:
            call = partial(stock, path, **options)
            is_by_name = isinstance(path, str | bytes | os.PathLike) and options.get("dir_fd") is None
            if self._process != os.getpid() or not is_by_name or not _is_the_programs_own():
                return call()
            return way(call, os.path.abspath(os.fsencode(path)))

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
        if self._hides(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fsdecode(path))
        return found

    def _listdir(self, call: Callable[[], Any], folder: bytes) -> list[Any]:
        self._note(folder)
        return [name for name in call() if not self._hides(os.path.join(folder, os.fsencode(name)))]

    def _scandir(self, call: Callable[[], Any], folder: bytes) -> Any:
        self._note(folder)
        if not self._is_resume:
            return call()
        return _Entries(call(), lambda entry: not self._hides(os.path.join(folder, os.fsencode(entry.name))))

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
            self._store.put(self._file, msgspec.json.encode(self._first_sight()))

    def _first_sight(self) -> _Sight:
        """It leaves out a folder in which set-up has looked and then made something. That may be to find a free name,
        and a resume must not take one that another job has since."""
        bounds, sight = Bounds([os.getcwd()]), _Sight()
        made = {path for path, entries in self._looks.items() if entries is None and os.path.lexists(path)}
        written_in = set(map(os.path.dirname, made))
        for path, before in self._looks.items():
            if not bounds.covers(os.fsdecode(path)):
                continue
            now = _entries(path)
            if not os.path.lexists(path):
                sight.missing.add(path)
            elif now is not None and len(now) <= MOST_ENTRIES and path not in written_in and now == (before or set()):
                sight.folders[path] = now
        return sight


def _entries(folder: bytes) -> set[bytes] | None:
    try:
        return set(os.listdir(folder))
    except OSError:  # it is no folder, or may not be read
        return None


def _is_the_programs_own() -> bool:
    """Whether the user's code has asked, through whatever library. Not one that is being imported, nor this one."""
    for frame in outward(sys._getframe(2)):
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
