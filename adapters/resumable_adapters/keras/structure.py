"""Finds an object's variables, each under a path that is the same in every process.

Names will not do (`dense`, `dense_1`), and neither will `.variables`: a model's misses its metrics.
"""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

#: Keras's own lists, for whatever has no attribute of its own.
_LISTS = ("_trainable_variables", "_non_trainable_variables", "_variables", "_seed_generators", "_metrics")
_NOT_STRUCTURE = ("_functional", "_tracker", "_save_counter", "_layers", *_LISTS)
_HOLDERS = ("Layer", "Metric", "Optimizer", "Variable", "SeedGenerator", "CompileLoss")
_MOST_ITEMS, _MOST_NESTED = 10_000, 4  # of a container that is searched for variables


@lru_cache(maxsize=1024)
def _kinds(cls: type) -> frozenset[str]:
    """Returns the names of the Keras classes that `cls` inherits from, without importing Keras."""
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith("keras.src."))


def keras_is(value: Any, *names: str) -> bool:
    return not _kinds(cast(Hashable, type(value))).isdisjoint(names)


def backend() -> str | None:
    """Returns the name of Keras's back end, or None unless Keras 3 has been imported."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return config.backend() if config else None


class Structure:
    """An object's variables and their holders, by path. A back end with holders of its own subclasses this."""

    def __init__(self, root: Any) -> None:
        self.variables: dict[str, Any] = {}
        self.wrappers: dict[str, Any] = {}  # each variable as the program holds it
        self.holders: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self._add("value" if self.is_variable(root) else "", root, 0)

    @staticmethod
    def is_holder(value: Any) -> bool:
        return keras_is(value, *_HOLDERS)

    @staticmethod
    def is_variable(value: Any) -> bool:
        return keras_is(value, "Variable")

    @staticmethod
    def is_optimizer(value: Any) -> bool:
        return keras_is(value, "Optimizer")

    def _variable(self, value: Any) -> Any:
        """Returns the object to read and write for a variable, or None if it has no value yet."""
        return None if value._value is None else value

    def _children(self, holder: Any) -> Iterator[tuple[str, Any]]:
        if keras_is(holder, "Optimizer"):
            yield "inner_optimizer", getattr(holder, "inner_optimizer", None)
            yield "variables", list(holder._variables)
            return
        if keras_is(holder, "CompileMetrics"):
            yield "given_metrics", given_metrics(holder)
        is_graph = keras_is(holder, "Sequential", "Function")  # its other containers are keyed by name
        module = type(holder).__module__
        for name, value in attributes_of(holder).items():
            is_own = not is_graph and not module.startswith("keras.src.models")
            is_public = not name.startswith("_") or module.partition(".")[0] != "keras"
            if name not in _NOT_STRUCTURE and (self.is_holder(value) or (is_own and is_public)):
                yield name.lstrip("_"), value
        yield "layers", list(holder.layers if keras_is(holder, "Sequential") else getattr(holder, "_layers", ()))
        yield from ((name.lstrip("_"), list(getattr(holder, name, ()))) for name in _LISTS)

    def _add(self, path: str, value: Any, depth: int) -> None:
        if self.is_holder(value):
            if id(value) in self.paths:
                return
            while path in self.variables or path in self.holders:
                path += "'"
            self.paths[id(value)] = path
            if not self.is_variable(value):
                self.holders[path] = value
                for name, child in self._children(value):
                    self._add(f"{path}.{name}".lstrip("."), child, 0)
            elif (variable := self._variable(value)) is not None:
                self.variables[path], self.wrappers[path] = variable, value
        elif (
            depth < _MOST_NESTED
            and isinstance(value, Mapping | Sequence)
            and not isinstance(value, str | bytes | range)
        ):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for place, (key, item) in enumerate(list(items) if len(value) < _MOST_ITEMS else []):
                self._add(f"{path}.{key if isinstance(key, str | int) else place}", item, depth + 1)


def given_metrics(compiled: Any) -> list[Any]:
    """The objects that `compile` was given, if they had variables before Keras had put them in its lists.

    That is settled at the first look. For any other, the path through those lists holds in every launch.
    """
    given = sys.modules["keras"].tree.flatten([compiled._user_metrics, compiled._user_weighted_metrics])
    early = [place for place, it in enumerate(given) if not compiled.built and keras_is(it, "Metric") and it.variables]
    return [given[place] for place in vars(compiled).setdefault("_resumable_given", tuple(early))]


def attributes_of(holder: Any) -> dict[str, Any]:
    """On PyTorch a layer is a module, and keeps the attributes that are modules apart."""
    found = dict(vars(holder))
    if keras_is(holder, "TorchLayer"):
        found |= found.pop("_modules")
    return found
