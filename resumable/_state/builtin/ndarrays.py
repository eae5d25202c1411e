"""NumPy's arrays, one at a time and many at once."""

import ctypes
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, lru_cache
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from resumable._arrays import SAMPLES, Array, Bytes, LiveArray, Rows, Span, flat_bytes, reused_bytes
from resumable._state.base.batches import identities, varied
from resumable._state.base.maps import place_of

#: A larger writable memory map is neither read nor saved. A change shows in its file's time.
_MAX_MAPPED_BYTES = 256 << 20
#: NumPy's code for a dtype that a library has added, such as bfloat16.
_FROM_A_LIBRARY = 2
#: The size of a huge page, which is the most that a write to one byte can make the system allocate.
_BLOCK = 2 << 20
_SHAPE, _DTYPE, _FLAGS = map(attrgetter, ("shape", "dtype", "flags.num"))


@lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # cached, since NumPy computes it at every access


def _root(value: Any) -> Any:
    while hasattr(value.base, "__array_interface__") and hasattr(value.base, "base"):
        value = value.base
    return value


def _has_foreign_memory(root: Any) -> bool:
    return root.base is not None and getattr(root, "mode", None) != "c"  # that mode writes to a private copy


class NumpyArray(LiveArray):
    def __init__(self, value: NDArray[Any], scalar: bool = False) -> None:
        meta: dict[str, Any] = {"scalar": True} if scalar else {}
        is_named = value.dtype.kind in "biufc" or value.dtype.isbuiltin == _FROM_A_LIBRARY
        if not is_named or not value.dtype.isnative:
            meta["descr"] = dtype_to_descr(value.dtype)
        if value.flags.fnc:
            meta["order"] = "F"  # BLAS sums in another order for another layout
        super().__init__("numpy", _dtype_name(value.dtype), value.shape, meta)
        self.value, root = value, _root(value)
        self.root, self.may_be_mapped = root, value.flags.writeable and _has_foreign_memory(root)
        is_large_map = self.may_be_mapped and value.nbytes > _MAX_MAPPED_BYTES and place_of(self) is not None
        self.mutable = value.flags.writeable and not is_large_map
        self.storage = id(root)

    @cached_property
    def identity(self) -> Hashable:  # type: ignore[override]
        value = self.value
        return value.ctypes.data, value.shape, value.strides, value.dtype.str, "scalar" in self.meta

    @property
    def nbytes(self) -> int:
        return self.value.nbytes

    def bytes(self) -> Bytes:
        return flat_bytes(self.value)

    def copy(self, spare: Array | None = None) -> Array:
        data = reused_bytes(spare, self.nbytes)
        if self.nbytes:
            assign(data.view(self.value.dtype).reshape(self.shape), self.value)
        return Array(self.kind, self.dtype, self.shape, self.meta, data)

    def sample(self) -> Hashable:
        return self.value.flat[:: max(self.value.size // SAMPLES, 1)].tobytes()

    def fill(self, saved: Array) -> bool:
        if not self.value.flags.writeable or not self.fits(saved):
            return False
        if not self.is_held_back(saved):
            assign(self.value, as_numpy(saved))
        return True

    def span(self) -> Span | None:
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.value.strides)]
        first = self.value.ctypes.data
        bounds = (
            first + sum(min(it, 0) for it in reaches),
            first + sum(max(it, 0) for it in reaches) + self.value.itemsize,
        )
        return Span("cpu", *bounds) if self.nbytes else None

    def memory(self, span: Span | None = None) -> Any:
        _, start, end = span or self.span() or Span("cpu", 0, 0)
        first = as_strided(self.value, (1,), (self.value.itemsize,)).view(np.uint8)
        # A single stride goes from the first element to `start`.
        at_start = as_strided(first, (2,), (start - first.ctypes.data,))[1:]
        return as_strided(at_start, (end - start,), (1,))

    def strides(self) -> list[int]:
        return list(self.value.strides)


class ArrayRows(Rows):
    def traits(self, values: list[Any]) -> list[Iterable[Hashable]]:
        keys = varied((_SHAPE, _DTYPE, _FLAGS), values)
        found: list[Iterable[Hashable]] = [map(key, values) for key in keys]
        has_views = _FLAGS in keys or not values[0].flags.owndata
        return [*found, _of_roots(values, _has_foreign_memory)] if has_views else found

    def sharing(self, values: list[Any], others: list[LiveArray]) -> list[int]:
        storages = {other.storage for other in others if other.kind == "numpy"}
        is_view = _of_roots(values, lambda root: id(root) in storages)
        is_base = np.isin(identities(values), np.fromiter(storages, np.int64))
        return np.flatnonzero(is_base | is_view if True in is_view else is_base).tolist()

    def may_share(self, values: list[Any]) -> bool:
        return not all(map(is_, map(attrgetter("base"), values), repeat(None)))

    def addresses(self, values: list[Any]) -> list[int]:
        # `value.ctypes.data` would take ten times as long.
        fields = map(ctypes.c_size_t.from_address, (identities(values) + object.__basicsize__).tolist())
        return list(map(attrgetter("value"), fields))

    def strides(self, values: list[Any]) -> Iterable[Hashable]:
        return map(attrgetter("strides"), values)

    def join(self, values: list[Any]) -> Bytes:
        try:
            return np.frombuffer(b"".join(values), np.uint8)
        except TypeError:  # an array is not C-contiguous, or holds dates
            return np.frombuffer(b"".join(map(np.ndarray.tobytes, values)), np.uint8)


def has_known_layout() -> bool:
    """Whether the address of an array's data is the first field of its object, as in NumPy's `PyArrayObject`."""
    probe = np.arange(3)[1:]
    return identities([probe])[0] == id(probe) and ArrayRows().addresses([probe]) == [probe.ctypes.data]


def _of_roots(values: list[Any], question: Callable[[Any], bool]) -> list[bool]:
    """Asks `question` of each view's root array, once per distinct base. An array that is no view gets False."""
    bases = list(map(attrgetter("base"), values))
    if all(map(is_, bases, repeat(None))):
        return [False] * len(values)
    ids = identities(bases).tolist()
    answers = {identity: question(_root(value)) for identity, value in dict(zip(ids, values)).items()}
    return list(map((answers | {id(None): False}).__getitem__, ids))


class ScalarRows(Rows):
    def traits(self, values: list[Any]) -> list[Iterable[Hashable]]:
        return [map(key, values) for key in varied([_DTYPE], values)]

    def sharing(self, values: list[Any], others: list[LiveArray]) -> list[int]:
        return []

    def join(self, values: list[Any]) -> Bytes:
        return flat_bytes(np.array(values, np.asarray(values[0]).dtype))


def assign(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target[...] = source`, but zeros are not written over zeros. Those of `np.zeros` take no memory until then."""
    if target.nbytes < _BLOCK or not _are_laid_out_alike(target, source):
        target[...] = source
        return
    written, read = flat_bytes(target), flat_bytes(source)
    if _is_each_block_used(read):
        written[:] = read  # one large copy is quicker than many
        return
    for start in range(0, read.nbytes, _BLOCK):
        block = slice(start, start + _BLOCK)
        if read[block].max() or written[block].max():
            written[block] = read[block]


def _are_laid_out_alike(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and one.flags.c_contiguous and other.flags.c_contiguous


def _is_each_block_used(data: Bytes) -> bool:
    """Judged by the first bytes of each, so that ordinary data is not read twice."""
    blocks = data[: data.nbytes - data.nbytes % _BLOCK].reshape(-1, _BLOCK)
    return bool(blocks[:, :256].any(axis=1).all())


def as_numpy(saved: Array) -> NDArray[Any]:
    """A view of any framework's stored array. A dtype that NumPy lacks comes as raw unsigned integers."""
    dtype = dtype_of(saved)
    if not saved.nbytes:
        return np.empty(saved.shape, dtype) if 0 in saved.shape else np.zeros((), dtype)
    return np.frombuffer(saved.bytes().data, dtype).reshape(saved.shape)


def dtype_of(saved: Array) -> np.dtype[Any]:
    if "descr" in saved.meta:
        dtype = descr_to_dtype(as_descr(saved.meta["descr"]))
    elif saved.dtype in np.sctypeDict:
        dtype = np.dtype(saved.dtype)
    else:
        dtype = np.dtype(f"u{saved.elements().shape[-1] or 1}")
    if dtype.hasobject:
        raise ValueError("stored bytes cannot be objects")
    return dtype


def as_descr(data: Any) -> Any:
    """Undo what JSON does to the tuples of a structured dtype."""
    if isinstance(data, str):
        return data
    return [(name, as_descr(kind), *map(tuple, shape)) for name, kind, *shape in data]
