"""Eager tensors. They never change, so holding one is as good as a copy."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.distribute.values import PerReplica

from resumable.adapter import Array, LiveArray

_SAMPLES = 64


def _is_eager(value: Any) -> bool:
    return issubclass(type(value), tf.Tensor) and not tf.is_symbolic_tensor(value)


def is_numeric(value: Any) -> bool:
    return _is_eager(value) and bool(value.dtype.is_numeric or value.dtype.is_bool)


def on_host(tensor: Any) -> NDArray[Any]:
    """Returns the tensor as a NumPy array, without a copy if it is on the CPU."""
    return np.asarray(tensor._numpy())


class TensorArray(LiveArray):
    mutable = False

    def __init__(self, tensor: Any) -> None:
        super().__init__("tensorflow", tensor.dtype.name, tuple(tensor.shape), {})
        self.tensor, self.identity = tensor, id(tensor)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * int(self.tensor.dtype.size)

    def bytes(self) -> NDArray[np.uint8]:
        return on_host(self.tensor).reshape(-1).view(np.uint8)

    def copy(self, spare: Array | None = None) -> Array:
        # On a device, holding the tensor would make the next update allocate a second one there.
        return self if "CPU" in self.tensor.device else Array(self.kind, self.dtype, self.shape, {}, self.bytes())

    def sample(self) -> Hashable:
        flat = on_host(self.tensor).reshape(-1)
        return flat[:: flat.size // _SAMPLES + 1].tobytes()


def make(saved: Array, borrow: bool) -> Any:
    dtype = tf.as_dtype(saved.dtype)
    if not (dtype.is_numeric or dtype.is_bool):
        raise ValueError(f"{saved.dtype} is no numeric dtype")
    view = saved.bytes().view(dtype.as_numpy_dtype).reshape(saved.shape)
    return view if borrow else tf.constant(view.copy(), dtype)


def reduce(value: Any) -> list[Any] | None:
    if _is_eager(value) and value.dtype == tf.string:
        return ["strings", list(value.shape), tf.reshape(value, [-1]).numpy().tolist()]
    if type(value) is tf.DType:
        return ["dtype", value.name]
    if type(value) is tf.TensorShape and value.rank is not None:
        return ["shape", value.as_list()]
    return ["replicas", list(value.values)] if type(value) is PerReplica else None


def rebuild(data: list[Any]) -> Any:
    match data:
        case ["strings", shape, items]:
            return tf.reshape(tf.constant(items, tf.string), shape)
        case ["dtype", name]:
            return tf.as_dtype(name)
        case ["shape", sizes]:
            return tf.TensorShape(sizes)
        case ["replicas", values]:
            return PerReplica(values)
    raise ValueError("unknown TensorFlow value")
