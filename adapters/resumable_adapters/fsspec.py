"""A volume for any fsspec URL, such as `s3://bucket/run`."""

import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from numpy.typing import NDArray

from resumable import ResumeError
from resumable.adapter import this_process

HOLDER = "resumable-writer.txt"
_SILENCE = 120.0  # seconds


class Bucket:
    """A bucket has no lock that a dead machine would let go of. So the newest writer takes over, and an
    older one finds that out before it commits or deletes anything."""

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        # The back end for SSH keeps no listings, and passes each option on to paramiko.
        is_ssh = fsspec.utils.get_protocol(self.location) in ("sftp", "ssh")
        options = {} if is_ssh else {"use_listings_cache": False}
        try:
            self._fs, self._root = fsspec.url_to_fs(self.location, **options)
        except (ImportError, ValueError) as error:
            raise ResumeError(f"cannot open {url}: {error}", page="missing-package") from error
        self._token: str | None = None

    def _path(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def list(self, folder: str) -> list[str]:
        path = self._path(folder)
        try:
            with _as_os_error():
                names = [str(name).rstrip("/") for name in self._fs.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name.rpartition("/")[2] for name in names if name != path]

    def size(self, path: str) -> int:
        with _as_os_error():
            return int(self._fs.size(self._path(path)) or 0)

    def read(self, path: str) -> NDArray[np.uint8]:
        """Downloads to a temporary file and maps it, so that a restore needs no room in memory."""
        copy = Path(tempfile.mkdtemp(), "file")
        try:
            with _as_os_error():
                self._fs.get_file(self._path(path), str(copy))
            data = np.memmap(copy, np.uint8, "c") if copy.stat().st_size else np.empty(0, np.uint8)
        finally:
            shutil.rmtree(copy.parent, ignore_errors=True)
        if copy.exists():  # Windows keeps a file for as long as it is mapped
            weakref.finalize(data.base, shutil.rmtree, copy.parent, ignore_errors=True)
        return np.asarray(data)

    def put(self, path: str, write: Callable[[Path], object], durable: bool = True) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "file"))
            self._check_turn()
            self._make_folder(path.rpartition("/")[0])
            # Not `open`: that would commit a partial object if writing it failed.
            with _as_os_error():
                self._fs.put_file(str(Path(folder, "file")), self._path(path))

    def remove(self, path: str) -> None:
        self._check_turn()
        with suppress(FileNotFoundError), _as_os_error():
            if not self._fs.isdir(self._path(path)):
                self._fs.rm_file(self._path(path))
            elif not self.list(path):
                self._fs.rmdir(self._path(path))

    def move(self, folder: str, target: str) -> None:
        # A bucket moves file by file. Cut short, this leaves a folder that reads as damaged, and is moved again.
        self._check_turn()
        files = self.list(folder)
        with _as_os_error():
            self._make_folder(target)
            for file in files:
                self._fs.cp_file(self._path(f"{folder}/{file}"), self._path(f"{target}/{file}"))
        for path in [*(f"{folder}/{file}" for file in files), folder]:
            self.remove(path)

    def _make_folder(self, folder: str) -> None:
        if fsspec.utils.get_protocol(self.location) in ("file", "sftp", "ssh", "smb"):  # a bucket has no folders
            self._fs.makedirs(self._path(folder), exist_ok=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        token, process = f"{this_process()} ({uuid.uuid4().hex[:8]})", os.getpid()
        self.put(HOLDER, lambda file: file.write_text(token))
        self._token = token
        try:
            yield
        finally:
            self._token = None
            with suppress(OSError):  # then the name stays behind, as after a kill
                if os.getpid() == process and self._holder() == token:
                    self.remove(HOLDER)

    def _holder(self) -> str | None:
        try:
            with _as_os_error():
                return str(self._fs.cat_file(self._path(HOLDER)).decode())
        except FileNotFoundError:
            return None

    def _check_turn(self) -> None:
        if self._token is not None and (holder := self._holder()) != self._token:
            raise ResumeError(
                f"{self.location} has been taken over by {holder or 'another job'}; this job must stop",
                page="directory-in-use",
            )

    def writer(self) -> str | None:
        """Names the job that is writing, if any. A killed job leaves its name, so a stale status counts as none."""
        holder = self._holder()
        try:
            return holder if holder is not None and self._seconds_idle() < _SILENCE else None
        except FileNotFoundError:  # the job has ended just now
            return None

    def _seconds_idle(self) -> float:
        files = [HOLDER, *{"resumable-status.json"}.intersection(self.list(""))]
        return time.time() - max(float(self._fs.modified(self._path(name)).timestamp()) for name in files)


@contextmanager
def _as_os_error() -> Iterator[Any]:
    """Each backend has errors of its own for a network that is down. An `OSError` is tried again."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
