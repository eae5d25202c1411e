"""Keeps the arrays of the pasts: as copies until a checkpoint holds them, and from then on by their hashes alone."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from resumable._arrays import Array, Bytes
from resumable._records import SavedState, map_arrays
from resumable._storage.format.draft import WORTH_SHARING
from resumable._storage.writing.holdings import Holdings

#: A past with fewer bytes than this in large arrays stays in memory, and needs no checkpoint.
WORTH_STORING = 16 << 20
#: A larger past is copied to files, whose pages the system can take back, so that it cannot exhaust memory.
_MOST_IN_MEMORY = 2 << 30
#: Where checkpoints fail or lag, copies pile up. No more is made once they are this many times a past's size.
_MOST_COPIES = 2


class _Content:
    """The bytes of a large array. Pasts in which it is the same share one."""

    def __init__(self, copy: Array | None, nbytes: int) -> None:
        self.copy, self.nbytes = copy, nbytes

    @cached_property
    def hash(self) -> str:
        assert self.copy is not None
        return self.copy.content_hash()


class Shelved(Array):
    def __init__(self, like: Array, content: _Content, holdings: Holdings) -> None:
        super().__init__(like.kind, like.dtype, like.shape, like.meta)
        self._content, self._holdings = content, holdings
        self.identity = content

    @property
    def nbytes(self) -> int:
        return self._content.nbytes

    @property
    def is_only_stored(self) -> bool:
        return self._content.copy is None

    def bytes(self) -> Bytes:
        copy = self._content.copy
        return self._holdings.read(self._content.hash) if copy is None else copy.bytes()

    def content_hash(self) -> str:
        return self._content.hash


class Shelf:
    def __init__(self, holdings: Holdings, spill_to: str | None, may_fill_memory: bool) -> None:
        """Copies that may not fill memory go to nameless files in `spill_to`, or else in the temporary folder."""
        self._holdings, self._spill_to, self._may_fill_memory = holdings, spill_to, may_fill_memory
        #: The writing thread reads this list, so it is replaced and never changed.
        self._references: list[weakref.ref[_Content]] = []

    def _contents(self) -> list[_Content]:
        return [content for reference in self._references if (content := reference()) is not None]

    @property
    def copied_bytes(self) -> int:
        """What the next checkpoint would free."""
        return sum(content.nbytes for content in self._contents() if content.copy is not None)

    @property
    def has_lost_any(self) -> bool:
        """Whether a checkpoint's file that a past counts on has turned out to be damaged or gone."""
        return any(it.copy is None and not self._holdings.has(it.hash) for it in self._contents())

    def keep(self, saved: SavedState) -> None:
        """Replaces the arrays in `saved`, which training is about to change. Raises `MemoryError` or `OSError`."""
        arrays: dict[Hashable, Array] = {}
        map_arrays(saved, lambda array: arrays.setdefault(_key(array), array))
        large = {key: array for key, array in arrays.items() if array.nbytes >= WORTH_SHARING}
        size = sum(array.nbytes for array in large.values())
        kept = self._shelve(large, size) if size >= WORTH_STORING else {}
        kept |= {key: array.copy() for key, array in arrays.items() if key not in kept}
        map_arrays(saved, lambda array: kept[_key(array)])

    def _shelve(self, arrays: dict[Hashable, Array], size: int) -> dict[Hashable, Array]:
        if self.copied_bytes > _MOST_COPIES * size:
            raise MemoryError("the copies for earlier loops have not been saved yet")
        earlier = {content.hash: content for content in self._contents()}
        is_spilled = size > _MOST_IN_MEMORY or not self._may_fill_memory
        contents = {key: self._known(array, earlier) or self._copy(array, is_spilled) for key, array in arrays.items()}
        self._references = list(map(weakref.ref, {*self._contents(), *contents.values()}))
        return {key: Shelved(arrays[key], content, self._holdings) for key, content in contents.items()}

    def _known(self, array: Array, earlier: dict[str, _Content]) -> _Content | None:
        """Hashing is much quicker than copying, and spares the copy of a frozen backbone."""
        if not (earlier or self._holdings):
            return None
        found = array.content_hash()
        if found in earlier:
            return earlier[found]
        if not self._holdings.has(found):
            return None
        stored = _Content(None, array.nbytes)
        stored.hash = found
        return stored

    def _copy(self, array: Array, is_spilled: bool) -> _Content:
        copy = _spilled(array, self._spill_to) if is_spilled else array.copy()
        return _Content(copy, array.nbytes)

    def let_go(self) -> None:
        """A checkpoint has been committed. Frees the copies of what it holds."""
        for content in self._contents():
            if self._holdings.has(content.hash):
                content.copy = None


def _key(array: Array) -> Hashable:
    """Equal for tied arrays."""
    return array if array.identity is None else (array.identity, repr(array.meta))


def _spilled(array: Array, folder: str | None) -> Array:
    if folder is not None and not os.path.isdir(folder):  # nothing has been saved yet
        folder = None
    with tempfile.TemporaryFile(dir=folder) as file:
        for chunk in array.chunks():
            file.write(chunk.data)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return Array(array.kind, array.dtype, array.shape, array.meta, np.frombuffer(memory, np.uint8))
