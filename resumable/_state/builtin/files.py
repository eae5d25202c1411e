"""Files that the program holds open, and a file's content in a checkpoint. `_files/` undoes what is written."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from resumable._arrays import Array, Bytes, LiveArray
from resumable._errors import SaveError, Unstorable, notify, warn
from resumable._files.journal.origins import unnoticed
from resumable._protocols import Handler, Role
from resumable._state.codec.tree import MAX_PIECES_BYTES, Pieces

#: A checkpoint holds a file's whole content: set-up code may open it with "w", or the disk may be new.
MAX_BYTES = MAX_PIECES_BYTES
#: A log is stored in pieces of this size, so that those which have not changed are not written again.
PIECE_BYTES = 1 << 19
_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO)
#: Set while a resume restores the objects, and while a run's loops do.
_put_back: ContextVar[Callable[[Path, bytes], None] | None] = ContextVar("resumable_put_back", default=None)
_log_finders: list[Callable[[], None]] = []


class _Piece(LiveArray):
    """A range of a file, which is not read until its bytes are asked for."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        super().__init__("numpy", "uint8", (size,), {})
        self._path, self._start = path, start
        self.identity = path, start, size

    @property
    def nbytes(self) -> int:
        return self.shape[0]

    def bytes(self) -> Bytes:
        with open(self._path, "rb", opener=unnoticed) as file:
            data = np.fromfile(file, np.uint8, self.nbytes, offset=self._start)
        if data.nbytes != self.nbytes:
            raise SaveError(f"{self._path} was cut short while it was being saved")
        return data

    def copy(self, spare: Array | None = None) -> Array:
        return Array(self.kind, self.dtype, self.shape, self.meta, self.bytes())


def read_content(path: Path) -> bytes | Pieces | None:
    """A file's content for a save, or None if it is missing. `Pieces` are decoded as `bytes` on a restore."""
    if not path.exists():
        return None
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise Unstorable(
            f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a log",
            "Give each epoch a file of its own, in a `with open(..., 'w')` inside the loop",
        )
    if size <= PIECE_BYTES:
        with open(path, "rb", opener=unnoticed) as file:
            return file.read()
    return Pieces(_Piece(path, start, min(PIECE_BYTES, size - start)) for start in range(0, size, PIECE_BYTES))


def put_back(path: Path, saved: bytes) -> None:
    """Make a file what it was at the save. A resume leaves in it what is not provably its job's."""
    (_put_back.get() or cut_back)(path, saved)


@contextmanager
def putting_back_by(function: Callable[[Path, bytes], None]) -> Iterator[None]:
    token = _put_back.set(function)
    try:
        yield
    finally:
        _put_back.reset(token)


def cut_back(path: Path, saved: bytes) -> None:
    """For a checkpoint that has no journal. Whatever this cuts off is kept beside the file."""
    found = path.read_bytes() if path.exists() else b""
    if found == saved:
        return
    kept = len(saved) if found.startswith(saved) else 0
    if not saved.startswith(found):
        notify(f"{path} is back to the save; the rest is in {set_tail_aside(path, found[kept:], path.name).name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:  # change the file in place, since the program may have it open
        file.truncate(kept)
        file.write(saved[kept:])


def set_tail_aside(log: Path, tail: bytes, stem: str) -> Path:
    """Keep what is about to be cut from a log, in a new file beside it."""
    target = next(path for n in count(1) if not (path := log.with_name(f"{stem}.cut-{n}")).exists())
    target.write_bytes(tail)
    return target


def look_for_logs() -> None:
    """Tells the run that an adapter's `own_logs` has a new file."""
    for find in list(_log_finders):
        find()


@contextmanager
def finding_logs(find: Callable[[], None]) -> Iterator[None]:
    _log_finders.append(find)
    try:
        yield
    finally:
        _log_finders.remove(find)


class OutputFile(Handler):
    role = Role.LOG

    def path(self) -> Path:
        name = self.target.name
        path = Path(os.fsdecode(name)).absolute() if isinstance(name, str | bytes | os.PathLike) else None
        if path is None or not path.exists() or not os.path.samestat(path.stat(), os.fstat(_descriptor(self.target))):
            raise Unstorable(f"the open file {name!r} is not found under that name", "Open it by its whole path")
        return path

    def state(self) -> dict[str, Any]:
        self.target.flush()
        path, position = self.path(), os.lseek(_descriptor(self.target), 0, os.SEEK_CUR)
        return {"content": read_content(path), "position": position, "name": path.name}

    def load(self, state: dict[str, Any]) -> None:
        self.target.flush()
        put_back(self.path(), state["content"])
        self.target.seek(min(state["position"], self.path().stat().st_size))
        earlier = self.path().parent / state.get("name", self.path().name)
        if earlier != self.path() and earlier.exists():
            warn(
                f"{self.path()} has another name than at the save. It now has all its rows, so those in {earlier.name} "
                "are there twice. Delete that one, and give the file a name that stays the same.",
                page="time-stamp",
            )

    def flush(self) -> None:
        self.target.flush()


class InputFile(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        try:
            return {"position": self.target.tell()}
        except OSError as error:  # a text file reads ahead while it is iterated
            raise Unstorable(f"{self.target.name!r} cannot tell its position", "Read it with readline()") from error

    def load(self, state: dict[str, Any]) -> None:
        self.target.seek(state["position"])


def is_standard_stream(value: Any) -> bool:
    return any(value is it for it in (sys.stdin, sys.stdout, sys.stderr, sys.__stdin__, sys.__stdout__, sys.__stderr__))


def is_closed(value: Any) -> bool:
    return type(value) in _KINDS and value.closed


def is_open_for_writing(value: Any) -> bool:
    """Of any library's file object. Each is an iterator too, since it might have been opened for reading."""
    try:
        return issubclass(type(value), io.IOBase) and not value.closed and bool(value.writable())
    except ValueError:  # how a file says that it has been detached
        return False


def make_closed(name: str) -> Any:
    """Stands for a file that the loops have opened and closed. It has the name, and touches nothing of that name."""
    with io.FileIO(os.devnull) as file:
        file.name = name
    return file


def _raw(file: Any) -> Any:
    layer = getattr(file, "buffer", file)
    return getattr(layer, "raw", layer)


def _descriptor(file: Any) -> int:
    """Not by the file's own `fileno`, from which the journal learns that the program may write unseen."""
    return io.FileIO.fileno(_raw(file))


def is_on_disk(file: Any) -> bool:
    raw = _raw(file)
    return type(raw) is io.FileIO and stat.S_ISREG(os.fstat(_descriptor(raw)).st_mode)


def handler(value: Any) -> Handler | None:
    if type(value) not in _KINDS or value.closed or is_standard_stream(value) or not is_on_disk(value):
        return None
    return OutputFile(value) if value.writable() else InputFile(value)
