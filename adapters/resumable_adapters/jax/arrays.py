"""JAX's arrays and keys. They never change, but a compiled step frees one that is donated to it."""

import math
from collections.abc import Hashable, Iterable
from functools import cached_property
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax._src.core import ShapedArray, update_aval_with_sharding
from jax._src.interpreters.pxla import batched_device_put
from numpy.typing import NDArray

from resumable import ResumeError
from resumable.adapter import Array, Lent, LiveArray, Rows, empty_bytes
from resumable_adapters.jax import placement
from resumable_adapters.jax.blocks import Offset, blocks_of, on_host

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


def _flat(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(numbers).reshape(-1).view(np.uint8)


def _is_plain(numbers: Any) -> bool:
    """Whether NumPy can look at the array where it lies."""
    devices = numbers.sharding.device_set
    return len(devices) == 1 and numbers.is_fully_addressable and next(iter(devices)).platform == "cpu"


def _bytes(numbers: Any) -> NDArray[np.uint8]:
    """Of the whole array. If that is split over processes, of this one's blocks, one after another."""
    if _is_plain(numbers):
        return _flat(numbers)
    blocks, parts = blocks_of(numbers.sharding, numbers.shape), on_host(numbers)
    if len(parts) == 1:
        return _flat(*parts.values())
    joined = empty_bytes(sum(part.nbytes for part in parts.values()))
    target = joined.view(numbers.dtype).reshape((len(parts), *blocks.shape) if blocks.is_split else numbers.shape)
    for number, (offset, part) in enumerate(parts.items()):
        target[number if blocks.is_split else blocks.place(offset)] = part
    return joined


class JaxArray(LiveArray):
    mutable, is_transient = False, True

    def __init__(self, value: Any) -> None:
        self._numbers = numbers = numbers_of(value)
        shape = numbers.shape
        meta: dict[str, Any] = {"device": [*placement.describe(numbers.sharding), numbers.committed]}
        if _is_key(value):
            meta["key"] = _key_kind(value)
        elif value.weak_type:
            meta["weak"] = True
        if not numbers.is_fully_addressable:
            shape = _note_shards(numbers, meta)
        super().__init__("jax", str(numbers.dtype), shape, meta)
        self._value, self.identity = value, id(value)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self._numbers.dtype.itemsize)

    @property
    def is_on_host(self) -> bool:
        return all(device.platform == "cpu" for device in self._numbers.sharding.device_set)

    def bytes(self) -> NDArray[np.uint8]:
        return _bytes(self._numbers)

    def copy(self, spare: Array | None = None) -> Array:
        # On the CPU this is the array's own memory. While that is held, JAX leaves it alone and donates a copy.
        return Lent(self.kind, self.dtype, self.shape, self.meta, self.bytes())

    def sample(self) -> Hashable:
        flat = self.bytes().view(self._numbers.dtype)  # slicing it on the device would compile something
        return bytes(flat[:: flat.size // _SAMPLES + 1].tobytes())

    def fits(self, saved: Array) -> bool:
        return saved.dtype == self.dtype and saved.whole_shape == self.whole_shape

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.whole_shape)}"


def _note_shards(numbers: Any, meta: dict[str, Any]) -> tuple[int, ...]:
    """Returns the shape of what this process stores."""
    blocks = blocks_of(numbers.sharding, numbers.shape)
    if not blocks.is_split:
        return tuple(numbers.shape)
    meta["shard"] = [list(numbers.shape), *map(list, blocks.distinct)]
    if len(blocks.distinct) == 1:
        return blocks.shape
    return len(blocks.distinct), *blocks.shape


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
    sharding, is_committed = _where(saved.meta.get("device"))
    blocks = blocks_of(sharding, saved.whole_shape)
    own = {offset: _own_block(saved, offset, blocks.shape, dtype) for offset in blocks.distinct}
    kind = ShapedArray(saved.whole_shape, dtype, bool(saved.meta.get("weak")))
    array = _put(kind, sharding, {device: own[offset] for device, offset in blocks.offsets.items()}, is_committed)
    return jax.random.wrap_key_data(array, impl=str(saved.meta["key"])) if "key" in saved.meta else array


def _where(saved: list[Any] | None) -> tuple[Any, bool]:
    """The sharding, and whether the array is committed to it."""
    if saved is None:
        return jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0]), jax.default_backend() != "cpu"
    return placement.sharding_of(*saved[:3]), bool(saved[3])


def _own_block(saved: Array, offset: Offset, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """A copy, since on the CPU JAX may keep the memory that it is given."""
    own = empty_bytes(math.prod(shape) * dtype.itemsize)
    if own.size and not saved.copy_block(offset, own.reshape(*shape, dtype.itemsize)):
        raise ResumeError(
            f"this process needs a part of a {saved.dtype}{list(saved.whole_shape)} that another had at the save. "
            "Give each process the devices that it had, or make the mesh and the weights before the loops.",
            page="other-device",
        )
    return np.asarray(own.view(dtype).reshape(shape))


def _put(kind: Any, sharding: Any, parts: dict[Any, NDArray[Any]], is_committed: bool) -> Any:
    """Makes an array by a private call of JAX: no public one makes a weak or uncommitted array without compiling."""
    with jax.enable_x64(True):
        kind = update_aval_with_sharding(kind, sharding)
        return batched_device_put(kind, sharding, list(parts.values()), list(parts), is_committed)


def make_gone(shape: list[int], dtype: str) -> Any:
    """Makes a deleted array, like one that was donated. It still has its shape, and takes no memory."""
    (sharding, is_committed), zeros = _where(None), np.zeros(shape, jax.numpy.dtype(dtype))
    array = _put(
        ShapedArray(zeros.shape, zeros.dtype), sharding, dict.fromkeys(sharding.device_set, zeros), is_committed
    )
    array.delete()
    return array
