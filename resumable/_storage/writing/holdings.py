"""What the newest checkpoints hold already, so that a save need not write it again."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from resumable._arrays import Bytes
from resumable._errors import Abandoned, Damaged, notify
from resumable._storage.directory.store import Store
from resumable._storage.format.draft import WORTH_SHARING, Entry
from resumable._storage.format.format import Manifest
from resumable._storage.format.tensor_files import Seal, TensorFile, checksum

#: A file is reused only if this fraction of its bytes is still needed. Else the needed arrays are written anew.
_LEAST_USE = 0.25
#: A save verifies the shared files if their total size is within these bytes plus this rate since the last check.
_CHECKED_BYTES, _CHECKED_RATE = 16 << 20, 10_000_000
#: Whatever their size, shared files are verified at least once in this many saves, unless the save is urgent.
MOST_UNCHECKED = 8


@dataclass(eq=False)
class Stored:
    """A file that a checkpoint has."""

    path: str
    seal: Seal
    checked_at: float = field(default_factory=time.monotonic)
    unchecked_uses: float = 0
    is_mended: bool = False


class Found(NamedTuple):
    file: Stored
    key: str


def name_of(seal: Seal) -> str:
    """A name derived from a file's hashes. Two files get the same name only if their bytes are the same."""
    return checksum(ascii((seal.checksum, sorted((seal.arrays or {}).items()))).encode())


class Holdings:
    """Finds stored arrays by hash. Only each series' newest checkpoint counts, since retention never deletes it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._series: dict[str, dict[str, Found]] = {}
        self._by_hash: dict[str, Found] = {}
        self._open: tuple[Stored, TensorFile] | None = None

    def __bool__(self) -> bool:
        return bool(self._by_hash)

    def __contains__(self, entry: Entry) -> bool:
        return entry.hash in self._by_hash

    def has(self, content: str) -> bool:
        """Whether the run's newest checkpoint has the array with this hash. A snapshot may go at any time."""
        return content in self._series.get("", ())

    def read(self, content: str) -> Bytes:
        """An array of the newest checkpoint, for a save that cannot link to it. Call `close` after that save."""
        if (found := self._series.get("", {}).get(content)) is not None:
            with suppress(Damaged):  # told below
                if self._open is None or self._open[0] is not found.file:
                    self._open = found.file, self._store.open(found.file.path, found.file.seal)
                if self._open[1].is_intact(found.key):
                    return self._open[1].array(found.key)
            self._forget(found.file)
        raise Abandoned("the stored start of this iteration is damaged or gone, so the next save waits for its end")

    def close(self) -> None:
        self._open = None

    def note(
        self, series: str, files: Mapping[str, Stored], places: Iterable[Iterable[str]], is_suspect: bool = False
    ) -> None:
        """Records a checkpoint as its series' newest. `places` are the files and the keys of this rank's arrays."""
        earlier = {name_of(it.seal): it for it in {found.file for found in self._by_hash.values()}}
        for file in files.values():
            if is_suspect:
                file.unchecked_uses = math.inf
            elif (known := earlier.get(name_of(file.seal))) is not None:
                file.checked_at, file.unchecked_uses = known.checked_at, known.unchecked_uses
        # A file of an earlier format is not shared: with no parity, one damaged byte could cost every checkpoint.
        hashes = ((files[file], key, files[file].seal.arrays) for file, key in places if files[file].seal.parity)
        self._series.pop(series, None)
        self._series[series] = {by_key[key]: Found(file, key) for file, key, by_key in hashes if by_key}
        self._by_hash = {name: found for held in self._series.values() for name, found in held.items()}

    def adopt(self, name: str, manifest: Manifest, rank: int, is_suspect: bool) -> None:
        """Records the checkpoint that the run resumes from, so that later saves can share its files."""
        files = {file: Stored(path, manifest.files[file]) for file, path in self._store.paths(name, manifest).items()}
        self.note("", files, (it[:2] for part in manifest.ranks[rank : rank + 1] for it in part.arrays), is_suspect)

    def unchanged(self, entries: Iterable[Entry]) -> dict[Entry, Found]:
        """The entries that are stored already, where one file holds enough of an object's bytes to be worth sharing."""
        found = {entry: self._by_hash[entry.hash] for entry in entries if self and entry in self}
        amounts: Counter[tuple[str, Stored]] = Counter()
        for entry, place in found.items():
            amounts[entry.file, place.file] += entry.array.nbytes
        return {entry: it for entry, it in found.items() if amounts[entry.file, it.file] >= WORTH_SHARING}

    def reusable(self, entries: Iterable[Entry]) -> dict[Entry, Found]:
        """The `unchanged` entries whose files are still needed enough to be worth keeping."""
        found = self.unchanged(entries)
        wanted: defaultdict[Stored, dict[str, int]] = defaultdict(dict)
        for entry, place in found.items():
            wanted[place.file][place.key] = entry.array.nbytes
        kept = {file for file, sizes in wanted.items() if sum(sizes.values()) >= _LEAST_USE * file.seal.size}
        return {entry: place for entry, place in found.items() if place.file in kept}

    def confirm(self, reused: Mapping[Entry, Found], is_urgent: bool) -> dict[Entry, Found]:
        """Checks and mends the files in `reused`, and returns it without the entries whose files cannot be mended."""
        supplies: dict[Stored, dict[str, Entry]] = {place.file: {} for place in reused.values()}
        for entry, place in reused.items():
            if not entry.array.is_only_stored:
                supplies[place.file][place.key] = entry
        total = sum(file.seal.size for file in supplies)
        sound = {file for file, supply in supplies.items() if self._is_sound(file, supply, total, is_urgent)}
        return {entry: place for entry, place in reused.items() if place.file in sound}

    def _is_sound(self, file: Stored, supply: Mapping[str, Entry], total: int, is_urgent: bool) -> bool:
        file.unchecked_uses += 1
        seconds = 0 if is_urgent else time.monotonic() - file.checked_at
        is_overdue = file.unchecked_uses >= (math.inf if is_urgent else MOST_UNCHECKED)
        try:
            if is_overdue or total <= _CHECKED_BYTES + _CHECKED_RATE * seconds:
                self._check(file, supply)
                file.checked_at, file.unchecked_uses = time.monotonic(), 0
            else:
                self._store.glance_at(file.path, file.seal)
        except Damaged as error:
            if self._mend_one_byte(file):
                return self._is_sound(file, supply, total, is_urgent)
            notify(f"{self._store}/{file.path}: {error}. This save writes its arrays anew, from the program's own.")
            self._forget(file)
            return False
        return True

    def _check(self, file: Stored, supply: Mapping[str, Entry]) -> None:
        damage = self._store.reread(file.path, file.seal)
        if patches := {start: supply[key].as_saved().bytes() for key, start in damage.items() if key in supply}:
            self._store.patch(file.path, patches)  # in place, which mends the older checkpoints too
            damage = self._store.reread(file.path, file.seal)
        if damage:
            raise Damaged("it does not match its checksum")
        if patches:
            notify(f"{self._store}/{file.path} was damaged, and has been mended from the program's own arrays")

    def _mend_one_byte(self, file: Stored) -> bool:
        """For damage that the program's arrays do not cover, as in a header. Older checkpoints need this file too."""
        if file.is_mended:  # a medium that does not keep the mended byte must not be tried for ever
            return False
        with suppress(Damaged):  # the file is missing or too large, which the caller reports
            file.is_mended = self._store.mend(file.path, file.seal)
        if file.is_mended:
            notify(f"{self._store}/{file.path} had a damaged byte, and has been mended")
        return file.is_mended

    def _forget(self, file: Stored) -> None:
        """Forgets a damaged file, so that a new file with the same bytes does not inherit its history of checks."""
        name = name_of(file.seal)
        lost = {it for it in {found.file for found in self._by_hash.values()} if name_of(it.seal) == name}
        for held in (self._by_hash, *self._series.values()):
            for content in [content for content, found in held.items() if found.file in lost]:
                del held[content]
