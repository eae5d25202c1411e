"""Models, optimizers, metrics, variables and seed generators: anything that is a set of variables."""

import random
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

from resumable.adapter import Handler, Mismatch, Role
from resumable_adapters.keras import attributes, lazy, optimizers, outlines, weights_file
from resumable_adapters.keras.structure import Structure, keras_is

_NOT_SETTINGS = frozenset({"built", "name"})
#: Steps of the paths that earlier releases did not follow. Their checkpoints lack the variables below them.
_FOLLOWED_SINCE = frozenset({"compile_loss", "keras_2_layers", "given_metrics"})


def describe(shape: Any, dtype: Any) -> str:
    return f"{getattr(dtype, 'name', str(dtype)).removeprefix('torch.')}{list(shape)}"


class VariablesHandler(Handler):
    """What is the same on every back end. A subclass says how one reads and writes a variable."""

    structure_type = Structure

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        #: The attributes in which the program has other layers, or another loss, than at the save.
        self._misfits: set[str] = set()
        if keras_is(target, "SeedGenerator"):
            self.role = Role.GENERATOR
        elif self.structure_type.is_optimizer(target):
            self.role = Role.OPTIMIZER
        elif not keras_is(target, "Metric") and not (self.structure_type.is_variable(target) and not target.shape):
            self.role = Role.WEIGHTS

    def read(self, variable: Any) -> list[Any]:
        """Returns the variable's value on each replica."""
        raise NotImplementedError

    def write(self, variable: Any, values: list[Any]) -> None:
        raise NotImplementedError

    def own(self, saved: Any) -> Any:
        """A tensor that shares no memory with the checkpoint's files."""
        raise NotImplementedError

    def sample(self, variable: Any) -> Hashable:
        raise NotImplementedError

    def watching(self) -> AbstractContextManager[None]:
        """See `lazy.watching`."""
        raise NotImplementedError

    def create(self, holder: Any, name: str, waiting: lazy.Waiting) -> bool:
        return False

    def structure(self) -> Structure:
        """Finds the variables anew, without the cache, since loading may build layers."""
        return self.structure_type(self.target)

    @cached_property
    def _structure(self) -> Structure:
        return self.structure()

    def state(self) -> dict[str, Any]:
        # In a past of format 1 or 2, `is_whole` is false, and only the scalars are there.
        state: dict[str, Any] = {"state_dict": {}, "replicas": {}, "created": {}, "is_whole": True}
        for path, variable in self._structure.variables.items():
            state["state_dict"][path], *others = self.read(variable)
            if others and not variable.trainable:
                state["replicas"][path] = others
            if (order := lazy.creation_order(variable)) is not None:
                state["created"][path] = [order, variable.trainable]
        for path, waiting in lazy.waiting_in(self.target).items():
            state["state_dict"][path], *others = waiting.values
            state["replicas"] |= {path: others} if others else {}
            state["created"][path] = [waiting.order, waiting.is_trainable]
        layers = self._structure.holders.items()
        state["frozen"] = [path for path, it in layers if keras_is(it, "Layer") and not it.trainable]
        state["built"] = {path: it.get_build_config() for path, it in layers if keras_is(it, "Model") and it.built}
        if "" in state["built"]:
            state["weights_file"] = weights_file.layout(self.target, self._structure)
        return state | optimizers.state(self._structure)

    def check(self, state: dict[str, Any]) -> None:
        live = self.structure().variables
        for path, saved in state["state_dict"].items():
            was = describe(saved.shape, saved.dtype)
            if path not in live and path not in state["created"]:
                raise Mismatch(path, was, "nothing")
            if path in live and not (
                lazy.fits(saved.shape, live[path].shape) and was == describe(saved.shape, live[path].dtype)
            ):
                raise Mismatch(path, was, describe(live[path].shape, live[path].dtype))
        for path in live.keys() - state["state_dict"].keys() if state["is_whole"] else ():
            if _FOLLOWED_SINCE.isdisjoint(path.split(".")):
                raise Mismatch(path, "nothing", describe(live[path].shape, live[path].dtype))

    def _assign(self, state: dict[str, Any]) -> None:
        live, waiting = self.structure().variables, {}
        for path, first in state["state_dict"].items():
            values = list(map(self.own, (first, *state["replicas"].get(path, ()))))
            if path in live:
                self.write(live[path], values)
                if path in state["created"]:
                    lazy.take_order(live[path], state["created"][path][0])
            else:
                waiting[path] = lazy.Waiting(values, *state["created"][path])
        lazy.expect(self, waiting, replace=state["is_whole"])
        if state["is_whole"]:
            self._build({path: config for path, config in state["built"].items() if config})

    @contextmanager
    def building(self) -> Iterator[None]:
        """Undoes the draws of initializers in the block, since the saved run made them before its save."""
        with ExitStack() as stack:
            if not lazy.is_watching():  # `Checkpoint.restore`, outside a run
                stack.enter_context(self.watching())
            stack.callback(random.setstate, random.getstate())
            yield

    def _build(self, configs: dict[str, Any]) -> None:
        """Have Keras build what it can now, from the input shapes of the first run."""
        with self.building():
            for path, layer in self.structure().holders.items():
                if path in configs and keras_is(layer, "Model") and not layer.built and lazy.waiting_in(self.target):
                    layer.build_from_config(configs[path])
                    lazy.raise_any_misfit()

    def load(self, state: dict[str, Any]) -> None:
        self._assign(state)
        self._structure = self.structure()  # building may have made layers
        for path, holder in self._structure.holders.items():  # outer ones first: a layer sets its children's
            if keras_is(holder, "Layer") and holder.trainable == (path in state["frozen"]):
                holder.trainable = path not in state["frozen"]
        optimizers.load(self.structure(), state)
        self._build_optimizers()  # a compiled model's must be there for replayed code, but a replay settles no model

    def settle(self) -> None:
        self._build_optimizers()
        for name in sorted(self._misfits):  # not before now, since the replayed code may have made the same change
            attributes.refuse_replaced(f"{type(self.target).__name__}.{name}")

    def _build_optimizers(self) -> None:
        for optimizer, variables in optimizers.buildable(self.structure()):
            with self.building():
                self.build_optimizer(optimizer, variables)

    def is_pending(self) -> bool:
        has_unbuilt_model = any(keras_is(it, "Model") and not it.built for it in self._structure.holders.values())
        return has_unbuilt_model or bool(lazy.waiting_in(self.target))

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        optimizer.build(variables)

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, holder in self._structure.holders.items():
            own = attributes.read(holder, self.structure_type.is_holder) | optimizers.parts(holder)
            found |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
        return found

    def set_attribute(self, name: str, value: Any) -> None:
        path, _, attribute = name.rpartition(".")
        holder = self._structure.holders.get(path)
        if holder is not None and not attributes.is_state(holder, attribute):
            return
        self._misfits.discard(name)
        is_unbuilt = any(lazy.is_below(waiting, path) for waiting in lazy.waiting_in(self.target))
        # What building sets, such as `is_built`, must be left for it to set.
        if holder is None or (is_unbuilt and (type(value) is bool or vars(holder).get(attribute) is None)):
            if holder is None or not outlines.is_outline(value):
                lazy.hold_back(self.target, path, holder, attribute, value)
            return
        try:
            attributes.write(holder, attribute, value, self.structure_type.is_holder)
        except outlines.Misfit:
            if not is_unbuilt and getattr(holder, "built", True):  # else building will make its layers
                self._misfits.add(name)

    def drop_attribute(self, name: str) -> None:
        path, _, attribute = name.rpartition(".")
        holder = self._structure.holders.get(path)
        if holder is None or not attributes.is_state(holder, attribute):
            return
        if not outlines.holds_any(vars(holder).get(attribute), self.structure_type.is_holder):
            vars(holder).pop(attribute, None)

    def concerns(self) -> list[str]:
        variables = self._structure.variables.values() if keras_is(self.target, "Metric") else ()
        if any(map(lazy.is_made_late, variables)):
            lazy.warn_of_late_build(self.target)
        return []

    def settings(self) -> dict[str, Any]:
        layers = self._structure.holders.items()
        frozen = [path for path, it in layers if keras_is(it, "Layer") and not it.trainable]
        found: dict[str, Any] = {"frozen_layers": len(frozen)} if keras_is(self.target, "Layer") else {}
        if (optimizer := optimizer_of(self.target)) is None:
            return found
        # Not `get_config`, which fails for a schedule that has none.
        found |= {key: it for key, it in vars(optimizer).items() if key[0] != "_" and key not in _NOT_SETTINGS}
        if keras_is(optimizer._learning_rate, "Variable"):
            found["learning_rate"] = float(optimizer._learning_rate.numpy())
        return {key: value for key, value in found.items() if isinstance(value, bool | int | float)}


def optimizer_of(holder: Any) -> Any:
    """That of a compiled model too, and the one inside a wrapper that scales the loss."""
    optimizer = holder if keras_is(holder, "Optimizer") else vars(holder).get("optimizer")
    return getattr(optimizer, "inner_optimizer", optimizer) if keras_is(optimizer, "Optimizer") else None


def weights_mark(handlers: list[VariablesHandler]) -> Hashable | None:
    # An optimizer's step count is preferred: by its weights, a model that is only being built would seem to train.
    counts: list[Hashable] = []
    for handler in handlers:
        optimizer = getattr(handler.target, "inner_optimizer", handler.target)
        if keras_is(optimizer, "Optimizer"):
            counts += map(handler.sample, handler.structure_type(optimizer._iterations).variables.values())
    if counts:
        return "steps", *counts
    models = [it for it in handlers if it.role is Role.WEIGHTS or it.structure_type.is_variable(it.target)]
    trained = [(it, variable) for it in models for variable in it.structure().variables.values() if variable.trainable]
    sampled = trained[:: len(trained) // 3 + 1] + trained[-2:]
    return ("values", *(handler.sample(variable) for handler, variable in sampled)) if models else None
