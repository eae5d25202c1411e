"""Lists, commits, reads and deletes the checkpoints of one run."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from resumable._arrays import Array, Bytes
from resumable._errors import Damaged, ResumeError, SaveError
from resumable._progress import Progress
from resumable._storage import format, tensor_files
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.format import MANIFEST
from resumable._storage.reader import Needs, read_checkpoint
from resumable._storage.tensor_files import Seal, TensorFile
from resumable._storage.volume import TEMPORARY, Disk, Volume, open_volume

SNAPSHOTS = "snapshots"
SET_ASIDE = "set-aside"
#: Each rank writes a series in here by itself, so these share no files.
LOG_ORIGINS = "log-origins"
#: Present while a folder is being written or deleted. It tells such a folder from one that lost its manifest.
INCOMPLETE = "incomplete"
ATTEMPTS = 4

_MARKER_TEXT = b"This is no checkpoint. Leave it to the run, as other checkpoints may need its files.\n"
_NUMBERED = re.compile(r"ckpt-(\d{8,18})")


def snapshot_series(name: str) -> str:
    return f"{SNAPSHOTS}/{format.escape(name)}"


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])


class Store:
    """The checkpoints under one directory or URL.

    A series is a folder of numbered checkpoints: the run's own (`""`), or one snapshot's. A checkpoint's
    name is its path from the root, such as `ckpt-00000012`. It exists if and only if its manifest does.

    A file that several checkpoints share is linked into each. Where that cannot be done, it stays in the folder in
    which it was written, for as long as any checkpoint names it.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.volume: Volume = open_volume(location)
        self._elsewhere: dict[str, set[str]] = {}  # by checkpoint, from the manifests that have been read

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

    def _file(self, name: str, file: str) -> Bytes:
        try:
            return self.volume.read(f"{name}/{file}".lstrip("/"))
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None

    def manifest(self, name: str) -> format.Manifest:
        return format.read_manifest(self._file(name, MANIFEST))

    def paths(self, name: str, manifest: format.Manifest) -> dict[str, str]:
        """Where each file of a checkpoint lies."""
        own = set(self.volume.list(name)) if manifest.elsewhere else set()
        away = {file: path for file, path in manifest.elsewhere.items() if file not in own}
        return {file: away.get(file, f"{name}/{file}".lstrip("/")) for file in manifest.files}

    def reader(self, name: str, manifest: format.Manifest) -> Callable[[str], Bytes]:
        """Reads a checkpoint's files by their names, wherever they lie."""
        paths = self.paths(name, manifest)

        def read(file: str) -> Bytes:
            if paths[file] != manifest.elsewhere.get(file):
                return self._file(name, file)
            try:
                return self._run_of(name, manifest).read(paths[file])
            except FileNotFoundError:
                raise Damaged(
                    f"{file} is missing. It is the file {paths[file]} of its run; to take a checkpoint out of a "
                    "run, use `resumable copy`"
                ) from None

        return read

    def _run_of(self, name: str, manifest: format.Manifest) -> Volume:
        """This store may have been opened on a snapshot's folder, or on one checkpoint's."""
        is_snapshot = not manifest.ranks[0].record.loops
        if "/" in name or (name and not is_snapshot):
            return self.volume
        series = f"{SET_ASIDE}|{SNAPSHOTS}/[^/]+" if is_snapshot else SET_ASIDE
        folder = f"{self}/{name}".replace(os.sep, "/").rstrip("/")
        return open_volume(re.sub(rf"(/({series}))?/[^/]*$", "", folder, count=1))

    def read(self, name: str, needs: Needs | None = None) -> Checkpoint:
        """A checkpoint, with every checksum verified. Raises `ResumeError` if it is damaged or too new."""
        try:
            manifest = self.manifest(name)
            return read_checkpoint(name, manifest, self.reader(name, manifest), needs)
        except ResumeError as error:
            raise type(error)(f"{f'{self}/{name}'.rstrip('/')}: {error}") from error

    def newest(
        self, series: str = "", read: Callable[[str], Checkpoint] | None = None, names: list[str] | None = None
    ) -> tuple[Checkpoint | None, dict[str, str]]:
        """The newest whole checkpoint, and what is wrong with each newer one. An error if all are damaged."""
        damaged: dict[str, str] = {}
        for name in reversed(self.names(series) if names is None else names):
            try:
                return (read or self.read)(name), damaged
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
        self.put(f"{name}/{INCOMPLETE}", _MARKER_TEXT)
        return name

    def write(self, name: str, file: str, arrays: Mapping[str, Array], hashes: Mapping[str, str] | None) -> Seal:
        """Add a durable file to a checkpoint that was begun."""
        seals: list[Seal] = []

        def write(path: Path) -> None:
            seals.append(tensor_files.write_arrays(arrays, path, hashes))

        self._retry(f"{name}/{file}", lambda: self.volume.put(f"{name}/{file}", write))
        return seals[-1]

    def borrow(self, name: str, paths: Mapping[str, str]) -> dict[str, str]:
        """Add other checkpoints' files to one that was begun. Returns those that have to stay elsewhere."""
        linked = self.volume.link(name, paths) if isinstance(self.volume, Disk) else set()
        return {file: path for file, path in paths.items() if file not in linked}

    def glance_at(self, path: str, seal: Seal) -> None:
        """Raise `Damaged` for what can be seen without reading a file's arrays."""
        folder, _, file = path.rpartition("/")
        if isinstance(self.volume, Disk):
            TensorFile(file, self._file(folder, file), seal)
        elif file not in self.volume.list(folder):
            raise Damaged(f"{file} is missing")

    def reread(self, path: str, seal: Seal) -> dict[str, int]:
        """From the medium, not from its cache. Returns the keys of the damaged arrays, and where they begin."""
        folder, _, file = path.rpartition("/")
        uncache = self.volume.uncache if isinstance(self.volume, Disk) else lambda path: None
        uncache(path)
        damage = TensorFile(file, self._file(folder, file), seal).damage()
        uncache(path)
        return damage

    def patch(self, path: str, pieces: Mapping[int, Bytes]) -> None:
        if isinstance(volume := self.volume, Disk):
            self._retry(path, lambda: volume.patch(path, pieces))
            return
        data = volume.read(path)
        for offset, piece in pieces.items():
            data[offset : offset + piece.nbytes] = piece
        self.put(path, data.data)

    def commit(self, name: str, progress: list[Progress], parts: list[dict[str, Any]]) -> None:
        """Make a checkpoint exist. `parts` holds what each rank wrote."""
        head: dict[str, Any] = {"created": time.time(), "progress": [loop.to_dict() for loop in progress]}
        for key in ("files", "elsewhere"):
            head[key] = {file: it for part in parts for file, it in part[key].items()}
        self.put(f"{name}/{MANIFEST}", format.write_manifest(head, parts))
        self._elsewhere[name] = set(head["elsewhere"].values())
        self._remove(f"{name}/{INCOMPLETE}")

    def _all_series(self) -> list[str]:
        return ["", *(f"{SNAPSHOTS}/{name}" for name in self.volume.list(SNAPSHOTS))]

    def _needed_by(self, name: str) -> set[str]:
        """The paths of the files that a checkpoint has in other folders."""
        if name not in self._elsewhere and MANIFEST in self.volume.list(name):
            with suppress(Damaged):  # then it is past helping, and its reader will say so
                self._elsewhere[name] = set(self.manifest(name).elsewhere.values())
        return self._elsewhere.get(name, set())

    def _needed_from(self, name: str) -> set[str]:
        """The files in a folder that other checkpoints need."""
        others = [folder for series in self._all_series() for folder in self._folders(series)]
        others += [f"{SET_ASIDE}/{folder}" for folder in self.volume.list(SET_ASIDE)]
        paths = (path.rpartition("/") for other in others for path in self._needed_by(other))
        return {file for folder, _, file in paths if folder == name}

    def delete(self, name: str) -> None:
        """Remove what the library wrote into a checkpoint's folder, and the folder if that was all.

        A file that another checkpoint needs stays until that one is deleted.
        """
        self._elsewhere.clear()  # another process may have written the run since
        self._delete(name)

    def _delete(self, name: str) -> None:
        files = self.volume.list(name)
        ours: Iterable[str] = filter(_is_data, files) if INCOMPLETE in files else ()
        lenders = {path.rpartition("/")[0] for path in self._needed_by(name)}
        if MANIFEST in files:
            ours = self.manifest(name).files
        self._clear(name, {MANIFEST, *ours, *(file for file in files if file.startswith(TEMPORARY))} & set(files))
        for folder in filter(self._is_leftover, lenders):
            self._delete(folder)

    def _clear(self, name: str, ours: set[str]) -> None:
        """Remove these files, unless they are needed. Any others are set aside."""
        needed, strangers = self._needed_from(name), set(self.volume.list(name)) - ours - {INCOMPLETE}
        if needed and (mistakable := sorted(filter(_is_data, strangers))):  # later they would pass for ours
            ours |= self._copy_out(name, mistakable, self._free_name(name, f"{len(mistakable)}-other-files"))
        if MANIFEST in ours or (ours and INCOMPLETE not in self.volume.list(name)):
            self.put(f"{name}/{INCOMPLETE}", _MARKER_TEXT)
        self._elsewhere.pop(name, None)
        for file in sorted(ours - needed, key=lambda file: file != MANIFEST):
            self._remove(f"{name}/{file}")
        if needed:
            return
        if strangers:
            self._remove(f"{self.set_aside(name, f'{len(strangers)}-other-files')}/{INCOMPLETE}")
        else:
            self._remove(f"{name}/{INCOMPLETE}")
            self._remove(name)

    def prune(self, series: str, keep: int) -> None:
        for name in self.names(series)[:-keep]:
            try:
                self._delete(name)
            except Damaged:
                self.set_aside(name, "damaged")

    def clear_leftovers(self, series: Iterable[str] = ()) -> None:
        """Remove what a killed writer left, by default in the run's own series and the snapshots'."""
        for name in (folder for it in series or self._all_series() for folder in self._folders(it)):
            if self._is_leftover(name):
                self._delete(name)
                continue
            for file in {INCOMPLETE, f"{TEMPORARY}-{INCOMPLETE}"}.intersection(self.volume.list(name)):
                self._remove(f"{name}/{file}")

    def set_aside(self, name: str, reason: str) -> str:
        """Move a checkpoint out of its series, and say where to."""
        target = self._free_name(name, reason)
        if self._needed_from(name):
            files = sorted(set(self.volume.list(name)) - {INCOMPLETE}, key=lambda file: file == MANIFEST)
            self._clear(name, self._copy_out(name, files, target))
        else:
            self._retry(name, lambda: self.volume.move(name, target))
            self._elsewhere.pop(name, None)
        return target

    def _free_name(self, name: str, reason: str) -> str:
        stem, taken = f"{name.replace('/', '-')}-{reason}", self.volume.list(SET_ASIDE)
        free = next(n for n in [stem, *(f"{stem}-{k}" for k in range(2, len(taken) + 3))] if n not in taken)
        return f"{SET_ASIDE}/{free}"

    def _copy_out(self, name: str, files: list[str], target: str) -> set[str]:
        """Returns those that were plain files."""
        copied = set()
        for file in (file for file in files if not self.volume.list(f"{name}/{file}")):
            with suppress(Damaged):  # a link stays where it is
                self.put(f"{target}/{file}", self._file(name, file).data)
                copied.add(file)
        return copied

    def put(self, path: str, data: bytes | memoryview, durable: bool = True) -> None:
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
