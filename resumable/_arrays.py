"""Tensors of any framework, as the core sees them."""

from __future__ import annotations

import math
import mmap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import add, lt
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
SAMPLES = 64
PAGE = 4096
#: NumPy's own limit.
MAX_DIMENSIONS = 64
_MAPPED_FROM = 1 << 20
_CACHED = 1 << 19
#: For each float dtype: its size in bytes, and the bits of infinity. NumPy lacks bfloat16 and is slow with float16.
_INFINITIES = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F8 << 20),
    "float64": (8, 0x7FF << 52),
}


class Span(NamedTuple):
    device: str
    start: int
    end: int


class Array:
    """Bytes that will not change, in row-major order, with what is needed to make a tensor of them.

    `kind` names the adapter, and `meta` is that adapter's JSON data. The core reads one key of it:
    `"shard"`, the `[whole shape, offset]` of a tensor that is split over ranks. With no offset or several, the array
    has one more axis in front, along which those blocks lie. The core adds `"detached"` when the tensor is for a
    `load_state_dict`, and takes out `"device"` when it is wanted in host memory.
    """

    key = ""  # its name in a file
    identity: Hashable = None  # equal for views of the same memory in the same layout
    mutable = False
    stored_hash: str | None = None  # its `content_hash`, if it was read from a file that gave one

    def __init__(
        self, kind: str, dtype: str, shape: tuple[int, ...], meta: dict[str, Any], data: Bytes | None = None
    ) -> None:
        self.kind, self.dtype, self.shape, self.meta = kind, dtype, shape, meta
        self._data = data

    @property
    def nbytes(self) -> int:
        return self.bytes().nbytes

    @property
    def is_only_stored(self) -> bool:
        """Whether `bytes` would have to read a checkpoint's file."""
        return False

    def bytes(self) -> Bytes:
        assert self._data is not None
        return self._data

    def chunks(self) -> Iterator[Bytes]:
        """Yields `bytes()` in pieces. Override it where getting them all at once would take a large copy."""
        yield self.bytes()

    def copy(self, spare: Array | None = None) -> Array:
        """An array that later training cannot touch. It may reuse the memory of `spare`, an older copy."""
        return self

    @classmethod
    def copy_all(cls, arrays: Sequence[Any], spares: Sequence[Array | None]) -> Iterable[Array]:
        """The `copy` of each of these arrays, which are of this class. Override it if that is quicker all at once.

        Copies that take new memory are made one at a time, as they are asked for.
        """
        return map(cls.copy, arrays, spares)

    def digest(self) -> str:
        hasher = xxhash.xxh3_64(f"{self.dtype}{self.shape}".encode())
        for chunk in self.chunks():
            hasher.update(chunk.data)
        return hasher.hexdigest()

    def content_hash(self) -> str:
        """A hash of the bytes alone. It has 128 bits, since nothing else tells one stored array from another."""
        hasher = xxhash.xxh3_128()
        for chunk in self.chunks():
            hasher.update(chunk.data)
        return hasher.hexdigest()

    def non_finite(self) -> frozenset[str]:
        """Which of `"nan"` and `"inf"` it holds."""
        if self.dtype not in _INFINITIES or "descr" in self.meta:
            return frozenset()
        size, infinity = _INFINITIES[self.dtype]
        found: set[str] = set()
        for chunk in self.chunks():
            for start in range(0, chunk.nbytes, _CACHED):
                found |= _non_finite(chunk[start : start + _CACHED], size, infinity)
        return frozenset(found)

    def elements(self) -> NDArray[np.uint8]:
        """The bytes in this array's shape, with one more axis for those of an element."""
        return self.bytes().reshape(*self.shape, self.nbytes // max(math.prod(self.shape), 1))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.meta["shard"][0]) if "shard" in self.meta else self.shape

    def blocks(self) -> dict[tuple[int, ...], Bytes]:
        """The `elements` of each part of the whole tensor that this array holds, by its offset."""
        offsets = self.meta["shard"][1:] if "shard" in self.meta else [[0] * len(self.shape)]
        if len(offsets) == 1:
            return {tuple(offsets[0]): self.elements()}
        return dict(zip(map(tuple, offsets), self.elements(), strict=True))

    def copy_block(self, offset: Sequence[int], target: Bytes) -> bool:
        """Fills `target` with the `elements` of the whole tensor from `offset` on. False if some are not here."""
        missing = target.size
        for start, block in self.blocks().items():
            lows = list(map(max, start, offset))
            highs = list(map(min, map(add, start, block.shape), map(add, offset, target.shape)))
            if all(map(lt, lows, highs)):
                part = block[_between(lows, highs, start)]
                target[_between(lows, highs, offset)] = part
                missing -= part.size
        return not missing

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _between(lows: list[int], highs: list[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low - start, high - start) for low, high, start in zip(lows, highs, origin))


class Lent(Array):
    """Bytes that `copy` returns uncopied, since holding them keeps them unchanged. A later copy must not reuse them."""


class MapGuard(Protocol):
    #: The files that are to stay as they are.
    left: set[str]

    def holds_back(self, array: LiveArray, saved: Array) -> bool: ...


#: One for each resume that is under way.
map_guards: list[MapGuard] = []


class LiveArray(Array):
    """A view of a tensor that the program holds. Adapters subclass it."""

    mutable = True
    storage: Hashable = None  # equal for all views of one allocation
    #: It can be written, and its memory is not the framework's own. So it may lie in a file.
    may_be_mapped = False
    #: Training replaces it instead of changing it, and may free its memory while the program still holds it.
    is_transient = False
    #: The tensor's class, if that is a subclass which `make_array` would not produce.
    subclass: type | None = None

    @property
    def is_on_host(self) -> bool:
        return (span := self.span()) is None or span.device == "cpu"

    def copy(self, spare: Array | None = None) -> Array:
        raise NotImplementedError

    def sample(self) -> Hashable:
        """A few elements, cheaply: enough to notice a shuffle."""
        raise NotImplementedError

    def mark(self) -> Hashable | None:
        """For a tensor on a device: a strong hash of its bytes that is worked out there, and holds in this process."""
        return None

    def view(self) -> Any:
        """Another tensor over the same memory."""
        raise NotImplementedError

    def fits(self, saved: Array) -> bool:
        return (saved.dtype, saved.shape) == (self.dtype, self.shape)

    def is_held_back(self, saved: Array) -> bool:
        """Ask before writing `saved` to it. True if it lies in a file that the resume must not or need not write."""
        return self.may_be_mapped and bool(map_guards) and map_guards[-1].holds_back(self, saved)

    def fill(self, saved: Array) -> bool:
        """Overwrite the tensor in place. False if it cannot take `saved`."""
        return False

    def attributes(self) -> dict[str, Any]:
        """Values that hang on the tensor, such as its gradient."""
        return {}

    def structure(self) -> dict[str, Any]:
        """Those of its `attributes` that an object which owns the tensor does not save, such as its hooks."""
        return {}

    def drop_attribute(self, name: str) -> None:
        """Removes one of the tensor's `attributes`, because the tensor did not have it at the save."""

    def span(self) -> Span | None:
        """Where it lies in memory. None if nothing can change it there."""
        return None

    def memory(self, span: Span | None = None) -> Any:
        """A flat tensor over its span, or over another `span` of the same allocation."""
        raise NotImplementedError

    def strides(self) -> list[int]:
        """Returns the tensor's strides, in bytes."""
        raise NotImplementedError

    def concerns(self) -> list[str]:
        """Reasons why a stored copy will not behave like this tensor."""
        return []


class Rows:
    """Answers for many tensors of one type at once. A replay buffer has too many to make a `LiveArray` of each."""

    def traits(self, values: list[Any]) -> list[Iterable[Hashable]]:
        """Columns, with an item for each value. Values that are equal in all of them must have a `LiveArray` each,
        or none; and those must differ in nothing but their bytes and where these lie."""
        raise NotImplementedError

    def sharing(self, values: list[Any], others: list[LiveArray]) -> list[int]:
        """Returns the indices of the values that share their `storage` with one of `others`."""
        raise NotImplementedError

    def may_share(self, values: list[Any]) -> bool:
        """False if each value is sure to own its memory."""
        return True

    def addresses(self, values: list[Any]) -> list[int]:
        """Where the first element of each value lies. Only differences count. Without this, each is asked by itself."""
        return []

    def strides(self, values: list[Any]) -> Iterable[Hashable]:
        """For each value, something that is equal if their strides are."""
        return range(len(values))

    def join(self, values: list[Any]) -> Bytes:
        """The `bytes` of values that are alike, one after another."""
        raise NotImplementedError


def _non_finite(data: Bytes, size: int, infinity: int) -> set[str]:
    """Read as integers, the bits of a NaN are above those of infinity, and those of a number below."""
    sign, bits = 1 << 8 * size - 1, data.view(f"u{size}")
    if int(data.view(f"i{size}").max()) < infinity and int(bits.max()) < sign + infinity:
        return set()
    sizes = bits & bits.dtype.type(sign - 1)
    infinite = bits.dtype.type(infinity)
    return {kind for kind, found in (("nan", sizes > infinite), ("inf", sizes == infinite)) if found.any()}


def empty_bytes(count: int) -> Bytes:
    """Memory for a copy. If large, it can be written past the page cache, and goes back to the system when freed."""
    if count < _MAPPED_FROM:
        return np.empty(count, np.uint8)
    try:
        memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"could not have {count} bytes ({error})") from error
    with suppress(AttributeError, OSError):  # only a hint, which not every system takes
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def reused_bytes(spare: Array | None, count: int) -> Bytes:
    return spare.bytes() if type(spare) is Array and spare.nbytes == count else empty_bytes(count)


def flat_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
