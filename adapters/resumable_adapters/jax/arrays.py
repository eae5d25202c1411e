"""JAX's arrays and keys. They never change, but a compiled step frees one that is donated to it."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax._src.core import ShapedArray, update_aval_with_sharding
from jax._src.interpreters.pxla import batched_device_put
from numpy.typing import NDArray

from resumable.adapter import Array, Lent, LiveArray, Rows, empty_bytes
from resumable_adapters.jax import placement

_SAMPLES = 64


def is_concrete(value: Any) -> bool:
    return issubclass(type(value), jax.Array) and not isinstance(value, jax.core.Tracer)


def is_gone(value: Any) -> bool:
    return is_concrete(value) and bool(value.is_deleted())


def is_storable(value: Any) -> bool:
    """Whether `value` is a live array that can be saved. A key of a custom PRNG cannot, as its kind has no name."""
    return is_concrete(value) and not value.is_deleted() and (not _is_key(value) or _key_kind(value) is not None)


def _is_key(value: Any) -> bool:
    return not isinstance(value.dtype, np.dtype)


def _key_kind(key: Any) -> str | None:
    kind = jax.random.key_impl(key)
    return kind if isinstance(kind, str) else None


def numbers_of(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def _bytes(numbers: Any) -> NDArray[np.uint8]:
    return np.ascontiguousarray(numbers).reshape(-1).view(np.uint8)


class JaxArray(LiveArray):
    mutable, is_transient = False, True

    def __init__(self, value: Any) -> None:
        self._numbers = numbers = numbers_of(value)
        meta = {"device": [*placement.describe(numbers.sharding), numbers.committed]}
        meta |= {"key": _key_kind(value)} if _is_key(value) else {"weak": True} if value.weak_type else {}  # type: ignore[dict-item]
        super().__init__("jax", str(numbers.dtype), numbers.shape, meta)
        self._value, self.identity = value, id(value)

    @cached_property
    def nbytes(self) -> int:
        return int(self._numbers.nbytes)

    @property
    def is_on_host(self) -> bool:
        return all(device.platform == "cpu" for device in self._numbers.sharding.device_set)

    def bytes(self) -> NDArray[np.uint8]:
        return _bytes(self._numbers)

    def copy(self, spare: Array | None = None) -> Array:
        # On the CPU this is the array's own memory. While that is held, JAX leaves it alone and donates a copy.
        return Lent(self.kind, self.dtype, self.shape, self.meta, self.bytes())

    def sample(self) -> Hashable:
        flat = np.asarray(self._numbers).reshape(-1)  # slicing it on the device would compile something
        return flat[:: flat.size // _SAMPLES + 1].tobytes()


class JaxRows(Rows):
    def traits(self, values: list[Any]) -> list[Iterable[Hashable]]:
        if any(value.is_deleted() for value in values):
            return [range(len(values))]
        return [map(jax.typeof, values), *(map(attrgetter(name), values) for name in ("sharding", "committed"))]

    def sharing(self, values: list[Any], others: list[LiveArray]) -> list[int]:
        return []

    def join(self, values: list[Any]) -> NDArray[np.uint8]:
        return np.concatenate([_bytes(numbers_of(value)) for value in values])


def make(saved: Array, borrow: bool) -> Any:
    dtype = jax.numpy.dtype(saved.dtype)
    if dtype.hasobject:
        raise ValueError("stored bytes cannot be objects")
    if borrow:
        return saved.bytes().view(dtype).reshape(saved.shape)
    own = empty_bytes(saved.nbytes)  # on the CPU, JAX may keep the memory that it is given
    own[:] = saved.bytes()
    array = _put(own.view(dtype).reshape(saved.shape), bool(saved.meta.get("weak")), saved.meta.get("device"))
    return jax.random.wrap_key_data(array, impl=str(saved.meta["key"])) if "key" in saved.meta else array


def _put(numbers: NDArray[Any], is_weak: bool, where: list[Any] | None) -> Any:
    """Makes an array by a private call of JAX: no public one makes a weak or uncommitted array without compiling."""
    if where is None:
        sharding: Any = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
        is_committed = jax.default_backend() != "cpu"
    else:
        sharding, is_committed = placement.sharding_of(*where[:3]), bool(where[3])
    places = sharding.addressable_devices_indices_map(numbers.shape)
    parts = [numbers[(*index, ...)] for index in places.values()]
    with jax.enable_x64(True):
        kind = update_aval_with_sharding(ShapedArray(numbers.shape, numbers.dtype, is_weak), sharding)
        return batched_device_put(kind, sharding, parts, list(places), is_committed)


def make_gone(shape: list[int], dtype: str) -> Any:
    """Makes a deleted array, like one that was donated. It still has its shape, and takes no memory."""
    array = _put(np.zeros(shape, jax.numpy.dtype(dtype)), False, None)
    array.delete()
    return array
