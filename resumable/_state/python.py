"""The adapter for Python and NumPy."""

import random
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from resumable._errors import Mismatch
from resumable._protocols import Adapter, Handler, Role
from resumable._state import slots
from resumable._state.arrays import SAMPLES, Array, Bytes, LiveArray, flat_bytes
from resumable._state.classes import is_user_module

_BIT_GENERATORS = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}


class NumpyArray(LiveArray):
    def __init__(self, value: NDArray[Any], scalar: bool = False) -> None:
        meta: dict[str, Any] = {"scalar": True} if scalar else {}
        if value.dtype.kind not in "biufc" or not value.dtype.isnative:
            meta["descr"] = dtype_to_descr(value.dtype)
        if np.isfortran(value):
            meta["order"] = "F"  # BLAS sums in another order for another layout
        super().__init__("numpy", value.dtype.name, value.shape, meta)
        self.value = value
        # A memory map keeps itself, and may be larger than is wise to read.
        self.mutable = value.flags.writeable and not isinstance(value, np.memmap)
        self.storage = id(value if value.base is None else value.base)
        self.identity = (value.ctypes.data, value.shape, value.strides, value.dtype.str, scalar)

    @property
    def nbytes(self) -> int:
        return self.value.nbytes

    def bytes(self) -> Bytes:
        return flat_bytes(self.value)

    def copy(self, spare: Array | None = None) -> Array:
        data = spare.bytes() if spare and spare.nbytes == self.nbytes else np.empty(self.nbytes, np.uint8)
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


def as_numpy(saved: Array) -> NDArray[Any]:
    """A view of any framework's stored array. A dtype that NumPy lacks comes as raw unsigned integers."""
    if "descr" in saved.meta:
        dtype = descr_to_dtype(_as_descr(saved.meta["descr"]))
    elif saved.dtype in np.sctypeDict:
        dtype = np.dtype(saved.dtype)
    else:
        dtype = np.dtype(f"u{saved.elements().shape[-1] or 1}")
    if not saved.nbytes:
        return np.empty(saved.shape, dtype) if 0 in saved.shape else np.zeros((), dtype)
    return np.frombuffer(saved.bytes().data, dtype).reshape(saved.shape)  # refuses the object dtype


def _as_descr(data: Any) -> Any:
    """Undo what JSON does to the tuples of a structured dtype."""
    if isinstance(data, str):
        return data
    return [(name, _as_descr(kind), *map(tuple, shape)) for name, kind, *shape in data]


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random) or generator is random:
        version, words, gauss = generator.getstate()
        return [version, np.array(words, np.uint32), gauss]
    return generator.get_state(legacy=False)


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random) or generator is random:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    else:
        generator.set_state(state)


class _Generator(Handler):
    role = Role.GENERATOR

    def state(self) -> dict[str, Any]:
        return {"state": _generator_state(self.target)}

    def check(self, state: dict[str, Any]) -> None:
        if isinstance(self.target, np.random.Generator):
            saved, found = state["state"]["bit_generator"], type(self.target.bit_generator).__name__
            if saved != found:
                raise Mismatch("bit_generator", saved, found)

    def load(self, state: dict[str, Any]) -> None:
        _set_generator_state(self.target, state["state"])


class StatefulHandler(Handler):
    """The user's `state_dict` may forget an attribute, so those are looked at as well."""

    def attributes(self) -> dict[str, Any]:
        return slots.attributes(self.target) if is_user_module(type(self.target).__module__) else {}

    def layout(self) -> Hashable | None:
        # A copy of an object that refers to others would refer to copies of them.
        plain = all(type(value) in slots.SCALARS for value in slots.attributes(self.target).values())
        return "plain" if plain else None


def _is_generator(value: Any) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


class PythonAdapter(Adapter):
    name = "numpy"

    def handler(self, value: Any) -> Handler | None:
        if _is_generator(value):
            return _Generator(value)
        cls = type(value)  # not the instance: an attribute dict would answer for any name
        if hasattr(cls, "_resumable_handler"):
            return value._resumable_handler()  # type: ignore[no-any-return]
        if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
            return StatefulHandler(value)
        return None

    def array(self, value: Any) -> LiveArray | None:
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return NumpyArray(np.asarray(value), scalar=True)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return NumpyArray(value)
        return None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        array = as_numpy(saved)
        if saved.meta.get("scalar"):
            return array.copy()[()]
        return array if borrow else array.copy(order="F" if saved.meta.get("order") else "C")

    def reduce(self, value: Any) -> Any | None:
        if _is_generator(value):
            return [type(value).__name__, _generator_state(value)]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        return None

    def rebuild(self, data: Any) -> Any:
        kind, state = data
        if kind == "dtype":
            return np.dtype(state)
        if isinstance(state, list):
            generator: Any = random.Random(0)
        else:
            cls = np.random.Generator if kind == "Generator" else np.random.RandomState
            generator = cls(_BIT_GENERATORS[state["bit_generator"]](0))
        _set_generator_state(generator, state)
        return generator

    def random_state(self) -> Any:
        return {"random": _generator_state(random), "numpy": _generator_state(np.random)}

    def set_random_state(self, state: Any) -> None:
        _set_generator_state(random, state["random"])
        _set_generator_state(np.random, state["numpy"])
