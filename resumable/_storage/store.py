"""Lists, commits, reads and deletes the checkpoints of one run."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from resumable._arrays import Array
from resumable._errors import Damaged, ResumeError, SaveError
from resumable._progress import Progress
from resumable._storage import format
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.format import MANIFEST
from resumable._storage.volume import TEMPORARY, Volume, map_file, open_volume

SNAPSHOTS = "snapshots"
SET_ASIDE = "set-aside"
#: Present while a folder is being written or deleted. It tells such a folder from one that lost its manifest.
INCOMPLETE = "incomplete"
ATTEMPTS = 4

_NUMBERED = re.compile(r"ckpt-(\d{8,18})")


def snapshot_series(name: str) -> str:
    return f"{SNAPSHOTS}/{format.escape(name)}"


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])


class Store:
    """The checkpoints under one directory or URL.

    A series is a folder of numbered checkpoints: the run's own (`""`), or one snapshot's. A checkpoint's
    name is its path from the root, such as `ckpt-00000012`. It exists if and only if its manifest does.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.volume: Volume = open_volume(location)

    def __str__(self) -> str:
        return self.volume.location

    def _folders(self, series: str) -> list[str]:
        names = sorted(filter(_NUMBERED.fullmatch, self.volume.list(series)), key=_number)
        return [f"{series}/{name}".lstrip("/") for name in names]

    def _is_leftover(self, name: str) -> bool:
        files = self.volume.list(name)
        return MANIFEST not in files and (INCOMPLETE in files or not any(map(_is_data, files)))

    def names(self, series: str = "") -> list[str]:
        """The checkpoints of a series, oldest first. Damaged ones are among them."""
        return [name for name in self._folders(series) if not self._is_leftover(name)]

    def snapshots(self) -> list[str]:
        """The newest checkpoint of each snapshot."""
        found = (self.names(f"{SNAPSHOTS}/{name}") for name in sorted(self.volume.list(SNAPSHOTS)))
        return [names[-1] for names in found if names]

    def _file(self, name: str, file: str) -> Any:
        try:
            return self.volume.read(f"{name}/{file}".lstrip("/"))
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None

    def manifest(self, name: str) -> format.Manifest:
        return format.read_manifest(self._file(name, MANIFEST))

    def read(self, name: str) -> Checkpoint:
        """A checkpoint, with every checksum verified. Raises `ResumeError` if it is damaged or too new."""
        try:
            return format.read_checkpoint(name, self.manifest(name), lambda file: self._file(name, file))
        except ResumeError as error:
            raise type(error)(f"{f'{self}/{name}'.rstrip('/')}: {error}") from error

    def newest(self, series: str = "") -> tuple[Checkpoint | None, dict[str, str]]:
        """The newest whole checkpoint, and what is wrong with each newer one. An error if all are damaged."""
        damaged: dict[str, str] = {}
        for name in reversed(self.names(series)):
            try:
                return self.read(name), damaged
            except Damaged as error:
                damaged[name] = str(error)
        if damaged:
            raise Damaged(
                f"no checkpoint is whole ({'; '.join(damaged.values())}). "
                "Put back a copy, or move the directory away to start afresh."
            )
        return None, {}

    def begin(self, series: str = "") -> str:
        """Name a new checkpoint and mark its folder as being written."""
        folders = self._folders(series)
        name = f"{series}/ckpt-{_number(folders[-1]) + 1 if folders else 1:08d}".lstrip("/")
        self.put(f"{name}/{INCOMPLETE}", b"")
        return name

    def write(self, name: str, file: str, arrays: dict[str, Array]) -> list[Any]:
        """Add a durable file to a checkpoint that was begun. Returns its size and checksum."""
        seal: list[Any] = []

        def write(path: Path) -> None:
            format.write_arrays(arrays, path)
            data = map_file(path)
            seal[:] = data.nbytes, format.checksum(data)

        self._retry(f"{name}/{file}", lambda: self.volume.put(f"{name}/{file}", write))
        return seal

    def commit(self, name: str, progress: list[Progress], parts: list[dict[str, Any]]) -> None:
        """Make a checkpoint exist. `parts` holds what each rank wrote."""
        files = {file: seal for part in parts for file, seal in part["files"].items()}
        head = {"created": time.time(), "progress": [loop.to_dict() for loop in progress], "files": files}
        self.put(f"{name}/{MANIFEST}", format.write_manifest(head, parts))
        self._remove(f"{name}/{INCOMPLETE}")

    def delete(self, name: str) -> None:
        """Remove what the library wrote into a checkpoint's folder, and the folder if that was all."""
        files = self.volume.list(name)
        ours: Iterable[str] = filter(_is_data, files)
        if MANIFEST in files:
            ours = self.manifest(name).files
            self.put(f"{name}/{INCOMPLETE}", b"")
        elif INCOMPLETE not in files:
            ours = ()
        for file in [MANIFEST, *ours, *(file for file in files if file.startswith(TEMPORARY))]:
            self._remove(f"{name}/{file}")
        if strangers := set(self.volume.list(name)) - {INCOMPLETE}:
            self.set_aside(name, f"{len(strangers)}-other-files", keep_marker=False)
        else:
            self._remove(f"{name}/{INCOMPLETE}")
            self._remove(name)

    def prune(self, series: str, keep: int) -> None:
        for name in self.names(series)[:-keep]:
            try:
                self.delete(name)
            except Damaged:
                self.set_aside(name, "damaged")

    def clear_leftovers(self) -> None:
        """Remove what a killed writer left."""
        for series in ["", *(f"{SNAPSHOTS}/{name}" for name in self.volume.list(SNAPSHOTS))]:
            for name in self._folders(series):
                if self._is_leftover(name):
                    self.delete(name)
                for file in self.volume.list(name):
                    if file in (INCOMPLETE, f"{TEMPORARY}-{INCOMPLETE}"):
                        self._remove(f"{name}/{file}")

    def set_aside(self, name: str, reason: str, keep_marker: bool = True) -> str:
        """Move a checkpoint out of its series, and say where to."""
        stem, taken = f"{name.replace('/', '-')}-{reason}", self.volume.list(SET_ASIDE)
        free = next(n for n in [stem, *(f"{stem}-{k}" for k in range(2, len(taken) + 3))] if n not in taken)
        self._retry(name, lambda: self.volume.move(name, f"{SET_ASIDE}/{free}"))
        if not keep_marker:
            self._remove(f"{SET_ASIDE}/{free}/{INCOMPLETE}")
        return f"{SET_ASIDE}/{free}"

    def put(self, path: str, data: bytes, durable: bool = True) -> None:
        def write(file: Path) -> None:
            file.write_bytes(data)

        self._retry(path, lambda: self.volume.put(path, write, durable))

    def _remove(self, path: str) -> None:
        self._retry(path, lambda: self.volume.remove(path))

    def _retry(self, path: str, action: Callable[[], None]) -> None:
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=0.1, exp_base=4),
            reraise=True,
        )
        try:
            retrying(action)
        except OSError as error:
            raise SaveError(
                f"could not write {self}/{path} in {ATTEMPTS} attempts: {error}. Older checkpoints are intact."
            ) from error


def _is_data(file: str) -> bool:
    return file.endswith(".safetensors") and not file.startswith(TEMPORARY)
