"""Modules, variables and generators, and Keras's objects when TensorFlow is their back end."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from resumable.adapter import Handler, Role
from resumable_adapters.keras import lazy, objects
from resumable_adapters.tensorflow import checkpoints, creation, data, randomness, tensors
from resumable_adapters.tensorflow.structure import TensorFlowStructure, keras_2_layers, replicas

_KERAS_2 = (
    "It is of Keras 2, which is not supported. Its variables are saved, but other state may not be, and an optimizer "
    "must be built before the loops. Use Keras 3, or check this script with `resumable drill`."
)


class _Session(Handler):
    def state(self) -> dict[str, Any]:
        return {}

    def concerns(self) -> list[str]:
        return ["TensorFlow's sessions and graph mode are not saved at all. Train eagerly, or with tf.function."]


def handler(value: Any) -> Handler | None:
    if issubclass(type(value), tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        return _Session(value)
    return OnTensorFlow(value) if TensorFlowStructure.is_holder(value) else checkpoints.handler(value)


def is_machinery(value: Any) -> bool:
    """Traced functions, graphs, strategies and specs. What they keep is a cache, or is in variables."""
    kinds = (tf.types.experimental.Callable, tf.Graph, tf.GradientTape, tf.TypeSpec)
    return issubclass(type(value), (*kinds, *checkpoints.STATUSES)) or (
        type(value).__module__.startswith(("tensorflow.python.distribute.", "tensorflow.python.ops.summary_ops"))
        and not isinstance(value, Iterator | tf.distribute.DistributedValues)
    )


class OnTensorFlow(objects.VariablesHandler):
    borrows = True
    structure_type = TensorFlowStructure

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if isinstance(target, tf.random.Generator):
            self.role = Role.GENERATOR

    def read(self, variable: Any) -> list[Any]:
        return [replica.read_value() for replica in replicas(variable)]

    def write(self, variable: Any, values: list[Any]) -> None:
        if not data.is_written_by_a_pipeline(variable):
            creation.assign(variable, values)

    def is_pending(self) -> bool:
        """A variable that a pipeline writes gets its value as the pipeline is read again."""
        return super().is_pending() or any(map(data.is_written_by_a_pipeline, self._structure.variables.values()))

    def own(self, saved: Any) -> Any:
        return tf.constant(np.array(saved))

    def sample(self, variable: Any) -> Hashable:
        value = replicas(variable)[0].read_value()
        return tensors.TensorArray(value).sample() if tensors.is_numeric(value) else None

    def watching(self) -> AbstractContextManager[None]:
        return creation.watching()

    def _assign(self, state: dict[str, Any]) -> None:
        checkpoints.forget_deferred_restores(self._structure.holders.values())
        super()._assign(state)
        randomness.keep_last_draw(lazy.is_waiting())

    @contextmanager
    def building(self) -> Iterator[None]:
        randomness.keep_last_draw(lazy.is_waiting())
        with randomness.preserved(), super().building():
            yield

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        with nullcontext() if tf.distribute.has_strategy() else optimizer._distribution_strategy.scope():
            optimizer.build(variables)

    def create(self, holder: Any, name: str, waiting: lazy.Waiting) -> bool:
        is_plain = isinstance(holder, tf.Module) and name.isidentifier() and not name.startswith("__")
        if is_plain:
            setattr(holder, name, tf.Variable(waiting.values[0], trainable=waiting.is_trainable))
        return is_plain

    def concerns(self) -> list[str]:
        is_old = any(keras_2_layers(it) is not None for it in self._structure.holders.values())
        return super().concerns() + [_KERAS_2] * is_old


def weights_mark(values: list[Any]) -> Hashable | None:
    return objects.weights_mark([OnTensorFlow(value) for value in values if TensorFlowStructure.is_holder(value)])
