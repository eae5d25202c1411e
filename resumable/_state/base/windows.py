"""Views that are larger than the memory under them: sliding windows, and broadcasts.

Such a view is hashed, copied and stored as that memory, with a note of how to look at it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from resumable._arrays import Array, Bytes, LiveArray, Span
from resumable._plugins import adapter_named, array_of
from resumable._protocols import Adapter
from resumable._state.base.thresholds import LARGE_BYTES

#: The key in an array's `meta` that holds the view's offset, strides and description.
WINDOWS = "windows"


def windowed(array: LiveArray) -> LiveArray:
    """The array itself; or if it is large, and over twice the size of its memory, that memory in its place."""
    span = array.span() if array.nbytes > LARGE_BYTES else None
    if span is None or array.nbytes <= 2 * (span.end - span.start):
        return array
    return Windows(array, span)


def as_seen(array: LiveArray) -> LiveArray:
    """The array with the dtype and the shape that the program sees."""
    return array.seen if isinstance(array, Windows) else array


def bytes_before(array: LiveArray) -> int:
    """How far the first element lies from the start of the span. It is not 0 only if a stride is negative."""
    return -sum(min((size - 1) * step, 0) for size, step in zip(as_seen(array).shape, array.strides()))


def description(array: LiveArray) -> list[Any]:
    seen = as_seen(array)
    return [seen.kind, seen.dtype, list(seen.shape), seen.meta]


def make_windows(adapter: Adapter, memory: Any, saved: Array) -> Any:
    offset, strides, (kind, dtype, shape, meta) = saved.meta[WINDOWS]
    return adapter.make_view(memory, offset, strides, Array(kind, dtype, tuple(shape), meta))


def dense(saved: Array) -> Array:
    """A stored array with each of its elements, for a format that knows no windows."""
    adapter = (adapter_named(saved.kind) or adapter_named("numpy")) if WINDOWS in saved.meta else None
    if adapter is None:
        return saved
    return as_seen(array_of(make_windows(adapter, adapter.make_array(saved, True), saved)))


class Windows(LiveArray):
    """Its content is that of the flat memory. All else is that of the view."""

    def __init__(self, seen: LiveArray, span: Span) -> None:
        self.seen = seen
        self._flat: LiveArray = array_of(seen.memory(span))
        meta = self._flat.meta | {WINDOWS: [bytes_before(seen), seen.strides(), description(seen)]}
        super().__init__(seen.kind, self._flat.dtype, self._flat.shape, meta)
        self.identity, self.storage, self.subclass = self._flat.identity, seen.storage, seen.subclass
        self.mutable, self.may_be_mapped = seen.mutable, seen.may_be_mapped

    @property
    def nbytes(self) -> int:
        return self._flat.nbytes

    def bytes(self) -> Bytes:
        return self._flat.bytes()

    def chunks(self) -> Iterator[Bytes]:
        return self._flat.chunks()

    def copy(self, spare: Array | None = None) -> Array:
        copy = self._flat.copy(spare)
        copy.meta = self.meta
        return copy

    def sample(self) -> Hashable:
        return self._flat.sample()

    def fits(self, saved: Array) -> bool:
        if WINDOWS not in saved.meta:
            return False
        offset, strides, (_, dtype, shape, _) = saved.meta[WINDOWS]
        is_laid_out_alike = (offset, strides) == (bytes_before(self), self.strides())
        return is_laid_out_alike and (dtype, tuple(shape)) == (self.seen.dtype, self.seen.shape)

    def fill(self, saved: Array) -> bool:
        return self.fits(saved) and self._flat.fill(saved)

    def view(self) -> Any:
        return self.seen.view()

    def attributes(self) -> dict[str, Any]:
        return self.seen.attributes()

    def structure(self) -> dict[str, Any]:
        return self.seen.structure()

    def drop_attribute(self, name: str) -> None:
        self.seen.drop_attribute(name)

    def span(self) -> Span | None:
        return self.seen.span()

    def memory(self, span: Span | None = None) -> Any:
        return self.seen.memory(span)

    def strides(self) -> list[int]:
        return self.seen.strides()

    def concerns(self) -> list[str]:
        return self.seen.concerns()

    def __str__(self) -> str:
        return str(self.seen)
