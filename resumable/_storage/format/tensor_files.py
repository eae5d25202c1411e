"""Reads and writes safetensors files, with a hash per array. The safetensors library cannot hash or write directly."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from msgspec import Struct

from resumable._arrays import PAGE, Array, Bytes, empty_bytes
from resumable._errors import MALFORMED, Damaged, Unstorable
from resumable._records import Count
from resumable._storage.format import direct
from resumable._storage.format.parity import Parity, Tally, suspects

MAX_HEADER_BYTES = 100_000_000
_PIECE = 8 << 20
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "complex64": "C64"}
_DTYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES |= {"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0"}
_DTYPES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
#: PyTorch has two 4-bit floats in each element, and safetensors counts them one by one.
_PAIRS = "float4_e2m1fn_x2"


class Seal(Struct, array_like=True):
    """What a file must hold."""

    size: Count
    #: The checksum of the file's header. In format 1, which has no `arrays`, it covers the whole file.
    checksum: str
    #: The `content_hash` of each array, by its key.
    arrays: dict[str, str] | None = None
    #: Of the whole file. Formats 1 and 2 have none.
    parity: Parity | None = None


def checksum(data: bytes | Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(memoryview(data))  # type: ignore[arg-type]


def _in_order(arrays: Mapping[str, Array]) -> list[tuple[str, Array]]:
    """Puts sizes divisible by higher powers of two first, which aligns each array, and most large ones to a page."""

    def rank(pair: tuple[str, Array]) -> tuple[int, bool]:
        size = pair[1].nbytes
        return -min(size & -size, PAGE), size < direct.LARGE

    return sorted(arrays.items(), key=rank)


def header_of(arrays: Mapping[str, Array]) -> bytes:
    fields, end = {}, 0
    for key, array in _in_order(arrays):
        dtype = None if "descr" in array.meta else _DTYPES.get(array.dtype)
        start, end = end, end + array.nbytes
        shape = array.shape if dtype else [end - start]
        if array.dtype == _PAIRS and array.shape:
            dtype, shape = "F4", [*array.shape[:-1], 2 * array.shape[-1]]
        fields[key] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % (PAGE if end >= direct.LARGE else 8))
    if len(text) > MAX_HEADER_BYTES:  # a save spreads its arrays over several files, but an export cannot
        raise Unstorable(f"one object has {len(arrays)} arrays, too many for a file. Join them into fewer")
    return len(text).to_bytes(8, "little") + text


def header_room(key: str, array: Array) -> int:
    """The most bytes that an array takes in a header."""
    return len(json.dumps(key)) + len(str(array.shape)) + 100


def write_arrays(arrays: Mapping[str, Array], path: Path, hashes: Mapping[str, str] | None = None) -> Seal:
    """`hashes` are given for arrays that cannot change. Others are hashed as they are written."""
    header, found = header_of(arrays), dict(hashes or {})
    size = len(header) + sum(array.nbytes for array in arrays.values())
    scratch = empty_bytes(0 if hashes else min(size, _PIECE))

    def pieces() -> Iterator[Bytes]:
        yield np.frombuffer(header, np.uint8)
        for key, array in _in_order(arrays):
            if hashes:
                yield from array.chunks()
                continue
            hasher = xxhash.xxh3_128()
            for chunk in array.chunks():
                for start in range(0, chunk.nbytes, _PIECE):
                    piece = scratch[: min(_PIECE, chunk.nbytes - start)]
                    # Copy first, or another thread could change the bytes between hash and write.
                    piece[:] = chunk[start : start + _PIECE]
                    hasher.update(piece.data)
                    yield piece
            found[key] = hasher.hexdigest()

    tally = Tally()

    def tallied() -> Iterator[Bytes]:
        for piece in pieces():
            tally.add(piece)
            yield piece

    direct.write_file(path, size, tallied())
    return Seal(size, checksum(header), found, tally.parity())


class TensorFile:
    """A file whose size and header have been verified. Its arrays are verified one by one."""

    def __init__(self, name: str, data: Bytes, seal: Seal) -> None:
        self._name, self.data, self._seal = name, data, seal
        self._verdicts: dict[str, bool] = {}
        if data.nbytes != seal.size:
            raise Damaged(f"{name} has {data.nbytes} bytes instead of {seal.size}")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if checksum(data if seal.arrays is None else data[: min(start, 8 + MAX_HEADER_BYTES)]) != seal.checksum:
            raise Damaged(f"{name} does not match its checksum")
        try:
            self.spans = _spans(data, start)
            if seal.arrays is not None and seal.arrays.keys() != self.spans.keys():
                raise ValueError("its arrays are not those of the manifest")
        except MALFORMED as error:
            raise Damaged(f"{name} is no safetensors file: {error}") from error

    def is_intact(self, key: str) -> bool:
        if self._seal.arrays is not None and key not in self._verdicts:
            found = xxhash.xxh3_128_hexdigest(self.data[self.spans[key]].data)
            self._verdicts[key] = found == self._seal.arrays[key]
        return self._verdicts.get(key, True)

    def damage(self) -> dict[str, int]:
        return {key: span.start for key, span in self.spans.items() if not self.is_intact(key)}

    def array(self, key: str) -> Bytes:
        if not self.is_intact(key):
            raise Damaged(f"{self._name} does not match its checksum")
        return self.data[self.spans[key]]

    def verify(self, keys: Iterable[str] | None = None) -> None:
        for key in self.spans if keys is None else keys:
            self.array(key)


def mend(data: Bytes, seal: Seal) -> int | None:
    """If one byte of a file's `data` is damaged, puts it right there and returns its offset."""
    if seal.parity is None or data.nbytes != seal.size:
        return None
    for offset, bits in suspects(data, seal.parity):
        data[offset] ^= bits
        with suppress(Damaged):  # then it was another of the suspects
            opened = TensorFile("", data, seal)
            opened.verify(key for key, span in opened.spans.items() if span.start <= offset < span.stop)
            return offset
        data[offset] ^= bits
    return None


def open_mending(
    name: str, data: Bytes, seal: Seal, keys: Iterable[str] | None, on_mended: Callable[[str], None]
) -> TensorFile:
    """Opens a file, and mends it in memory if a byte of its header or of these arrays (by default, all) is damaged."""
    try:
        opened = TensorFile(name, data, seal)
        opened.verify(keys)
        return opened
    except Damaged:
        if mend(data, seal) is not None:
            on_mended(name)
    return TensorFile(name, data, seal)


def _spans(data: Bytes, start: int) -> dict[str, slice]:
    """Where each array lies in the file."""
    if start > 8 + MAX_HEADER_BYTES:
        raise ValueError("its header is over 100 MB")
    fields = json.loads(data[8:start].tobytes())
    spans = {key: slice(start + it["data_offsets"][0], start + it["data_offsets"][1]) for key, it in fields.items()}
    if sum(len(data[span]) for span in spans.values()) != data.nbytes - start:
        raise ValueError("its arrays do not add up to it")
    return spans
