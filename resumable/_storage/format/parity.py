"""Four numbers from which one damaged byte of a file is found and put right.

A file is read as blocks, and a block as rows. The XOR of all rows shows the damaged byte's column, and the XOR of each
block's bytes shows its block. Only the row is left open, which is what lets one pass over the bytes do. The caller
tries each row, and its hash proves the right one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from resumable._arrays import Bytes

#: These two are part of the format.
_ROW = 8 << 10
_BLOCK = 16 * _ROW
_AT_ONCE = 32 * _BLOCK  # so that the folded rows stay in the cache

#: Of the columns, and then of the blocks: the sum of their XORs, and that sum with each multiplied by its place.
Parity = tuple[int, int, int, int]


class Flip(NamedTuple):
    """The byte at `offset` differs by these `bits` from what was written."""

    offset: int
    bits: int


class Tally:
    """Works out the parity of bytes that come in pieces."""

    def __init__(self) -> None:
        self._columns = np.zeros(_ROW // 8, np.uint64)
        self._blocks = bytearray()
        self._begun = np.empty(_BLOCK, np.uint8)  # a block that the pieces so far do not fill
        self._used = 0

    def add(self, piece: Bytes) -> None:
        while piece.nbytes:
            if self._used or piece.nbytes < _BLOCK:
                count = min(piece.nbytes, _BLOCK - self._used)
                self._collect(piece[:count])
            else:
                count = min(piece.nbytes - piece.nbytes % _BLOCK, _AT_ONCE)
                self._fold(piece[:count])
            piece = piece[count:]

    def _collect(self, piece: Bytes) -> None:
        self._begun[self._used : self._used + piece.nbytes] = piece
        self._used = (self._used + piece.nbytes) % _BLOCK
        if not self._used:
            self._fold(self._begun)

    def _fold(self, blocks: Bytes) -> None:
        # A view as words would be copied if it lay askew in memory.
        words = blocks if blocks.ctypes.data % 8 else blocks.view(np.uint64)
        rows = np.bitwise_xor.reduce(words.reshape(-1, _BLOCK // _ROW, _ROW // words.itemsize), axis=1).view(np.uint64)
        self._columns ^= np.bitwise_xor.reduce(rows, axis=0)
        word_of_each = np.bitwise_xor.reduce(rows, axis=1, keepdims=True)
        self._blocks += np.bitwise_xor.reduce(word_of_each.view(np.uint8), axis=1).tobytes()

    def finish(self) -> tuple[Bytes, Bytes]:
        """The XOR of each column, and of each block."""
        self.add(np.zeros(-self._used % _BLOCK, np.uint8))
        return self._columns.view(np.uint8), np.frombuffer(bytes(self._blocks), np.uint8)

    def parity(self) -> Parity:
        columns, blocks = self.finish()
        return (*_sums(columns), *_sums(blocks))


def parity_of(data: Bytes) -> Parity:
    tally = Tally()
    tally.add(data)
    return tally.parity()


def suspects(data: Bytes, written: Parity) -> Iterator[Flip]:
    """If just one byte of `data` is damaged, it is among these few."""
    tally = Tally()
    tally.add(data)
    columns, blocks = tally.finish()
    column, block = _locate(columns, *written[:2]), _locate(blocks, *written[2:])
    if column is None or block is None or column.bits != block.bits:
        return
    start = block.offset * _BLOCK
    for offset in range(start + column.offset, min(start + _BLOCK, data.nbytes), _ROW):
        yield Flip(offset, column.bits)


def _sums(values: Bytes) -> tuple[int, int]:
    wide = values.astype(np.int64)
    return int(wide.sum()), int(wide @ np.arange(len(wide), dtype=np.int64))


def _locate(values: Bytes, written_sum: int, written_moment: int) -> Flip | None:
    """A value that has grown by `d` at place `p` adds `d` to the first sum, and `d * p` to the second."""
    found_sum, found_moment = _sums(values)
    growth = found_sum - written_sum
    if not growth:
        return None
    place, remainder = divmod(found_moment - written_moment, growth)
    if remainder or not 0 <= place < len(values):
        return None
    found = int(values[place])
    return Flip(place, found ^ (found - growth)) if 0 <= found - growth < 256 else None
