"""Optimizers, and the gradient scaler."""

import numbers
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from resumable.adapter import Mismatch, Role, StatefulHandler, preserving_generators
from resumable_adapters.torch import arrays, devices, keys, mapped, placing, sameness, tensors

_SCALARS = (bool, int, float, str, tuple)
_OPTIONS = (torch.Tensor, str, numbers.Number, torch.dtype, np.generic)
_IF_FROZEN = ". To freeze a layer, leave it in the optimizer, which skips it"
_rebuilt: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a group's plain values. Objects and functions in a group are restored as attributes instead."""
    return {key: it for key, it in group.items() if _is_option(it)}


def _is_option(value: Any) -> bool:
    if type(value) in (list, tuple):
        one_of_each_type = dict(zip(map(type, value), value))  # a group may list thousands of parameters
        is_nested = list in one_of_each_type or tuple in one_of_each_type
        return all(map(_is_option, value if is_nested else one_of_each_type.values()))
    return value is None or isinstance(value, _OPTIONS)


def plain(value: Any) -> Any:
    """A rate may be a tensor, for the sake of a compiled step."""
    return value.item() if isinstance(value, torch.Tensor) and not value.dim() and not value.is_meta else value


def group_settings(optimizer: Optimizer) -> Iterator[tuple[str, int, str, Any]]:
    """The name of each, its group's place, its key and its value. Under a schedule, `lr` is the rate it began with."""
    groups = optimizer.param_groups
    for place, group in enumerate(groups):
        for key, value in (group | {"lr": group.get("initial_lr", group.get("lr"))}).items():
            value = plain(value) if key == "lr" else value
            if isinstance(value, _SCALARS) and key != "initial_lr":
                yield key if len(groups) == 1 else f"param_groups[{place}].{key}", place, key, value


def _local_optimizer(optimizer: Any) -> Any:
    """`ZeroRedundancyOptimizer` keeps this rank's share in an optimizer of its own."""
    module = sys.modules.get("torch.distributed.optim")
    return optimizer.optim if module and isinstance(optimizer, module.ZeroRedundancyOptimizer) else optimizer


class OptimizerHandler(StatefulHandler):
    """`load_state_dict` would round the state to its parameter's dtype, and replace the groups that a
    program may hold. So it is called only if a subclass's `state_dict` shows that something is still missing."""

    role = Role.OPTIMIZER
    borrows_if_plain = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._local = _local_optimizer(optimizer)
        cls = type(self._local)
        self.borrows = cls.load_state_dict is Optimizer.load_state_dict and cls.state_dict is Optimizer.state_dict
        self.is_complete = self._local is optimizer
        self._held: Any = None  # the optimizer's own `state`, from `load` until `settle`
        self._unchecked: dict[str, Any] | None = None  # a wrapper's saved state, from `load` until `settle`
        self._found = vars(self._local).get("state")  # a wrapper that is loaded first may replace it

    def _layout(self) -> list[int]:
        return [len(group["params"]) for group in self.target.param_groups]

    def _settings(self) -> dict[str, Any]:
        groups = [
            {key: it for key, it in _options(group).items() if key != "params"} for group in self.target.param_groups
        ]
        return {"groups": groups, "has_stepped": getattr(self.target, "_opt_called", False)}

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = keys.by_place(self._state(), _parameters(self.target))
        return state

    def _state(self) -> dict[str, Any]:
        if not self.borrows and self._local is self.target:
            return self._settings() | {"state_dict": self.target.state_dict(), "raw": self._raw()}
        if self._local is self.target:
            saved = self.target.state_dict()
            saved["param_groups"] = list(map(_options, saved["param_groups"]))
            has_numbers = any(type(key) is int for key in self._own_state())
            return self._settings() | {"state_dict": saved} | ({"raw": self._raw()} if has_numbers else {})
        places = iter(range(len(_parameters(self.target))))
        groups = [group | {"params": [next(places) for _ in group["params"]]} for group in self.target.param_groups]
        return self._settings() | {"state_dict": {"state": self._raw(), "param_groups": groups}}

    def _raw(self) -> dict[Any, Any]:
        """The state just as it is held, by each parameter's place."""
        held = self._own_state()
        places = {id(parameter): place for place, parameter in enumerate(_parameters(self.target))}
        found = {place: entry for key, entry in held.items() if (place := places.get(id(key))) is not None}
        # A number that is itself a key goes in a tuple, to tell it from a place.
        return found | {(key,) if type(key) is int else key: it for key, it in held.items() if type(key) in (str, int)}

    def _own_state(self) -> Any:
        return self._local.state if self._held is None else self._held

    def check(self, state: dict[str, Any]) -> None:
        saved = state.get("state_dict", {}).get("param_groups")
        if saved is not None and (sizes := [len(group["params"]) for group in saved]) != self._layout():
            raise Mismatch("param_groups", f"groups of {sizes} parameters", f"groups of {self._layout()}{_IF_FROZEN}")

    def load(self, state: dict[str, Any]) -> None:
        state = keys.by_parameter(state, _parameters(self.target))
        if "state_dict" in state and self.borrows:
            self._load_state(state["raw"] if "raw" in state else state["state_dict"]["state"])
        elif "raw" in state:
            self._load_state(state["raw"])
        elif self.borrows:
            self._held = self._own_state()
        self._load_options(state)
        # A rebuilt one has all its attributes, and a class that the checkpoint chose.
        if "state_dict" not in state or self.borrows or self.target in _rebuilt:
            return
        if self._wrapped():  # those may be loaded after this one
            self._unchecked = state
        else:
            self._load_the_rest(state)

    def _load_options(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.target.param_groups, state["groups"]):
            for key, value in saved.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    arrays.assign(group[key], value)
                else:
                    group[key] = devices.owned(value) if isinstance(value, torch.Tensor) else value
        if state["has_stepped"]:  # or a scheduler would warn that it was stepped first
            self.target._opt_called = True

    def _wrapped(self) -> list[Optimizer]:
        return [it for it in self.attributes().values() if isinstance(it, Optimizer)]

    def _load_the_rest(self, state: dict[str, Any]) -> None:
        """Calls a subclass's own load, unless what has been written is all that there is to its `state_dict`."""
        is_written = "raw" in state and not self.is_loaded_alone
        if is_written and sameness.is_same(self.target.state_dict(), state["state_dict"]):
            return
        groups = self.target.param_groups
        before = [(it, dict(vars(it))) for it in (self.target, *self._wrapped())]
        self.target.load_state_dict(tree_map_only(torch.Tensor, devices.owned_if_borrowed, state["state_dict"]))
        for optimizer, attributes in before:
            _undo_copying(optimizer, attributes)
        if "raw" in state:
            if "param_groups" in vars(self.target):
                self.target.param_groups = groups
            self._load_state(state["raw"])
        self._load_options(state)

    @mapped.at_one_look()
    def _load_state(self, saved: dict[Any, Any]) -> None:
        """Loads the state in place, down to each tensor, since the program may hold any of them."""
        self._held = held = self._own_state() if self._found is None else self._found
        mine, place = set(map(id, _parameters(self._local))), 0
        strangers = [key for key in held if isinstance(key, torch.Tensor) and id(key) not in mine]
        # An earlier load may have left names and numbers as keys. They come back below, in their order.
        for gone in [*strangers, *(key for key in held if type(key) in (str, int))]:
            del held[gone]
        for group in self.target.param_groups:
            is_on_device = group.get("capturable") or group.get("fused")
            for parameter in group["params"]:
                old = held.pop(parameter, {})
                if place in saved and id(parameter) in mine:
                    _refill(old, saved[place], parameter, bool(is_on_device))
                    held[parameter] = old
                place += 1
        parameters = _parameters(self.target)
        for key in (parameters[key] for key in saved if type(key) is int and 0 <= key < len(parameters)):
            if key in held:  # they are in the order of their first gradients
                held[key] = held.pop(key)
        for key in (key for key in saved if type(key) is not int):
            held[key[0] if type(key) is tuple else key] = _placed(saved[key], torch.empty(0), None)

    def settle(self) -> None:
        state, self._unchecked = self._unchecked, None
        if state is not None:
            with preserving_generators():
                self._load_the_rest(state)
        # An object around this one may have called its `load_state_dict`, which replaces the state by a rounded copy.
        if self._held is not None and "state" in vars(self._local):
            self._local.state = self._held
        self._held = None

    def attributes(self) -> dict[str, Any]:
        if not self.is_complete:
            return {}
        own = super().attributes().items()
        is_ours = (self._is_bookkeeping(name, it) for name, it in own)
        return {name: it for (name, it), skipped in zip(own, is_ours) if not skipped}

    def _is_bookkeeping(self, name: str, value: Any) -> bool:
        """Whether an attribute needs no saving here. A scheduler wraps `step` only to warn of calls out of order."""
        is_empty_hooks = name.startswith("_optimizer_") and not value
        return (
            is_empty_hooks
            or name in ("state", "_opt_called", "_zero_grad_profile_name")
            or (name == "step" and hasattr(value, "_wrapped_by_lr_sched"))
            or name.startswith("_warned")
        )

    def drop_attribute(self, name: str) -> None:
        if name.startswith("_optimizer_"):
            vars(self.target)[name] = OrderedDict()
        else:
            super().drop_attribute(name)

    def runs(self, name: str) -> bool:
        return name.startswith("_optimizer_") or super().runs(name)

    def parts(self) -> dict[str, Any]:
        found = {"state": self._own_state()}
        for place, entry in self._raw().items():
            if not isinstance(entry, dict):
                continue
            found[prefix := f"state.{place}"] = entry
            for key, value in entry.items():
                if isinstance(value, torch.Tensor):
                    found[f"{prefix}.{key}"] = value
        return found

    def trained(self) -> list[Any]:
        return _parameters(self.target)

    def layout(self) -> Hashable | None:
        return tuple(self._layout())

    def settings(self) -> dict[str, Any]:
        return {name: value for name, _, _, value in group_settings(self.target)}

    def concerns(self) -> list[str]:
        values = (it for entry in self._own_state().values() if isinstance(entry, dict) for it in entry.values())
        held = (
            it
            for value in values
            if not isinstance(value, torch.Tensor)
            for it in getattr(value, "__dict__", {}).values()
        )
        if not any(isinstance(it, torch.nn.Parameter) for it in held):
            return []
        return [
            "an object in its state holds a parameter, and would get a copy of it. Pass it the parameter at each step."
        ]

    def is_sharded(self) -> bool:
        return self._local is not self.target

    def joint_keys(self) -> list[str]:
        return [] if self.is_sharded() else ["state_dict"]


def _undo_copying(optimizer: Optimizer, before: dict[str, Any]) -> None:
    """Puts back the state and the groups that a load has only replaced by rounded copies. The program may hold them."""
    now = vars(optimizer)
    for name in ("state", "param_groups"):
        if name in before and sameness.is_same(now.get(name), before[name], rounded=True):
            now[name] = before[name]


def blank(cls: Any) -> Optimizer:
    optimizer: Optimizer = object.__new__(cls)
    Optimizer.__setstate__(optimizer, {"defaults": {}, "state": defaultdict(dict), "param_groups": []})
    _rebuilt.add(optimizer)
    return optimizer


def _refill(state: dict[str, Any], saved: dict[str, Any], parameter: torch.Tensor, is_on_device: bool) -> None:
    """PyTorch keeps its counters on the host, unless the optimizer `is_on_device`."""
    fresh = {
        key: _placed(value, parameter, state.get(key), is_on_device or key not in ("step", "mu_product"))
        for key, value in saved.items()
    }
    state.clear()
    state.update(fresh)


def _placed(value: Any, parameter: torch.Tensor, existing: Any, follows: bool = True) -> Any:
    """Copies a saved value of optimizer state. A scalar tensor falls back on the parameter's device if `follows`."""
    if tensors.is_wrapper(value):
        return value.to(parameter.device)
    if isinstance(value, torch.Tensor) and value.dim() and devices.home(value, parameter.device) == parameter.device:
        return placing.placed_like(value, parameter, existing)
    if isinstance(value, torch.Tensor):
        if tensors.is_dense(existing) and (existing.shape, existing.dtype) == (value.shape, value.dtype):
            arrays.assign(existing, value)
            return existing
        return devices.owned(value, parameter.device if follows else value.device)
    if type(value) is dict:
        return {key: _placed(item, parameter, None) for key, item in value.items()}
    return type(value)(_placed(item, parameter, None) for item in value) if type(value) in (list, tuple) else value


class ScalerHandler(StatefulHandler):
    def state(self) -> dict[str, Any]:
        scale = self.target._scale if self.target.is_enabled() else None
        return super().state() | {"device": None if scale is None else devices.saved_name(scale.device)}

    def check(self, state: dict[str, Any]) -> None:
        if self.target.is_enabled() and not state["state_dict"]:
            raise Mismatch("enabled", False, True)

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        if state["device"] is not None and self.target.is_enabled():
            # Its tensors are made on first use, but pending gradients may be stepped before that.
            self.target.scale(torch.zeros((), device=devices.refuge() or devices.usable(state["device"])))

    def set_attribute(self, name: str, value: Any) -> None:
        refuge = devices.refuge()
        super().set_attribute(name, value.to(refuge) if refuge and isinstance(value, torch.Tensor) else value)


def parameters_among(values: list[Any]) -> list[torch.Tensor]:
    # An optimizer's parameters are preferred: FSDP swaps a module's during a forward pass.
    found = [p for value in values if issubclass(type(value), Optimizer) for p in _parameters(value)]
    found = found or [p for value in values if issubclass(type(value), torch.nn.Module) for p in value.parameters()]
    return found or [value for value in values if issubclass(type(value), torch.Tensor) and value.is_leaf]


def weights_mark(values: list[Any]) -> Hashable | None:
    """Marks the weights by their version counters, and by a sample of values for updates that bypass those."""
    found = [p for p in parameters_among(values) if p.requires_grad and tensors.is_dense(p)]
    if not found:
        return None
    sampled = found[:: len(found) // 3 + 1] + found[-2:]
    return sum(p._version for p in found), *(arrays.TorchArray(p).sample() for p in sampled)
