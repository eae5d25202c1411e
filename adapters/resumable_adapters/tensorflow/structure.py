"""Finds an object's variables, each under a path that is the same in every process.

Names will not do (`dense`, `dense_1`), and neither will `.variables`: a `tf.Module`'s misses Keras models
and generators, and a Keras model's misses raw variables, modules and metrics.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import tensorflow as tf

#: Keras's own lists, for whatever has no attribute of its own.
_LISTS = ("_trainable_variables", "_non_trainable_variables", "_variables", "_seed_generators", "_metrics")
_NOT_STRUCTURE = ("_functional", "_tracker", "_save_counter")


_KERAS = {"Layer", "Model", "Sequential", "Function", "Metric", "Optimizer", "Variable", "SeedGenerator"}


@lru_cache(maxsize=1024)
def _kinds(cls: type) -> frozenset[str]:
    """By name, so that Keras is never imported for a program that does not use it."""
    kinds = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("keras.src.")} & _KERAS
    if "Variable" in kinds or issubclass(cls, tf.Variable):
        kinds.add("variable")
    if "Optimizer" in kinds or issubclass(cls, tf.compat.v1.train.Optimizer):
        kinds.add("optimizer")
    if kinds - {"Function"} or issubclass(cls, tf.Module | tf.random.Generator | tf.train.ExponentialMovingAverage):
        kinds.add("holder")
    return frozenset(kinds)


def keras_is(value: Any, *names: str) -> bool:
    return not _kinds(cast(Hashable, type(value))).isdisjoint(names)


def is_variable(value: Any) -> bool:
    return keras_is(value, "variable")


def is_optimizer(value: Any) -> bool:
    return keras_is(value, "optimizer")


def is_holder(value: Any) -> bool:
    return keras_is(value, "holder")


def _children(holder: Any) -> Iterator[tuple[str, Any]]:
    if keras_is(holder, "Optimizer"):
        yield "inner_optimizer", getattr(holder, "inner_optimizer", None)
        yield "variables", list(holder._variables)
    elif isinstance(holder, tf.compat.v1.train.Optimizer):
        yield "slots", {name: list(slots.values()) for name, slots in holder._slots.items()}
        yield "powers", {name: variable for (name, _), variable in holder._non_slot_dict.items()}
    elif isinstance(holder, tf.train.ExponentialMovingAverage):
        yield "averages", list(holder._averages.values())
    elif isinstance(holder, tf.random.Generator):
        yield "state", holder.state
    elif keras_is(holder, "Layer", "Metric", "SeedGenerator"):
        is_graph = keras_is(holder, "Sequential", "Function")  # its other containers are keyed by name
        for name, value in list(vars(holder).items()):
            is_own = not is_graph and not type(holder).__module__.startswith("keras.src.models")
            is_public = not name.startswith("_") or type(holder).__module__.partition(".")[0] != "keras"
            if name not in (*_NOT_STRUCTURE, *_LISTS, "_layers") and (is_holder(value) or (is_own and is_public)):
                yield name.lstrip("_"), value
        yield (
            "layers",
            list(holder.layers if keras_is(holder, "Sequential") else getattr(holder, "_layers", ())),
        )
        yield from ((name.lstrip("_"), list(getattr(holder, name, ()))) for name in _LISTS)
    else:
        yield from ((name, value) for name, value in vars(holder).items() if not name.startswith("_self_"))


class Structure:
    def __init__(self, root: Any) -> None:
        self.variables: dict[str, Any] = {}  # TensorFlow's own, inside Keras's
        self.holders: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self._add("" if not is_variable(root) else "value", root, 0)

    def _add(self, path: str, value: Any, depth: int) -> None:
        if is_holder(value):
            if id(value) in self.paths:
                return
            while path in self.variables or path in self.holders:
                path += "'"
            self.paths[id(value)] = path
            if not is_variable(value):
                self.holders[path] = value
                for name, child in _children(value):
                    self._add(f"{path}.{name}".lstrip("."), child, 0)
            elif (inner := value._value if keras_is(value, "Variable") else value) is not None:
                self.variables[path] = inner
        elif depth < 4 and isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes | range):
            items = (
                list(value.items() if isinstance(value, Mapping) else enumerate(value)) if len(value) < 10_000 else []
            )
            for place, (key, item) in enumerate(items):
                self._add(f"{path}.{key if isinstance(key, str | int) else place}", item, depth + 1)


def replicas(variable: Any) -> list[Any]:
    """A variable's copies under `tf.distribute`. Metrics and batch statistics differ between them."""
    return list(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else [variable]
