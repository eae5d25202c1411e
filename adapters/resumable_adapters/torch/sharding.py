"""FSDP2 under `set_requires_gradient_sync(False)`: it then keeps whole gradients where no parameter shows them."""

import sys
from typing import Any

from resumable_adapters.torch import devices, tensors

#: Whether a group's next backward pass reduces its gradients among the shards, and among the replicas.
SYNCS = ("reduce_grads", "all_reduce_grads")


def _sharded(model: Any) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [it for it in model.modules() if isinstance(it, fsdp.FSDPModule)] if fsdp else []


def groups_in(model: Any) -> list[Any]:
    """The groups of parameters that FSDP gathers and reduces together."""
    states = [vars(it._get_fsdp_state()) for it in _sharded(model)]
    # Older releases have one group for a module.
    return [group for it in states for group in it.get("_fsdp_param_groups", [it.get("_fsdp_param_group")]) if group]


def _parameters(groups: list[Any]) -> dict[str, Any]:
    return {f"{place}.{index}": it for place, group in enumerate(groups) for index, it in enumerate(group.fsdp_params)}


def _waiting(parameter: Any) -> Any:
    if parameter.unsharded_accumulated_grad is not None:
        return parameter.unsharded_accumulated_grad
    return parameter._unsharded_param.grad if hasattr(parameter, "_unsharded_param") else None


def unreduced(groups: list[Any]) -> dict[str, Any]:
    found = {key: _waiting(it) for key, it in _parameters(groups).items()}
    return {key: it for key, it in found.items() if it is not None and not tensors.is_split(it)}


def set_unreduced(model: Any, saved: dict[str, Any]) -> None:
    """Restores the gradients that FSDP had not yet reduced. All ranks must call this together."""
    for module in _sharded(model) if saved else ():  # a whole parameter is made as it is first gathered
        module.unshard()
        module.reshard()
    for key, parameter in _parameters(groups_in(model)).items():
        gradient = devices.owned(saved[key], parameter.device) if key in saved else None
        if "unsharded_accumulated_grad" in vars(parameter):  # older releases accept a gradient of any dtype here
            parameter.unsharded_accumulated_grad, gradient = gradient, None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = gradient


def concerns(groups: list[Any]) -> list[str]:
    is_split = any(tensors.is_split(_waiting(it)) for it in _parameters(groups).values())
    if is_split or any(group._partial_reduce_output is not None for group in groups):
        return ["FSDP holds gradients that are only partly reduced. Let it synchronize them at every step."]
    return []
