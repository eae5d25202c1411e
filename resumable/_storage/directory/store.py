"""Lists, commits, reads and deletes the checkpoints of one run."""

from __future__ import annotations

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from resumable._arrays import PAGE, Array, Bytes
from resumable._errors import Damaged, ResumeError
from resumable._progress import Progress
from resumable._storage.directory import ownership
from resumable._storage.directory.ownership import (
    EARLIER_INCOMPLETE,
    INCOMPLETE,
    MARKER_TEXT,
    NUMBERED,
    PREFIX,
    PUT_ASIDE,
    is_data,
    is_temporary,
)
from resumable._storage.directory.volume import TEMPORARY, Disk, Volume, open_volume
from resumable._storage.format import format, tensor_files
from resumable._storage.format.format import MANIFEST
from resumable._storage.format.tensor_files import Seal, TensorFile
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._storage.reading.reader import Needs, Opener, read_checkpoint
from resumable._system.collector import collector_paused
from resumable._system.retry import PAUSES, retrying

SNAPSHOTS = "snapshots"
SET_ASIDE = "set-aside"
#: Up to format 2, each rank kept here what its logs held as the loops began.
LOG_ORIGINS = "log-origins"
#: A copy of the checkpoint from which the run took some objects as it began.
START_FROM, _EARLIER_START_FROM = f"{PREFIX}start-from", "start-from"
#: The file in that copy which names the objects.
ONLY = "only.json"


def snapshot_series(name: str) -> str:
    return f"{SNAPSHOTS}/{format.escape(name)}"


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])


class Summary(NamedTuple):
    """What retention must know of a checkpoint."""

    elsewhere: Collection[str] = ()  # the paths of its files in other folders
    is_finite: bool = False
    is_exact: bool = False


class Store:
    """The checkpoints under one directory or URL.

    A series is a folder of numbered checkpoints: the run's own (`""`), or one snapshot's. A checkpoint's
    name is its path from the root, such as `ckpt-00000012`. It exists if and only if its manifest does.

    A file that several checkpoints share is linked into each. Where that cannot be done, it stays in the folder in
    which it was written, for as long as any checkpoint names it.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.volume: Volume = open_volume(location)
        self._summaries: dict[str, Summary] = {}  # by checkpoint, since a manifest may be large
        #: By checkpoint, the files in which a damaged byte was put right as they were read. On the volume it stays.
        self.mended: defaultdict[str, set[str]] = defaultdict(set)

    def __str__(self) -> str:
        return self.volume.location

    def listing(self, folder: str) -> list[str]:
        return retrying(lambda: self.volume.list(folder), PAUSES[:2])

    def _peek(self, name: str) -> ownership.Peek:
        def peek(file: str) -> bytes:
            with suppress(Damaged):  # what is missing or no plain file proves nothing
                return self.file(name, file, 2 * format.MAX_MANIFEST_BYTES)[:PAGE].tobytes()
            return b""

        return peek

    def _markers(self, name: str, files: Collection[str]) -> set[str]:
        return ownership.markers(files, self._peek(name))

    def _is_ours(self, name: str, files: Collection[str]) -> bool:
        if not files:  # a folder is empty as it is made or removed. A user's plain file lists as empty too
            return isinstance(self.volume, Disk) and self.volume.is_folder(name)
        return ownership.is_ours(files, self._peek(name))

    def _contents(self, series: str) -> dict[str, list[str]]:
        numbered = sorted(filter(NUMBERED.fullmatch, self.listing(series)), key=_number)
        found = {name: self.listing(name) for name in (f"{series}/{it}".lstrip("/") for it in numbered)}
        return {name: files for name, files in found.items() if self._is_ours(name, files)}

    def folders(self, series: str) -> list[str]:
        """The numbered folders that the library made in a series, oldest first, whether or not they are checkpoints."""
        return list(self._contents(series))

    def _is_leftover(self, name: str, files: Collection[str]) -> bool:
        return MANIFEST not in files and (bool(self._markers(name, files)) or not any(map(is_data, files)))

    def names(self, series: str = "") -> list[str]:
        """The checkpoints of a series, oldest first. Damaged ones are among them."""
        return [name for name, files in self._contents(series).items() if not self._is_leftover(name, files)]

    def put_aside(self) -> list[str]:
        """The checkpoints that have been set aside one by one."""
        return [f"{SET_ASIDE}/{name}" for name in self.listing(SET_ASIDE) if PUT_ASIDE.fullmatch(name)]

    def start_from(self) -> str:
        """The folder for the copy of the checkpoint from which the run took some objects."""
        is_earlier = {ONLY, MANIFEST} <= set(self.listing(_EARLIER_START_FROM))
        return _EARLIER_START_FROM if is_earlier else START_FROM

    def snapshots(self) -> list[str]:
        """The newest checkpoint of each snapshot."""
        found = (self.names(f"{SNAPSHOTS}/{name}") for name in sorted(self.listing(SNAPSHOTS)))
        return [names[-1] for names in found if names]

    def file(self, name: str, file: str, most_bytes: float) -> Bytes:
        try:
            return _read(self.volume, f"{name}/{file}".lstrip("/"), most_bytes)
        except _Missing:
            raise Damaged(f"{file} is missing") from None

    @collector_paused()
    def manifest(self, name: str) -> format.Manifest:
        return format.read_manifest(self.manifest_text(name))

    def manifest_text(self, name: str) -> bytes:
        data = self.file(name, MANIFEST, 2 * format.MAX_MANIFEST_BYTES)
        return format.manifest_text(data, lambda file: self.mended[name].add(file))

    def what_was_mended(self, name: str) -> str | None:
        files = " and of ".join(sorted(self.mended.get(name, ())))
        return f"one byte of {files} is damaged, and is put right on reading" if files else None

    def summary(self, name: str) -> Summary:
        if name not in self._summaries and MANIFEST in self.listing(name):
            with suppress(Damaged):  # a damaged checkpoint gets the default summary; reading it reports the damage
                manifest = self.manifest(name)
                is_exact = not any(rank.record.lost for rank in manifest.ranks)
                self._summaries[name] = Summary(set(manifest.elsewhere.values()), not manifest.non_finite, is_exact)
        return self._summaries.get(name, Summary())

    def refuse_if_emptied(self) -> None:
        """Raises `Damaged` if only empty checkpoint folders are left, and no killed writer's marker explains them."""
        emptied = [name for name in self.folders("") if not self.listing(name)]
        if emptied and not self.names() and not {INCOMPLETE, EARLIER_INCOMPLETE}.intersection(self.listing("")):
            raise Damaged(
                f"{self} has had checkpoints, but their files are gone ({', '.join(emptied)}), as after a purge of "
                "scratch space. Put back a copy, or move the directory away to start afresh."
            )

    def paths(self, name: str, manifest: format.Manifest) -> dict[str, str]:
        """Where each file of a checkpoint lies."""
        own = set(self.listing(name)) if manifest.elsewhere else set()
        away = {file: path for file, path in manifest.elsewhere.items() if file not in own}
        return {file: away.get(file, f"{name}/{file}".lstrip("/")) for file in manifest.files}

    def opener(self, name: str, manifest: format.Manifest) -> Opener:
        """Opens a checkpoint's files by their names, wherever they lie."""
        paths = self.paths(name, manifest)

        def read(file: str) -> Bytes:
            if paths[file] != manifest.elsewhere.get(file):
                return self.file(name, file, manifest.files[file].size)
            try:
                return _read(self._run_of(name, manifest), paths[file], manifest.files[file].size)
            except _Missing:
                raise Damaged(
                    f"{file} is missing. It is the file {paths[file]} of its run; to take a checkpoint out of a "
                    "run, use `resumable copy`"
                ) from None

        def open_file(file: str, keys: Collection[str] | None) -> TensorFile:
            seal = manifest.files[file]
            return tensor_files.open_mending(file, read(file), seal, keys, self.mended[name].add)

        return open_file

    def _run_of(self, name: str, manifest: format.Manifest) -> Volume:
        """The volume at the root of the run. This store may be on a snapshot's folder, or on one checkpoint's."""
        is_snapshot = not manifest.ranks[0].record.loops
        if "/" in name or (name and not is_snapshot):
            return self.volume
        series = f"{SET_ASIDE}|{SNAPSHOTS}/[^/]+" if is_snapshot else SET_ASIDE
        folder = f"{self}/{name}".replace(os.sep, "/").rstrip("/")
        return open_volume(re.sub(rf"(/({series}))?/[^/]*$", "", folder, count=1))

    @collector_paused()
    def read(self, name: str, needs: Needs | None = None) -> Checkpoint:
        """A checkpoint, with every checksum verified. Raises `ResumeError` if it is damaged or too new."""
        self.mended.pop(name, None)
        try:
            manifest = self.manifest(name)
            return read_checkpoint(name, manifest, self.opener(name, manifest), needs)
        except ResumeError as error:
            raise type(error)(f"{f'{self}/{name}'.rstrip('/')}: {error}", page=error.page) from error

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
        if isinstance(self.volume, Disk):
            self.volume.claim.renew()
        if not series and not self.names():  # the first folder is briefly empty, and must not look purged
            self.put(INCOMPLETE, b"")
        folders, taken = self.folders(series), self.listing(series)
        numbers = count(_number(folders[-1]) + 1 if folders else 1)
        free = next(folder for number in numbers if (folder := f"ckpt-{number:08d}") not in taken)
        name = f"{series}/{free}".lstrip("/")
        self.put(f"{name}/{INCOMPLETE}", MARKER_TEXT)
        return name

    def write(self, name: str, file: str, arrays: Mapping[str, Array], hashes: Mapping[str, str] | None) -> Seal:
        """Add a durable file to a checkpoint that was begun."""
        seals: list[Seal] = []

        def write(path: Path) -> None:
            seals.append(tensor_files.write_arrays(arrays, path, hashes))

        self.volume.put(f"{name}/{file}", write)
        return seals[-1]

    def borrow(self, name: str, paths: Mapping[str, str]) -> dict[str, str]:
        """Add other checkpoints' files to one that was begun. Returns those that have to stay elsewhere."""
        linked = self.volume.link(name, paths) if isinstance(self.volume, Disk) else set()
        return {file: path for file, path in paths.items() if file not in linked}

    def open(self, path: str, seal: Seal) -> TensorFile:
        folder, _, file = path.rpartition("/")
        return tensor_files.open_mending(file, self.file(folder, file, seal.size), seal, None, self.mended[folder].add)

    def glance_at(self, path: str, seal: Seal) -> None:
        """Raise `Damaged` for what can be seen without reading a file's arrays."""
        folder, _, file = path.rpartition("/")
        if isinstance(self.volume, Disk):
            TensorFile(file, self.file(folder, file, seal.size), seal)
        elif file not in self.listing(folder):
            raise Damaged(f"{file} is missing")

    def reread(self, path: str, seal: Seal) -> dict[str, int]:
        """Verifies a file on the disk, past the page cache. Returns the offset of each damaged array, by its key."""
        folder, _, file = path.rpartition("/")
        uncache = self.volume.uncache if isinstance(self.volume, Disk) else lambda path: None
        uncache(path)
        damage = TensorFile(file, self.file(folder, file, seal.size), seal).damage()
        uncache(path)
        return damage

    def mend(self, path: str, seal: Seal) -> bool:
        """Puts one damaged byte of a file right, on the volume. Returns whether there was just one."""
        folder, _, file = path.rpartition("/")
        data = self.file(folder, file, seal.size)
        offset = tensor_files.mend(data, seal)
        if offset is not None:
            self.patch(path, {offset: data[offset : offset + 1]})
        return offset is not None

    def patch(self, path: str, pieces: Mapping[int, Bytes]) -> None:
        if isinstance(volume := self.volume, Disk):
            volume.patch(path, pieces)
            return
        data = volume.read(path)
        for offset, piece in pieces.items():
            data[offset : offset + piece.nbytes] = piece
        self.put(path, data.data)

    def commit(self, name: str, progress: list[Progress], parts: list[dict[str, Any]]) -> None:
        """Make a checkpoint exist. `parts` holds what each rank wrote."""
        head: dict[str, Any] = {"created": time.time(), "progress": [loop.to_dict() for loop in progress]}
        for key in ("files", "elsewhere", "non_finite"):
            head[key] = {file: it for part in parts for file, it in part[key].items()}
        self.put(f"{name}/{MANIFEST}", format.write_manifest(head, parts))
        is_exact = all(part["is_exact"] for part in parts)
        self._summaries[name] = Summary(set(head["elsewhere"].values()), not head["non_finite"], is_exact)
        for marker in [f"{name}/{INCOMPLETE}", *[INCOMPLETE] * ("/" not in name)]:
            self.volume.remove(marker)

    def _all_series(self) -> list[str]:
        return ["", *(f"{SNAPSHOTS}/{name}" for name in self.listing(SNAPSHOTS))]

    def _needed_from(self, name: str) -> set[str]:
        """The files in a folder that other checkpoints need."""
        others = [folder for series in self._all_series() for folder in self.folders(series)]
        others += self.put_aside()
        paths = (path.rpartition("/") for other in others for path in self.summary(other).elsewhere)
        return {file for folder, _, file in paths if folder == name}

    def delete(self, name: str) -> None:
        """Remove what the library wrote into a checkpoint's folder, and the folder if that was all.

        A file that another checkpoint needs stays until that one is deleted.
        """
        self._summaries.clear()  # another process may have written the run since
        self._delete(name)

    def _delete(self, name: str) -> None:
        files = self.listing(name)
        lenders = {path.rpartition("/")[0] for path in self.summary(name).elsewhere}
        ours = set(self.manifest(name).files) if MANIFEST in files else self._marked_files(name, files)
        self._clear(name, {MANIFEST, *ours, *filter(is_temporary, files)} & set(files))
        for folder in lenders:
            if self._is_leftover(folder, left := self.listing(folder)) and self._is_ours(folder, left):
                self._delete(folder)

    def _marked_files(self, name: str, files: list[str]) -> set[str]:
        """The library's files in a folder that has no manifest."""
        markers = self._markers(name, files)
        text = self.file(name, INCOMPLETE, math.inf).tobytes() if INCOMPLETE in markers else b""
        named = text.decode(errors="replace").splitlines()[1:]
        return set(named or filter(is_data, files)) if markers else set()

    def _clear(self, name: str, ours: set[str]) -> None:
        """Remove these files, unless they are needed. Any others stay, and then so does the folder."""
        needed, files = self._needed_from(name), self.listing(name)
        markers = self._markers(name, files)
        if needed or any(map(is_data, set(files) - ours)):
            text = MARKER_TEXT + "".join(f"{file}\n" for file in sorted(ours)).encode()
        else:
            text = b""  # an empty marker fits on a full disk
        if MANIFEST in ours or (ours and not markers):
            self.put(f"{name}/{INCOMPLETE}", text)
        self._summaries.pop(name, None)
        for file in sorted(ours - needed, key=lambda file: file != MANIFEST):
            self.volume.remove(f"{name}/{file}")
        if needed:
            return
        for marker in sorted(markers | {INCOMPLETE}):
            self.volume.remove(f"{name}/{marker}")
        self.volume.remove(name)

    def discard(self, name: str) -> None:
        """Deletes a checkpoint. A damaged one is set aside, since its own files cannot be told from other people's."""
        try:
            self._delete(name)
        except Damaged:
            self.set_aside(name, "damaged")

    def clear_leftovers(self, series: Iterable[str] = ()) -> None:
        """Remove what a killed writer left, by default in the run's own series and the snapshots'."""
        if not series and INCOMPLETE in self.listing("") and self.names():
            self.volume.remove(INCOMPLETE)
        for name, files in (pair for it in series or self._all_series() for pair in self._contents(it).items()):
            if self._is_leftover(name, files):
                self._delete(name)
                continue
            for file in {*self._markers(name, files), f"{TEMPORARY}-{INCOMPLETE}"}.intersection(files):
                self.volume.remove(f"{name}/{file}")

    def set_aside(self, name: str, reason: str) -> str:
        """Move a checkpoint out of its series, and say where to."""
        target = self._free_name(name, reason)
        if self._needed_from(name):
            files = sorted(set(self.listing(name)) - {INCOMPLETE}, key=lambda file: file == MANIFEST)
            self._clear(name, self._copy_out(name, files, target))
        else:
            self.volume.move(name, target)
            self._summaries.pop(name, None)
        return target

    def _free_name(self, name: str, reason: str) -> str:
        stem, taken = f"{name.replace('/', '-')}-{reason}", self.listing(SET_ASIDE)
        free = next(n for n in [stem, *(f"{stem}-{k}" for k in range(2, len(taken) + 3))] if n not in taken)
        return f"{SET_ASIDE}/{free}"

    def _copy_out(self, name: str, files: list[str], target: str) -> set[str]:
        """Copies files from a checkpoint's folder to `target`. Returns those copied; folders and links are skipped."""
        copied = set()
        for file in (file for file in files if not self.listing(f"{name}/{file}")):
            with suppress(Damaged):  # a link stays where it is
                self.put(f"{target}/{file}", self.file(name, file, math.inf).data)
                copied.add(file)
        return copied

    def put(self, path: str, data: bytes | memoryview, durable: bool = True) -> None:
        self.volume.put(path, lambda file: file.write_bytes(data), durable)


class _Missing(Exception):
    """A file is missing. This is not an `OSError`, so that `retrying` does not try again."""


def _read(volume: Volume, path: str, most_bytes: float) -> Bytes:
    def read() -> Bytes:
        try:
            if hasattr(volume, "size") and (size := volume.size(path)) > max(most_bytes, PAGE):
                raise Damaged(f"{path.rpartition('/')[2]} has {size} bytes, which is more than {most_bytes}")
            return volume.read(path)
        except FileNotFoundError:
            raise _Missing from None

    return retrying(read, PAUSES[:2])
