"""Where a store's files lie: the protocol, and a disk."""

from __future__ import annotations

import errno
import mmap
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from resumable._arrays import Bytes
from resumable._errors import Damaged, ResumeError
from resumable._paths import local_path
from resumable._storage.directory.claim import Claim
from resumable._system.entry_points import load_plugin
from resumable._system.mounts import mounted_by

TEMPORARY = ".tmp"


class Volume(Protocol):
    """Files under one root. Paths are relative and use `/`.

    It may also have `size(path)`, so that a file that is too large is refused without being read.
    """

    location: str

    def list(self, folder: str) -> list[str]:
        """The names in a folder; none if it is missing."""

    def read(self, path: str) -> Bytes:
        """A whole file, as a writable array. Raises `FileNotFoundError`."""

    def put(self, path: str, write: Callable[[Path], object], durable: bool = True) -> None:
        """Have `write` make a local file, and make it appear at `path`, whole or not at all."""

    def remove(self, path: str) -> None:
        """Delete a file or an empty folder, if it is there."""

    def move(self, folder: str, target: str) -> None: ...

    def writing(self) -> AbstractContextManager[None]:
        """Be the only writer."""

    def writer(self) -> str | None:
        """Who is writing now, if anyone."""


def open_volume(location: str | os.PathLike[str]) -> Volume:
    text = os.fspath(location)
    if "://" in text:
        return load_plugin("volumes", "fsspec")(os.path.expandvars(text))  # type: ignore[no-any-return]
    return Disk(local_path(text))


def map_file(path: Path) -> Bytes:
    if not stat.S_ISREG(path.lstat().st_mode):  # a link could lead out of the checkpoint, a pipe could hang
        raise Damaged(f"{path.name} is not a plain file; copy the checkpoint with its links followed")
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


class Disk:
    def __init__(self, root: Path) -> None:
        self.root, self.location = root, str(root)
        self.claim = Claim(root)

    def list(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def is_folder(self, path: str) -> bool:
        return (self.root / path).is_dir() and not (self.root / path).is_symlink()

    def read(self, path: str) -> Bytes:
        return map_file(self.root / path)

    def size(self, path: str) -> int:
        return (self.root / path).lstat().st_size

    def put(self, path: str, write: Callable[[Path], object], durable: bool = True) -> None:
        self.claim.check()
        target = self.root / path
        made = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f"{TEMPORARY}-{target.name}")
        try:
            write(temporary)
            if durable:
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
            self.claim.check()
            os.replace(temporary, target)
        except BaseException:
            with suppress(OSError):  # the first error says more
                temporary.unlink()  # this frees space on a full disk
            raise
        for folder in [target.parent, *(folder.parent for folder in made)] if durable else ():
            _sync_folder(folder)

    def link(self, folder: str, files: Mapping[str, str]) -> set[str]:
        """Give files a second name, in `folder`. Returns the names that the file system has allowed."""
        self.claim.check()
        linked = set()
        for name, path in files.items():
            with suppress(OSError):  # file systems refuse links with various errors, and the caller can do without
                os.link(self.root / path, self.root / folder / name)
                linked.add(name)
        if linked:
            _sync_folder(self.root / folder)
        return linked

    def patch(self, path: str, pieces: Mapping[int, Bytes]) -> None:
        """Overwrite parts of a file, under all its names."""
        self.claim.check()
        with (self.root / path).open("rb+") as file:
            for offset, piece in pieces.items():
                file.seek(offset)
                file.write(piece.data)
            file.flush()
            os.fsync(file.fileno())

    def uncache(self, path: str) -> None:
        if hasattr(os, "posix_fadvise") and (self.root / path).is_file():
            with (self.root / path).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def remove(self, path: str) -> None:
        self.claim.check()
        target = self.root / path
        if self.is_folder(path):
            if not self.list(path):
                target.rmdir()
        else:
            target.unlink(missing_ok=True)

    def move(self, folder: str, target: str) -> None:
        self.claim.check()
        (self.root / target).parent.mkdir(parents=True, exist_ok=True)
        os.rename(self.root / folder, self.root / target)
        _sync_folder((self.root / folder).parent)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._refuse_mountpoint()
        self.claim.take()
        try:
            yield
        finally:
            self.claim.release()

    def _refuse_mountpoint(self) -> None:
        if (folder := mounted_by("mountpoint-s3", self.root)) is not None:
            raise ResumeError(
                f"{folder} is mounted by mountpoint-s3, which cannot rename a file, so no save could succeed there. "
                "Give the run the bucket's own URL, as in s3://bucket/run.",
                page="bad-option",
            )

    def writer(self) -> str | None:
        return self.claim.writer()


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EBADF):
            raise
