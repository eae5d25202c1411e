"""TensorFlow's own holders of variables, beside Keras's. A `tf.Module`'s `.variables` misses models and generators."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from resumable_adapters.keras.structure import Structure, backend, keras_is

_HOLDERS = (
    tf.Variable,
    tf.Module,
    tf.random.Generator,
    tf.train.ExponentialMovingAverage,
    tf.compat.v1.train.Optimizer,
)


class TensorFlowStructure(Structure):
    @staticmethod
    def is_holder(value: Any) -> bool:
        return issubclass(type(value), _HOLDERS) or (Structure.is_holder(value) and backend() == "tensorflow")

    @staticmethod
    def is_variable(value: Any) -> bool:
        return issubclass(type(value), tf.Variable) or Structure.is_variable(value)

    @staticmethod
    def is_optimizer(value: Any) -> bool:
        return issubclass(type(value), tf.compat.v1.train.Optimizer) or Structure.is_optimizer(value)

    def _variable(self, value: Any) -> Any:
        return value._value if keras_is(value, "Variable") else value

    def _children(self, holder: Any) -> Iterator[tuple[str, Any]]:
        if Structure.is_holder(holder):
            yield from super()._children(holder)
        elif isinstance(holder, tf.compat.v1.train.Optimizer):
            yield "slots", {name: list(slots.values()) for name, slots in holder._slots.items()}
            yield "powers", {name: variable for (name, _), variable in holder._non_slot_dict.items()}
        elif isinstance(holder, tf.train.ExponentialMovingAverage):
            yield "averages", list(holder._averages.values())
        elif isinstance(holder, tf.random.Generator):
            yield "state", holder.state
        else:
            yield from ((name, value) for name, value in vars(holder).items() if not name.startswith("_self_"))
            yield "keras_2_layers", keras_2_layers(holder)


def keras_2_layers(holder: Any) -> Any:
    """What a layer of Keras 2 holds, which is a `tf.Module` but may have no attribute for it. None for any other."""
    return vars(holder).get("_self_tracked_trackables")


def replicas(variable: Any) -> list[Any]:
    """A variable's copies under `tf.distribute`. Metrics and batch statistics differ between them."""
    return list(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else [variable]
