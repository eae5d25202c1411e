"""Hears what the process is about to do to a file, whoever asks for it, and tells the listeners.

Python's audit events name every path that is opened, made, removed or renamed. They leave out the writes, which
`taps.py` adds.
"""

from __future__ import annotations

import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, Literal, Protocol

from resumable._cpython.frames import module_of, outward
from resumable._files.hearing import taps
from resumable._files.hearing.taps import Tap
from resumable._files.journal.entries import FOLDER, NOTHING, Found, look
from resumable._system.audit import auditing
from resumable._system.patching import in_os
from resumable._system.process import files_being_written, path_of

#: What these modules write is the library's own.
_OURS = ("resumable._storage", "resumable._probe")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Listener(Protocol):
    """Each call comes before the deed. Paths are absolute, and no link leads to their folders."""

    #: Whether it is told of the library's own writes too.
    hears_the_library: bool

    @property
    def hears_reads(self) -> bool: ...

    def using(self, path: str, is_change: bool) -> None:
        """The outcome of a call depends on what is at the path. Told only if `hears_reads`, before all else."""

    def opening(self, path: str, flags: int, is_tapped: bool) -> None: ...

    def becoming(self, path: str, result: Found) -> None: ...

    def replacing(self, path: str) -> None:
        """Code in C is about to rename a new file to the path."""

    def truncating(self, path: str) -> None: ...

    def moving(self, path: str, target: str) -> None: ...

    def retiming(self, path: str) -> None: ...

    def connecting(self, path: str) -> None:
        """A database is being opened."""

    def locking(self, path: str) -> None: ...

    def writing(self, descriptor: int, data: memoryview, write: Callable[[], int]) -> int:
        """Calls `write`, and returns its result."""

    def lending(self, tap: Tap) -> None:
        """The program has asked for a file's descriptor, through which it may write unseen."""

    def closing(self, tap: Tap) -> None: ...

    def announce(self, path: str, is_in_place: bool) -> None:
        """An undoing is about to change the path."""

    def written(self, path: str) -> None:
        """Code in C has finished what `opening` or `replacing` told of, or an undoing what it had announced."""


_listeners: list[Listener] = []
_patches = ExitStack()


class _Thread(threading.local):
    is_deaf = False


_thread = _Thread()


@contextmanager
def unheard() -> Iterator[None]:
    """What this thread does inside the block is not told of."""
    before, _thread.is_deaf = _thread.is_deaf, True
    try:
        yield
    finally:
        _thread.is_deaf = before


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        _patches.enter_context(auditing(_EVENTS, _hear))
        _patches.enter_context(_hearing_os_write())
        _patches.callback(taps.remove_all)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patches.close()


def tap(file: io.FileIO) -> Tap:
    return taps.put_on(file, _write, _tell_of_tap)


@contextmanager
def writing(
    path: str | bytes | os.PathLike[str], how: Literal["empties", "replaces", "edits"] = "empties"
) -> Iterator[None]:
    """Tells the run that the block writes a file from C, where Python does not see it. A resume can then undo it.

    The block "empties" the file as it opens it, or "replaces" it by a rename, or "edits" it. The last is always
    right, but costs a copy. A file that the block leaves open may be written until the next checkpoint.

    >>> with resumable.adapter.writing(path):  # doctest: +SKIP
    ...     library.save(path)
    """
    if how == "replaces":
        _tell("replacing", real := _resolved(path))
    else:
        flags = os.O_RDWR | os.O_CREAT | (os.O_TRUNC if how == "empties" else 0)
        _tell("opening", real := _followed(path), flags, False)
    try:
        yield
    finally:
        if _listeners and real not in files_being_written():
            _tell("written", real)


def others_than(listener: Listener) -> list[Listener]:
    return [it for it in _listeners if it is not listener]


def _tell(deed: str, *arguments: Any, among: list[Listener] = _listeners) -> None:
    if not _thread.is_deaf:
        with unheard():
            for listener in list(among):
                getattr(listener, deed)(*arguments)


def _tell_of_tap(deed: str, tap: Tap, *arguments: Any) -> None:
    if deed == "truncating":
        _tell(deed, path_of(tap.descriptor) or "")
    else:
        _tell(deed, tap, *arguments)


def _write(descriptor: int, data: Any, stock: Callable[[Any], int]) -> int:
    write = partial(stock, data)
    if _thread.is_deaf:
        return write()
    try:
        view = memoryview(data).cast("B")
    except TypeError:  # it is not bytes, and the stock function says so; or it is empty
        return write()
    with unheard(), view:
        for listener in list(_listeners):
            write = partial(listener.writing, descriptor, view, write)
        return write()


@contextmanager
def _hearing_os_write() -> Iterator[None]:
    stock = os.write

    @wraps(stock)
    def write(descriptor: int, data: Any, /) -> int:
        return _write(descriptor, data, partial(stock, descriptor))

    with in_os("write", write):
        yield


# The audit events


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if _thread.is_deaf:
        return
    hears_reads = any(listener.hears_reads for listener in _listeners)
    if event == "open" and not arguments[2] & _WRITING and not hears_reads:
        return
    is_ours = any(module_of(frame).startswith(_OURS) for frame in outward(sys._getframe()))
    if not (listeners := [it for it in _listeners if it.hears_the_library or not is_ours]):
        return
    if is_ours and event == "open":  # no mode, so no tap, which would tell every listener
        arguments = arguments[0], None, arguments[2]
    try:
        used = _used(event, arguments) if hears_reads else []
        for path in [*used, *map(os.path.dirname, used)]:
            _tell("using", path, event != "open" or bool(arguments[2] & _WRITING), among=listeners)
        deed = _EVENTS[event](*arguments)
    except (OSError, ValueError, TypeError):  # no such path can be, and the program's own call is about to say so
        return
    if deed is not None:
        _tell(*deed, among=listeners)


def _used(event: str, arguments: tuple[Any, ...]) -> list[str]:
    match event, arguments:
        case "open", (int(), _, _):
            return []
        case "open", (path, _, flags) if flags & os.O_EXCL or not flags & (os.O_TRUNC | os.O_APPEND):
            return [_resolved(path), _followed(path)]
        case "open", (path, _, _):
            return [os.path.dirname(_followed(path))]
        case ("os.remove" | "os.rmdir" | "shutil.rmtree", (path, folder)) | ("os.symlink", (_, path, folder)):
            return [_resolved(path, folder)]
        case "os.mkdir", (path, _, folder):
            return [_resolved(path, folder)]
        case "os.rename" | "os.link", (path, target, first, second):
            return [_resolved(path, first), _resolved(target, second)]
    return []


_Deed = tuple[Any, ...] | None


def _resolved(path: Any, folder: int | None = None) -> str:
    """With the links followed that lead to its folder, but not the path's own."""
    text = os.fsdecode(path)
    if folder not in (None, -1) and not os.path.isabs(text):
        text = os.path.join(_open_file(folder), text)
    parent, name = os.path.split(text.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def _open_file(descriptor: Any) -> str:
    if (path := path_of(descriptor)) is None:
        raise ValueError("it has no name")
    return path


def _followed(path: Any, folder: int | None = None) -> str:
    return _open_file(path) if isinstance(path, int) else os.path.realpath(_resolved(path, folder))


def _open(path: Any, mode: str | None, flags: int) -> _Deed:
    if not flags & _WRITING:
        return None
    # `os.open` gives no mode. Any other caller is a `FileIO` that has just been made.
    opened = [] if mode is None else [tap(file) for file in taps.being_opened()]
    return None if isinstance(path, int) else ("opening", _followed(path), flags, bool(opened))


def _make(path: Any, folder: int | None, result: Found) -> _Deed:
    real = _resolved(path, folder)
    return ("becoming", real, result) if look(real) == NOTHING else None


def _remove(path: Any, folder: int | None, *kinds: str) -> _Deed:
    real = _resolved(path, folder)
    return ("becoming", real, NOTHING) if look(real).kind in kinds else None


def _connect(database: Any) -> _Deed:
    name = os.fsdecode(database)
    if name.startswith("file:"):
        name = name.removeprefix("file:").partition("?")[0]
    return ("connecting", _followed(name)) if name not in ("", ":memory:") else None


_EVENTS: dict[str, Callable[..., _Deed]] = {
    "open": _open,
    "os.mkdir": lambda path, _, folder: _make(path, folder, FOLDER),
    "os.symlink": lambda target, path, folder: _make(path, folder, Found("link", target=os.fsdecode(target))),
    "os.link": lambda source, path, first, folder: _make(path, folder, look(_followed(source, first))),
    "os.remove": lambda path, folder: _remove(path, folder, "file", "link"),
    "os.rmdir": lambda path, folder: _remove(path, folder, "folder"),
    "os.rename": lambda path, target, first, second: ("moving", _resolved(path, first), _resolved(target, second)),
    "os.truncate": lambda path, _: ("truncating", _followed(path)),
    "os.utime": lambda path, _, __, folder: ("retiming", _followed(path, folder)),
    "shutil.rmtree": lambda *_: None,  # each removal has an event of its own
    "sqlite3.connect": _connect,
    "fcntl.flock": lambda descriptor, *_: ("locking", _open_file(descriptor)),
    "fcntl.lockf": lambda descriptor, *_: ("locking", _open_file(descriptor)),
}


def open_files() -> list[tuple[str, Tap]]:
    """The tapped files that have a path. Another thread may be closing one."""
    found = []
    for tap in taps.open_taps():
        with suppress(ValueError, OSError):  # it was closed before, or after, its number was read
            found.append((path_of(tap.descriptor), tap))
    return [(path, tap) for path, tap in found if path is not None]
