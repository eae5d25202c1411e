"""Modules: their `state_dict` under its plain keys, and all that it leaves out."""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from resumable.adapter import Handler, Mismatch, Role
from resumable_adapters.torch import distributed, tensors

_BOOKKEEPING = frozenset(vars(Module())) | {"_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}


def _wrapped_name(module: Module) -> str | None:
    """The child that `module` merely wraps. By type, since a real child may be called `module` too."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is not None and isinstance(module, dynamo.OptimizedModule):
        return "_orig_mod"
    return "module" if isinstance(module, DataParallel | DistributedDataParallel) else None


def _walk(module: Module, plain: str = "", real: str = "") -> Iterator[tuple[str, str, Module]]:
    """Every module with two key prefixes: as if there were no wrappers, and as `state_dict` has it."""
    wrapped = _wrapped_name(module)
    yield plain, real, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, plain if name == wrapped else f"{plain}{name}.", f"{real}{name}.")


class ModuleHandler(Handler):
    role = Role.WEIGHTS
    borrows = True

    def __init__(self, module: Module) -> None:
        self._outermost = module
        while (name := _wrapped_name(module)) is not None:
            if isinstance(module, DistributedDataParallel):
                distributed.watch(module)
            module = getattr(module, name)
        super().__init__(module)
        self._loaded: dict[str, Any] = {}

    @cached_property
    def _modules(self) -> dict[str, Module]:
        return {plain: module for plain, _, module in _walk(self.target) if _wrapped_name(module) is None}

    def _members(self, kind: str) -> dict[str, Any]:
        found = ((prefix + name, it) for prefix, m in self._modules.items() for name, it in getattr(m, kind).items())
        return dict(found)

    def _parameters(self) -> dict[str, Any]:
        return {key: parameter for key, parameter in self._members("_parameters").items() if parameter is not None}

    def _state_dict(self) -> tuple[dict[str, Any], dict[str, str], Any]:
        """By plain key: the entries, and their real keys. Also the versions of the modules."""
        prefixes = {real: plain for plain, real, _ in _walk(self.target)}
        state, keys = self.target.state_dict(), {}
        for key in state:
            prefix = key[: key.rfind(".") + 1]
            keys[prefixes.get(prefix, prefix) + key[len(prefix) :]] = key
        return {plain: state[real] for plain, real in keys.items()}, keys, getattr(state, "_metadata", None)

    def brief(self) -> dict[str, Any]:
        return {
            "eval": [prefix for prefix, module in self._modules.items() if not module.training],
            "frozen": [key for key, parameter in self._parameters().items() if not parameter.requires_grad],
        }

    def state(self) -> dict[str, Any]:
        entries = {key: value for key, value in self._state_dict()[0].items() if not is_lazy(value)}
        return self.brief() | {
            "state_dict": entries,
            "grads": {key: p.grad for key, p in self._parameters().items() if not is_lazy(p) and p.grad is not None},
            "buffers": {
                key: it for key, it in self._members("_buffers").items() if key not in entries and not is_lazy(it)
            },
            "buckets": [distributed.bucket_order(module) for module in self._replicated()],
        }

    def _replicated(self) -> list[DistributedDataParallel]:
        return [module for _, _, module in _walk(self._outermost) if isinstance(module, DistributedDataParallel)]

    def check(self, state: dict[str, Any]) -> None:
        if "eval" not in state:
            raise Mismatch("", "no module", "a module")
        live, buffers = self._state_dict()[0], self._members("_buffers")
        saved = state.get("state_dict", live)
        for key, value in saved.items():
            if key not in live and key not in buffers:
                raise Mismatch(key, tensors.describe(value), "nothing")
            tensors.check_fit(key, value, live.get(key))
        for key, value in live.items():
            if key not in saved and not is_lazy(value) and key not in state["buffers"]:
                raise Mismatch(key, "nothing", tensors.describe(value))

    def preview(self, state: dict[str, Any]) -> None:
        buffers = self._members("_buffers")
        unset = {key: value for key, value in state["state_dict"].items() if buffers.get(key, key) is None}
        for key, value in (state["buffers"] | unset).items():
            self._set_buffer(key, value, buffers)
        live, keys, metadata = self._state_dict()
        entries: Any = OrderedDict()
        for key, value in live.items():
            saved = state["state_dict"].get(key, value)
            if tensors.is_split(value):
                tensors.assign(value, saved)
            elif isinstance(value, torch.Tensor):
                entries[keys[key]] = saved
            else:  # from `get_extra_state`, which the module keeps
                entries[keys[key]] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, saved)
        entries._metadata = metadata
        self.target.load_state_dict(entries, strict=len(entries) == len(live))

    def _set_buffer(self, key: str, saved: Any, buffers: dict[str, Any]) -> None:
        prefix, name = key[: key.rfind(".") + 1], key[key.rfind(".") + 1 :]
        module = self._modules[prefix]
        live: Any = buffers.get(key)
        if (
            tensors.is_dense(live)
            and tensors.is_dense(saved)
            and tensors.TorchArray(live).fill(tensors.TorchArray(saved))
        ):
            return
        beside = live if live is not None else next(self.target.parameters(), saved)
        value = None if saved is None else saved.to(beside.device, copy=True)
        if key in buffers:
            module._buffers[name] = value
        else:  # registered on first use, as caches are
            module.register_buffer(name, value, persistent=False)

    def load(self, state: dict[str, Any]) -> None:
        if "state_dict" in state:
            self.preview(state)
        in_eval, frozen = set(state["eval"]), set(state["frozen"])
        for prefix, module in self._modules.items():
            module.training = prefix not in in_eval
        for _, _, module in _walk(self._outermost):
            if (name := _wrapped_name(module)) is not None:
                module.training = getattr(module, name).training
        for key, parameter in self._parameters().items():
            if not is_lazy(parameter) and parameter.requires_grad == (key in frozen):
                parameter.requires_grad_(key not in frozen)
        if "grads" in state:
            self._load_grads(state["grads"])
            self._loaded = state

    def _load_grads(self, grads: dict[str, torch.Tensor]) -> None:
        for key, parameter in self._parameters().items():
            if not is_lazy(parameter):
                parameter.grad = tensors.placed_like(grads[key], parameter, parameter.grad) if key in grads else None

    def settle(self) -> None:
        state, self._loaded = self._loaded, {}
        pairs = zip(self._replicated(), state.get("buckets", ()))
        if sum(distributed.order_buckets(*pair) for pair in pairs):
            self._load_grads(state["grads"])

    def attributes(self) -> dict[str, Any]:
        found = {}
        for prefix, module in self._modules.items():
            is_torchs = all(cls.__module__.startswith(("torch.", "builtins")) for cls in type(module).__mro__)
            for name in vars(module).keys() - _BOOKKEEPING:
                if not name.startswith("_" if is_torchs else "__"):
                    found[prefix + name] = vars(module)[name]
        return dict(sorted(found.items()))

    def set_attribute(self, name: str, value: Any) -> None:
        prefix = name[: name.rfind(".") + 1]
        if name[len(prefix) :] not in _BOOKKEEPING and not name[len(prefix) :].startswith("__"):
            vars(self._modules[prefix])[name[len(prefix) :]] = value

    def parts(self) -> dict[str, Any]:
        members = self._parameters() | self._members("_buffers")
        return {key: tensor for key, tensor in members.items() if tensor is not None}

    def layout(self) -> Hashable | None:
        shapes = tuple((key, None if is_lazy(it) else (it.shape, it.dtype)) for key, it in self.parts().items())
        return shapes, tuple(type(module).__name__ for module in self._modules.values())

    def is_sharded(self) -> bool:
        return any(map(tensors.is_split, self._parameters().values()))

    def concerns(self) -> list[str]:
        return [reason for module in self._replicated() for reason in distributed.concerns(module)]
