"""The files that the program's arrays lie in. No write to one can be heard, so this notes who else is there."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator

import xxhash
from msgspec.structs import replace

from resumable._files.journal.entries import Mapped, look
from resumable._files.journal.journal import MOST_COPIED_BYTES, Journal, listing
from resumable._files.journal.origins import HASHED_BYTES
from resumable._files.journal.writers import Visits, other_writers
from resumable._system.process import mapped_files

Ranges = list[tuple[int, int]]

_FOLDER = "maps"
_SAMPLES, _SAMPLE_BYTES = 256, 4096
#: The search for other processes takes no more than this share of the time.
_SHARE_OF_THE_TIME = 0.01


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    found: Ranges = []
    for start, end in sorted(ranges):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def blocks(path: str, ranges: Ranges) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        for start, end in ranges:
            file.seek(start)
            for offset in range(start, end, HASHED_BYTES):
                yield offset, file.read(min(HASHED_BYTES, end - offset))


def hash_of(path: str, ranges: Ranges, is_sampled: bool) -> str:
    hasher = xxhash.xxh3_128(repr(ranges).encode())
    for _, block in blocks(path, _samples(ranges) if is_sampled else ranges):
        hasher.update(block)
    return hasher.hexdigest()


def _samples(ranges: Ranges) -> Ranges:
    starts = ((at, end) for start, end in ranges for at in range(start, end, (end - start) // _SAMPLES + 1))
    return merged((start, min(start + _SAMPLE_BYTES, end)) for start, end in starts)


class Maps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.entries: dict[str, Mapped] = {}
        #: The workers that a killed launch has left behind.
        self.orphans: set[int] = set()
        self._visits = Visits()
        self._was_opened, self._next_search = False, 0.0

    def image(self, entry: Mapped) -> str:
        return os.path.join(self._journal.folder, _FOLDER, entry.hash if entry.hash.isalnum() else "none")

    def has_image(self, entry: Mapped) -> bool:
        image = self.image(entry)
        return look(image).kind == "file" and hash_of(image, entry.ranges, is_sampled=False) == entry.hash

    def keep_image(self, entry: Mapped) -> bool:
        """Zeros, such as those of a new buffer, take no room. False if the rest is over the budget."""
        if self.has_image(entry):
            return True
        os.makedirs(os.path.dirname(image := self.image(entry)), exist_ok=True)
        room = min(MOST_COPIED_BYTES, self._journal.room())
        with open(image, "wb") as file:
            os.chmod(image, look(entry.path).mode & 0o777 | 0o600)  # a private file stays private
            file.truncate(entry.ranges[-1][1])
            for offset, block in blocks(entry.path, entry.ranges):
                if block != bytes(len(block)):
                    if (room := room - len(block)) < 0:
                        break
                    file.seek(offset)
                    file.write(block)
        if room < 0:
            os.unlink(image)
        return room >= 0

    def drop_other_images(self) -> None:
        needed = {entry.hash for entry in self.entries.values()}
        for name in set(listing(folder := os.path.join(self._journal.folder, _FOLDER))) - needed:
            self._journal.drop(os.path.join(folder, name))

    def note(self, entry: Mapped) -> None:
        self.entries[entry.path] = entry
        self._journal.add(entry)

    def restate(self) -> None:
        for entry in self.entries.values():
            self._journal.add(entry)

    def note_end(self) -> None:
        for path, entry in self.entries.items():
            self._journal.add(replace(entry, last_time=look(path).time))

    def forget(self) -> None:
        self.entries = {}
        self._visits.close()

    def _only_ours(self) -> list[str]:
        return [path for path, entry in self.entries.items() if entry.is_ours and not entry.is_shared]

    def _note_shared(self, paths: Iterable[str]) -> None:
        for path in set(paths).intersection(self._only_ours()):
            self.note(replace(self.entries[path], is_shared=True))

    def listen(self) -> None:
        """From here on the library itself opens none of them for writing."""
        self._visits.watch(self._only_ours())

    def look_at_all(self) -> None:
        for path, entry in list(self.entries.items()):
            if not entry.is_written and look(path).time != entry.time:
                self.note(replace(entry, is_written=True))
        was_opened, closed = self._visits.read()
        self._was_opened |= was_opened
        if closed:
            self._note_shared(closed & mapped_files())  # else it was the program that let go of it

    @property
    def is_search_due(self) -> bool:
        return self._was_opened and time.monotonic() >= self._next_search

    def search(self) -> None:
        """For the processes that keep one of the files open. `Visits` tells of those that come and go."""
        began = time.monotonic()
        writers = other_writers(self._only_ours())
        self._note_shared(path for path, processes in writers.items() if processes - self.orphans)
        if self._was_opened:
            self._was_opened, self._next_search = False, began + (time.monotonic() - began) / _SHARE_OF_THE_TIME
