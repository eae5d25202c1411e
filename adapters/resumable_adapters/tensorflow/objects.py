"""Models, optimizers, metrics, modules, variables and generators: anything that is a set of variables."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from resumable.adapter import Handler, Mismatch, Role, is_user_module
from resumable_adapters.tensorflow import data, lazy, tensors
from resumable_adapters.tensorflow.structure import (
    Structure,
    is_holder,
    is_optimizer,
    is_variable,
    keras_is,
    replicas,
)

_KERAS_OWN = frozenset(
    """built call_signature_parameters name input_spec supports_jit activity_regularizer autocast compiled loss
    steps_per_execution history stop_training train_function test_function predict_function compiled_metrics""".split()
)


def handler(value: Any) -> Handler | None:
    if issubclass(type(value), tf.train.Checkpoint):
        return _Holder(value)
    return VariablesHandler(value) if is_holder(value) else None


def is_machinery(value: Any) -> bool:
    """Traced functions, graphs, strategies and specs. What they keep is a cache, or is in variables."""
    kinds = (tf.types.experimental.Callable, tf.Graph, tf.GradientTape, tf.TypeSpec, tf.train.CheckpointManager)
    return issubclass(type(value), kinds) or (
        type(value).__module__.startswith(("tensorflow.python.distribute.", "tensorflow.python.ops.summary_ops"))
        and not isinstance(value, Iterator | tf.distribute.DistributedValues)
    )


class _Holder(Handler):
    """`tf.train.Checkpoint` only leads to other objects."""

    def state(self) -> dict[str, Any]:
        return {}

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.target).items() if not name.startswith("_")}


def _describe(shape: Any, dtype: Any) -> str:
    return f"{tf.as_dtype(dtype).name}{list(shape)}"


class VariablesHandler(Handler):
    borrows = True

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if isinstance(target, tf.random.Generator) or keras_is(target, "SeedGenerator"):
            self.role = Role.GENERATOR
        elif is_optimizer(target):
            self.role = Role.OPTIMIZER
        elif not keras_is(target, "Metric") and not (is_variable(target) and not target.shape):
            self.role = Role.WEIGHTS

    @cached_property
    def _structure(self) -> Structure:
        return Structure(self.target)

    def _state(self, only_scalars: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"state_dict": {}, "replicas": {}, "created": {}}
        for path, variable in self._structure.variables.items():
            if not (only_scalars and variable.shape):
                first, *others = (replica.read_value() for replica in replicas(variable))
                state["state_dict"][path] = first
                if others and not variable.trainable:
                    state["replicas"][path] = others
                if (order := lazy.creation_order(variable)) is not None:
                    state["created"][path] = [order, variable.trainable]
        for path, waiting in lazy.waiting_in(self.target).items() if not only_scalars else ():
            state["state_dict"][path], *others = waiting.values
            state["replicas"] |= {path: others} if others else {}
            state["created"][path] = [waiting.order, waiting.is_trainable]
        layers = self._structure.holders.items()
        state["frozen"] = [path for path, it in layers if keras_is(it, "Layer") and not it.trainable]
        if not only_scalars:
            state["built"] = {path: it.get_build_config() for path, it in layers if keras_is(it, "Model") and it.built}
        return state | {"is_whole": not only_scalars}

    def state(self) -> dict[str, Any]:
        return self._state(only_scalars=False)

    def brief(self) -> dict[str, Any]:
        return self._state(only_scalars=self.role <= Role.OPTIMIZER)

    def check(self, state: dict[str, Any]) -> None:
        live = Structure(self.target).variables
        for path, saved in state["state_dict"].items():
            was = _describe(saved.shape, saved.dtype)
            if path not in live and path not in state["created"]:
                raise Mismatch(path, was, "nothing")
            if path in live and not (
                live[path].shape.is_compatible_with(saved.shape) and live[path].dtype == saved.dtype
            ):
                raise Mismatch(path, was, _describe(live[path].shape, live[path].dtype))
        for path in live.keys() - state["state_dict"].keys() if state["is_whole"] else ():
            raise Mismatch(path, "nothing", _describe(live[path].shape, live[path].dtype))

    def preview(self, state: dict[str, Any]) -> None:
        if self.role <= Role.OPTIMIZER:
            self._assign(state)

    def _assign(self, state: dict[str, Any]) -> None:
        live, waiting = Structure(self.target).variables, {}
        for path, first in state["state_dict"].items():
            values = [tf.constant(np.array(value)) for value in (first, *state["replicas"].get(path, ()))]
            if path not in live:
                waiting[path] = lazy.Waiting(values, *state["created"][path])
            elif not data.is_written_by_a_pipeline(live[path]):
                lazy.assign(live[path], values)
        lazy.expect(self.target, waiting, replace=state["is_whole"])
        if state["is_whole"]:
            lazy.build(self.target, {path: config for path, config in state["built"].items() if config})

    def load(self, state: dict[str, Any]) -> None:
        self._assign(state)
        for path, holder in self._structure.holders.items():  # outer ones first: a layer sets its children's
            if keras_is(holder, "Layer") and holder.trainable == (path in state["frozen"]):
                holder.trainable = path not in state["frozen"]

    def attributes(self) -> dict[str, Any]:
        found = {}
        for path, holder in self._structure.holders.items():
            is_users = is_user_module(type(holder).__module__)
            for name, value in vars(holder).items():
                is_own = not name.startswith(_private_prefixes(holder)) and name not in _KERAS_OWN
                # Of Keras's own, the numbers that a schedule may turn, such as a dropout's rate.
                if is_own and (not _has_holder(value) if is_users else type(value) is float):
                    found[f"{path}.{name}".lstrip(".")] = value
        return found

    def set_attribute(self, name: str, value: Any) -> None:
        path, _, attribute = name.rpartition(".")
        holder = self._structure.holders.get(path)
        is_unbuilt = any(waiting.startswith(path) for waiting in lazy.waiting_in(self.target))
        # What building sets, such as `is_built`, must be left for it to set.
        is_building = is_unbuilt and (type(value) is bool or vars(holder or self).get(attribute) is None)
        if holder is None or attribute.startswith(_private_prefixes(holder)):
            return
        if is_building:
            lazy.hold_back(holder, attribute, value)
        else:
            vars(holder)[attribute] = value

    def settings(self) -> dict[str, Any]:
        if not keras_is(self.target, "Optimizer"):
            return {}
        config = getattr(self.target, "inner_optimizer", self.target).get_config()
        return {key: value for key, value in config.items() if isinstance(value, bool | int | float)}


def _private_prefixes(holder: Any) -> tuple[str, ...]:
    return ("__", "_self_", "_name", "_scope_name") if isinstance(holder, tf.Module) else ("_",)


def _has_holder(value: Any) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, Sequence) else ()
    is_text = isinstance(value, str | bytes)
    return is_holder(value) or (not is_text and any(_has_holder(item) for item, _ in zip(items, range(8))))


def weights_mark(values: list[Any]) -> Hashable | None:
    # An optimizer's count is preferred: it does not take a model that builds itself for one that trains.
    optimizers = (getattr(value, "inner_optimizer", value) for value in values if keras_is(value, "Optimizer"))
    counts = [int(replicas(optimizer._iterations.value)[0].read_value()) for optimizer in optimizers]
    if counts:
        return "steps", *counts
    models = [value for value in values if isinstance(value, tf.Module | tf.Variable) or keras_is(value, "Layer")]
    trained = [variable for model in models for variable in Structure(model).variables.values() if variable.trainable]
    sampled = trained[:: len(trained) // 3 + 1] + trained[-2:]
    return (
        ("values", *(tensors.TensorArray(replicas(it)[0].read_value()).sample() for it in sampled)) if models else None
    )
