"""Decides which file each array of a save is in: a new one, or one that an earlier checkpoint wrote."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from resumable._storage.format import tensor_files
from resumable._storage.format.draft import REST, WORTH_SHARING, Entry
from resumable._storage.format.tensor_files import checksum, header_of, header_room
from resumable._storage.writing.holdings import Found, Stored, name_of


class Placement:
    """Assigns entries to files. A file has its object's plain name only if it holds all of that object.

    Of the `entries`, those in `reused` stay where they are. Others that are `unchanged` get a file apart, which later
    saves can share without keeping anything else alive.
    """

    def __init__(
        self, entries: list[Entry], reused: Mapping[Entry, Found], unchanged: Collection[Entry], rank: int
    ) -> None:
        self._suffix = f"@{rank}.safetensors" if rank else ".safetensors"
        #: By file name: what is to be written, by key; and what is there already.
        self.fresh: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        self.borrowed: dict[str, Stored] = {}
        #: The file name and the key of each entry.
        self.places: dict[Entry, list[str]] = {}
        self._header_bytes: Counter[str] = Counter()
        self._names: dict[Stored, str] = {}
        groups: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            groups[entry.file].append(entry)
        rest = groups.pop(REST, [])
        for stem, group in groups.items():
            self._add_object(stem, group, reused, unchanged)
        self._add_rest(rest, reused, unchanged)

    def _add_object(
        self, stem: str, group: list[Entry], reused: Mapping[Entry, Found], unchanged: Collection[Entry]
    ) -> None:
        if group[0] in reused and _is_all_of(file := reused[group[0]].file, group):
            self.borrowed[name := stem + self._suffix] = file
            self._names.setdefault(file, name)
            self.places |= {entry: [name, entry.key] for entry in group}
            return
        is_whole = not any(entry in reused for entry in group) and len({entry in unchanged for entry in group}) == 1
        for entry in group:
            if entry in reused:
                self._borrow(entry, reused[entry])
            else:
                self._write(entry, stem if is_whole else f"{stem}@{'unchanged' if entry in unchanged else 'changed'}")

    def _add_rest(self, rest: list[Entry], reused: Mapping[Entry, Found], unchanged: Collection[Entry]) -> None:
        """Places the arrays that no object has. One that equals an object's, as a replay's copy may, is stored once."""
        placed = {entry.hash: place for entry, place in self.places.items()}
        for entry in rest:
            if entry.hash in placed and entry.array.nbytes >= WORTH_SHARING:
                self.places[entry] = placed[entry.hash]
            elif entry in reused:
                self._borrow(entry, reused[entry])
            else:
                self._write(entry, f"{REST}@unchanged" if entry in unchanged else REST)
                placed[entry.hash] = self.places[entry]

    def _borrow(self, entry: Entry, found: Found) -> None:
        if found.file not in self._names:
            self._names[found.file] = f"{entry.file}@{name_of(found.file.seal)}{self._suffix}"
            self.borrowed[self._names[found.file]] = found.file
        self.places[entry] = [self._names[found.file], found.key]

    def _write(self, entry: Entry, stem: str) -> None:
        """Goes on in a further file before a header would outgrow the limit of safetensors."""
        self._header_bytes[stem] += header_room(entry.key, entry.array)
        part = self._header_bytes[stem] // (tensor_files.MAX_HEADER_BYTES // 2)
        name = (f"{stem}@part{part + 1}" if part else stem) + self._suffix
        self.fresh[name][entry.key] = entry
        self.places[entry] = [name, entry.key]


def _is_all_of(file: Stored, group: list[Entry]) -> bool:
    """Whether writing the group would give just this file."""
    if file.seal.arrays != {entry.key: entry.hash for entry in group}:
        return False
    return file.seal.checksum == checksum(header_of({entry.key: entry.array for entry in group}))
