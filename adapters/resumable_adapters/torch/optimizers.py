"""Optimizers, schedulers and the gradient scaler."""

import sys
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.optim import Optimizer

from resumable.adapter import Guard, Mismatch, Role, StatefulHandler
from resumable_adapters.torch import overlap, tensors

_SCALARS = (bool, int, float, str, tuple)
_first_layouts: weakref.WeakKeyDictionary[Optimizer, list[int]] = weakref.WeakKeyDictionary()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _local_optimizer(optimizer: Any) -> Any:
    """`ZeroRedundancyOptimizer` keeps this rank's share in an optimizer of its own."""
    module = sys.modules.get("torch.distributed.optim")
    return optimizer.optim if module and isinstance(optimizer, module.ZeroRedundancyOptimizer) else optimizer


class OptimizerHandler(StatefulHandler):
    """`load_state_dict` would round the state to its parameter's dtype, and replace the groups that a
    program may hold. So it is used only where a subclass has something of its own to do in it."""

    role = Role.OPTIMIZER

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._local = _local_optimizer(optimizer)
        cls = type(self._local)
        self.borrows = cls.load_state_dict is Optimizer.load_state_dict and cls.state_dict is Optimizer.state_dict
        _first_layouts.setdefault(optimizer, self._layout())

    def _layout(self) -> list[int]:
        return [len(group["params"]) for group in self.target.param_groups]

    def brief(self) -> dict[str, Any]:
        groups = [{key: it for key, it in group.items() if key != "params"} for group in self.target.param_groups]
        return {"groups": groups, "has_stepped": getattr(self.target, "_opt_called", False)}

    def state(self) -> dict[str, Any]:
        if self._local is self.target:
            return self.brief() | {"state_dict": self.target.state_dict()}
        held, places = self._local.state, iter(range(len(_parameters(self.target))))
        groups = [group | {"params": [next(places) for _ in group["params"]]} for group in self.target.param_groups]
        state = {place: held[p] for place, p in enumerate(_parameters(self.target)) if p in held}
        return self.brief() | {"state_dict": {"state": state, "param_groups": groups}}

    def check(self, state: dict[str, Any]) -> None:
        saved = state.get("state_dict", {}).get("param_groups")
        if saved is not None and (sizes := [len(group["params"]) for group in saved]) != self._layout():
            raise Mismatch("param_groups", f"groups of {sizes} parameters", f"groups of {self._layout()}")

    def load(self, state: dict[str, Any]) -> None:
        if "state_dict" in state and self.borrows:
            self._load_state(state["state_dict"]["state"])
        elif "state_dict" in state:
            self.target.load_state_dict(state["state_dict"])
        for group, saved in zip(self.target.param_groups, state["groups"]):
            for key, value in saved.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    tensors.assign(group[key], value)
                else:
                    group[key] = value.clone() if isinstance(value, torch.Tensor) else value
        if state["has_stepped"]:  # or a scheduler would warn that it was stepped first
            self.target._opt_called = True

    def _load_state(self, saved: dict[Any, Any]) -> None:
        held, mine, place = self._local.state, set(map(id, _parameters(self._local))), 0
        for group in self.target.param_groups:
            is_on_device = group.get("capturable") or group.get("fused")
            for parameter in group["params"]:
                old = held.pop(parameter, {})
                if place in saved and id(parameter) in mine:
                    held[parameter] = {
                        key: value.clone()
                        if key in ("step", "mu_product") and isinstance(value, torch.Tensor) and not is_on_device
                        else _placed(value, parameter, old.get(key))
                        for key, value in saved[place].items()
                    }
                place += 1
        held.update({key: _placed(value, torch.empty(0), None) for key, value in saved.items() if type(key) is not int})

    def attributes(self) -> dict[str, Any]:
        own = super().attributes().items()
        skipped = ("state", "param_groups", "defaults", "step")
        return {name: it for name, it in own if name not in skipped and not name.startswith(("_opt", "_warned"))}

    def trained(self) -> list[Any]:
        return _parameters(self.target)

    def layout(self) -> Hashable | None:
        return None

    def settings(self) -> dict[str, Any]:
        groups, found = self.target.param_groups, {}
        for place, group in enumerate(groups):
            for key, value in (group | {"lr": group.get("initial_lr", group.get("lr"))}).items():
                if isinstance(value, _SCALARS) and key != "initial_lr":
                    found[key if len(groups) == 1 else f"param_groups[{place}].{key}"] = value
        return found

    def concerns(self) -> list[str]:
        if _first_layouts[self.target] == self._layout():
            return []
        return [
            "parameters were added to it inside the loops, and a resume will refuse that. Give it all its "
            "groups at the start, and hold some back with requires_grad_(False)."
        ]

    def is_sharded(self) -> bool:
        return self._local is not self.target

    def guard(self) -> Guard | None:
        return overlap.guard_for(self.target)


def _placed(value: Any, parameter: torch.Tensor, existing: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tensors.placed_like(value, parameter, existing) if value.dim() else value.to(parameter.device, copy=True)
    if type(value) is dict:
        return {key: _placed(item, parameter, None) for key, item in value.items()}
    return type(value)(_placed(item, parameter, None) for item in value) if type(value) in (list, tuple) else value


class SchedulerHandler(StatefulHandler):
    def state(self) -> dict[str, Any]:
        # A function comes from the program, and `load_state_dict` leaves alone what it is not given.
        return {"state_dict": {key: it for key, it in self.target.state_dict().items() if not callable(it)}}

    def attributes(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self.target).items() if name == "optimizer" or callable(it)}

    def settings(self) -> dict[str, Any]:
        plain = {key: it for key, it in vars(self.target).items() if isinstance(it, _SCALARS) and key[0] != "_"}
        return plain | ({"milestones": sorted(self.target.milestones)} if hasattr(self.target, "milestones") else {})


class ScalerHandler(StatefulHandler):
    def state(self) -> dict[str, Any]:
        scale = self.target._scale if self.target.is_enabled() else None
        return super().state() | {"device": None if scale is None else scale.device.type}

    def check(self, state: dict[str, Any]) -> None:
        if self.target.is_enabled() and not state["state_dict"]:
            raise Mismatch("enabled", False, True)

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        if state["device"] is not None and self.target.is_enabled():
            # Its tensors are made on first use, but pending gradients may be stepped before that.
            self.target.scale(torch.zeros((), device=state["device"]))


def weights_mark(values: list[Any]) -> Hashable | None:
    """Versions notice any update made under autograd's eyes, and a sample of the values notices the others."""
    # An optimizer's parameters are preferred: FSDP swaps a module's during a forward pass.
    found = [p for value in values if isinstance(value, Optimizer) for p in _parameters(value)]
    found = found or [p for value in values if isinstance(value, torch.nn.Module) for p in value.parameters()]
    found = found or [value for value in values if isinstance(value, torch.Tensor) and value.is_leaf]
    found = [p for p in found if p.requires_grad and tensors.is_dense(p)]
    if not found:
        return None
    sampled = found[:: len(found) // 3 + 1] + found[-2:]
    return sum(p._version for p in found), *(tensors.TorchArray(p).sample() for p in sampled)
