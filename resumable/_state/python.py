"""The adapter for NumPy, random generators, files, and any object with a `state_dict`."""

import mmap
import random
from collections.abc import Hashable
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from resumable._arrays import SAMPLES, Array, Bytes, LiveArray, Span, empty_bytes, flat_bytes
from resumable._bytecode import all_names
from resumable._protocols import Adapter, Handler
from resumable._state import files, randomness, slots

#: Of a writable memory map, which every checkpoint holds.
_MAX_MAPPED_BYTES = 256 << 20
_PACKAGES = ("numpy.random", "numpy.ma", "numpy.polynomial", "numpy.linalg", "numpy.fft")
#: Functions of the `numpy` module that reach the disk or run other code.
_NOT_MATHEMATICS = ("load", "save", "from", "genfrom", "memmap", "apply", "vectorize", "piecewise", "test", "info")


@lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy works out anew each time


def _root(value: Any) -> Any:
    while hasattr(value.base, "__array_interface__") and hasattr(value.base, "base"):
        value = value.base
    return value


class NumpyArray(LiveArray):
    def __init__(self, value: NDArray[Any], scalar: bool = False) -> None:
        meta: dict[str, Any] = {"scalar": True} if scalar else {}
        if value.dtype.kind not in "biufc" or not value.dtype.isnative:
            meta["descr"] = dtype_to_descr(value.dtype)
        if value.flags.fnc:
            meta["order"] = "F"  # BLAS sums in another order for another layout
        super().__init__("numpy", _dtype_name(value.dtype), value.shape, meta)
        self.value, root = value, _root(value)
        self._is_mapped = value.flags.writeable and isinstance(root.base, mmap.mmap)
        self.outlives_process = self._is_mapped and value.nbytes <= _MAX_MAPPED_BYTES
        self.mutable = value.flags.writeable and self._is_mapped == self.outlives_process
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
        data = spare.bytes() if spare and spare.nbytes == self.nbytes else empty_bytes(self.nbytes)
        if self.nbytes:
            data.view(self.value.dtype).reshape(self.shape)[...] = self.value
        return Array(self.kind, self.dtype, self.shape, self.meta, data)

    def sample(self) -> Hashable:
        return self.value.flat[:: max(self.value.size // SAMPLES, 1)].tobytes()

    def fill(self, saved: Array) -> bool:
        if not self.value.flags.writeable or not self.fits(saved):
            return False
        self.value[...] = as_numpy(saved)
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
        at_start = as_strided(first, (2,), (start - first.ctypes.data,))[1:]  # one stride leads there
        return as_strided(at_start, (end - start,), (1,))

    def strides(self) -> list[int]:
        return list(self.value.strides)

    def concerns(self) -> list[str]:
        if self._is_mapped == self.outlives_process:
            return []
        return [
            f"it is a writable memory map of more than {_MAX_MAPPED_BYTES >> 20} MiB, which is not saved. "
            'Open it with mode="r" if the loops only read it.'
        ]


def as_numpy(saved: Array) -> NDArray[Any]:
    """A view of any framework's stored array. A dtype that NumPy lacks comes as raw unsigned integers."""
    dtype = _dtype(saved)
    if not saved.nbytes:
        return np.empty(saved.shape, dtype) if 0 in saved.shape else np.zeros((), dtype)
    return np.frombuffer(saved.bytes().data, dtype).reshape(saved.shape)


def _dtype(saved: Array) -> np.dtype[Any]:
    if "descr" in saved.meta:
        dtype = descr_to_dtype(_as_descr(saved.meta["descr"]))
    elif saved.dtype in np.sctypeDict:
        dtype = np.dtype(saved.dtype)
    else:
        dtype = np.dtype(f"u{saved.elements().shape[-1] or 1}")
    if dtype.hasobject:
        raise ValueError("stored bytes cannot be objects")
    return dtype


def _as_descr(data: Any) -> Any:
    """Undo what JSON does to the tuples of a structured dtype."""
    if isinstance(data, str):
        return data
    return [(name, _as_descr(kind), *map(tuple, shape)) for name, kind, *shape in data]


@lru_cache(maxsize=1024)
def _names_in(cls: type, first: str) -> frozenset[str]:
    """What a method mentions, itself or through the methods that it calls."""
    names, waiting = {first}, [first]
    for name in waiting:
        for base in cls.__mro__:
            method = vars(base).get(name)
            while type(method) is FunctionType:
                waiting += all_names(method.__code__) - names
                names.update(waiting)
                method = vars(method).get("__wrapped__")
    return frozenset(names)


class StatefulHandler(Handler):
    """A `state_dict` may forget an attribute, so those are looked at as well."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.is_complete = slots.plain_base(type(target)) is object

    def attributes(self) -> dict[str, Any]:
        return slots.attributes(self.target)

    def set_attribute(self, name: str, value: Any) -> None:
        slots.set_attribute(self.target, name, value)

    def drop_attribute(self, name: str) -> None:
        slots.drop(self.target, ("attr", name))

    def covers(self, name: str) -> bool:
        cls: Any = type(self.target)
        loads, saves = _names_in(cls, "load_state_dict"), _names_in(cls, "state_dict")
        loads_whatever_is_saved = not loads.isdisjoint(("__dict__", "setattr", "vars"))
        return name in loads or (loads_whatever_is_saved and not saves.isdisjoint((name, "__dict__", "vars")))

    def layout(self) -> Hashable | None:
        return None if self.is_complete else "opaque"


class PythonAdapter(Adapter):
    name = "numpy"

    def handler(self, value: Any) -> Handler | None:
        cls = type(value)  # not the instance: an attribute dict would answer for any name
        if hasattr(cls, "_resumable_handler"):
            return value._resumable_handler()  # type: ignore[no-any-return]
        if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
            return StatefulHandler(value)
        return randomness.handler(value) or files.handler(value)

    def allows(self, module: str, name: str) -> bool | None:
        if module.partition(".")[0] != "numpy":
            return None
        return module.startswith(_PACKAGES) or (
            module == "numpy" and "." not in name and not name.startswith(_NOT_MATHEMATICS)
        )

    def array(self, value: Any) -> LiveArray | None:
        if issubclass(type(value), np.generic) and not value.dtype.hasobject:
            return NumpyArray(np.asarray(value), scalar=True)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return NumpyArray(value)
        return None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        array = as_numpy(saved)
        if saved.meta.get("scalar"):
            return array.copy()[()]
        return array if borrow else array.copy(order="F" if saved.meta.get("order") else "C")

    def make_view(self, memory: Any, offset: int, strides: list[int], like: Array) -> Any:
        return np.ndarray(like.shape, _dtype(like), np.asarray(memory), offset, strides)  # which checks the bounds

    def reduce(self, value: Any) -> Any | None:
        cls = type(value)
        if issubclass(cls, np.dtype):
            return ["dtype", value.str if value.names is None else dtype_to_descr(value)]
        if cls is np.ndarray and value.dtype == object:
            return ["objects", list(value.shape), value.reshape(-1).tolist()]
        if cls is np.ndarray and value.dtype.kind == "T":
            return ["texts", list(value.shape), value.reshape(-1).tolist()]
        if cls is np.ma.MaskedArray:
            return ["masked", np.asarray(value), np.ma.getmaskarray(value), value.fill_value]
        if cls in (np.matrix, np.recarray):
            return [cls.__name__, np.asarray(value)]
        return randomness.reduce(value)

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["dtype", description]:
                return descr_to_dtype(_as_descr(description))
            case ["objects" | "texts" as kind, list(shape), list(items)]:
                flat = np.fromiter(items, object, len(items))
                return (flat if kind == "objects" else flat.astype("T")).reshape(shape)
            case ["masked", np.ndarray() as values, np.ndarray() as mask, filler]:
                return np.ma.MaskedArray(values, mask, fill_value=filler)
            case ["matrix" | "recarray" as kind, np.ndarray() as values]:
                return values.view(getattr(np, kind))
        return randomness.rebuild(data)

    def refill(self, value: Any, data: Any) -> bool:
        made = self.rebuild(data) if isinstance(value, np.ndarray) else None
        if made is None or (made.shape, made.dtype) != (value.shape, value.dtype) or not value.flags.writeable:
            return False
        value[...] = made
        return True

    def random_state(self) -> Any:
        return {"random": randomness.read(random), "numpy": randomness.read(np.random)}

    def set_random_state(self, state: Any) -> None:
        randomness.write(random, state["random"])
        randomness.write(np.random, state["numpy"])
