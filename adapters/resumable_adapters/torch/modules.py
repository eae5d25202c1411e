"""Modules: their `state_dict` under its plain keys, and all that it leaves out."""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from copy import copy
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from resumable.adapter import Handler, Mismatch, Role
from resumable_adapters.torch import devices, distributed, sameness, sharding, tensors

_MEMBERS = ("_parameters", "_buffers", "_modules")
#: A made-up attribute that holds the names in each of `_MEMBERS`, in order, and those of non-persistent buffers.
_NAMES = "<members>"
_BARE = vars(Module())
_BOOKKEEPING = frozenset({*_MEMBERS, "training", "_non_persistent_buffers_set", "_compiled_call_impl"})
_HOOKS = _BARE.keys() - _BOOKKEEPING
#: Hooks of PyTorch's own that compute an attribute before each forward pass, and where they keep its name.
_COMPUTED = ("_tensor_name", "name")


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


_HIDDEN_DROPOUT = (
    "cuDNN keeps the state of the dropout between an RNN's layers to itself. Stack single layers with nn.Dropout "
    "between them, or set torch.backends.cudnn.enabled = False."
)


class ModuleHandler(Handler):
    role = Role.WEIGHTS
    unchecked = frozenset({"syncs", "buckets"})  # the model may be wrapped otherwise than at the save
    borrows = True

    def __init__(self, module: Module) -> None:
        self._outermost = module
        while (name := _wrapped_name(module)) is not None:
            if isinstance(module, DistributedDataParallel):
                distributed.watch(module)
            module = getattr(module, name)
        super().__init__(module)
        self._loaded: dict[str, Any] = {}
        # Not TorchScript, which keeps its members in C++.
        self.is_complete = type(vars(module).get("_modules")) in (dict, OrderedDict)

    @property
    def _modules(self) -> dict[str, Module]:
        return {plain: module for plain, _, module in _walk(self.target) if _wrapped_name(module) is None}

    def _members(self, kind: str) -> dict[str, Any]:
        found = ((prefix + name, it) for prefix, m in self._modules.items() for name, it in getattr(m, kind).items())
        return dict(found)

    def parameters(self) -> dict[str, Any]:
        return {key: parameter for key, parameter in self._members("_parameters").items() if parameter is not None}

    def _state_dict(self) -> tuple[dict[str, Any], dict[str, str], Any]:
        """By plain key: the entries, and their real keys. Also the versions of the modules."""
        prefixes = {real: plain for plain, real, _ in _walk(self.target)}
        state, keys = self.target.state_dict(), {}
        for key in state:
            prefix = key[: key.rfind(".") + 1]
            keys[prefixes.get(prefix, prefix) + key[len(prefix) :]] = key
        return {plain: state[real] for plain, real in keys.items()}, keys, getattr(state, "_metadata", None)

    def _modes(self) -> dict[str, Any]:
        return {
            "eval": [prefix for prefix, module in self._modules.items() if not module.training],
            "frozen": [key for key, parameter in self.parameters().items() if not parameter.requires_grad],
            "syncs": [[bool(getattr(holder, it)) for it in names] for holder, names in self._syncing()],
        }

    def state(self) -> dict[str, Any]:
        entries = {key: value for key, value in self._state_dict()[0].items() if not is_lazy(value)}
        return self._modes() | {
            "state_dict": entries,
            "grads": self._grads(),
            "buffers": {
                key: it for key, it in self._members("_buffers").items() if key not in entries and not is_lazy(it)
            },
            "omitted": self._omitted(entries),
            "buckets": [distributed.bucket_order(module) for module in self._replicated()],
            "unreduced": sharding.unreduced(self._groups()),
        }

    def _grads(self) -> dict[str, Any]:
        """But for those that a CUDA graph has overwritten, which no step can use."""
        grads = ((key, it.grad) for key, it in self.parameters().items() if not is_lazy(it))
        return {key: grad for key, grad in grads if grad is not None and not tensors.is_overwritten(grad)}

    def _omitted(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The parameters that the program's own `state_dict` leaves out, and the members that it alters."""
        members = {key: it for key, it in self._tensors().items() if not is_lazy(it)}
        left_out = {key: it for key, it in self.parameters().items() if key in members and key not in entries}
        altered = {
            key: it for key, it in members.items() if key in entries and not sameness.is_itself(entries[key], it)
        }
        return left_out | altered

    def _syncing(self) -> list[tuple[Any, tuple[str, ...]]]:
        """What exchanges data with other ranks, and its flags that say whether it next will."""
        return [(it, distributed.SYNCS) for it in self._replicated()] + [(it, sharding.SYNCS) for it in self._groups()]

    def _groups(self) -> list[Any]:
        return sharding.groups_in(self.target.modules())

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

    def _load_members(self, state: dict[str, Any]) -> None:
        buffers = self._members("_buffers")
        unset = {key: value for key, value in state["state_dict"].items() if buffers.get(key, key) is None}
        modules = self._modules
        for key, value in (state["buffers"] | unset).items():
            prefix, name = key[: key.rfind(".") + 1], key[key.rfind(".") + 1 :]
            if prefix in modules:
                self._set_buffer(modules[prefix], name, value)
        for key, member in self._tensors().items():
            if is_lazy(member) and key in state["state_dict"]:  # its module may have its final class already
                member.materialize(state["state_dict"][key].shape, dtype=state["state_dict"][key].dtype)
        self._write_members(state)
        if self.is_loaded_alone or self._differs(state["state_dict"]):
            self._call_own_load(state["state_dict"])
            self._write_members(state, only_omitted=True)

    def _write_members(self, state: dict[str, Any], only_omitted: bool = False) -> None:
        live = self._state_dict()[0]  # first, since it makes FSDP put its own parameters back
        entries, omitted = {} if only_omitted else state["state_dict"], state.get("omitted", {})
        for key, member in self._tensors().items():
            if key in omitted:
                _write(member, omitted[key])
            elif key in entries and sameness.is_itself(live.get(key), member):
                _write(member, entries[key])

    def _differs(self, saved: dict[str, Any]) -> bool:
        """Whether `state_dict` has something that the members and attributes have not brought back."""
        live, members = self._state_dict()[0], self._tensors()
        # Before a replay that is yet to change the structure, it has entries that were not saved.
        others = (key for key in live if key in saved and not sameness.is_itself(live[key], members.get(key)))
        return not all(sameness.is_same(live[key], saved[key]) for key in others)

    def _call_own_load(self, saved: dict[str, Any]) -> None:
        live, keys, metadata = self._state_dict()
        entries: Any = OrderedDict()
        for key, value in live.items():
            if key not in saved:
                continue
            if tensors.is_split(value) or tensors.is_constant(value) or tensors.is_held_back(value, saved[key]):
                tensors.assign(value, saved[key])
            elif isinstance(value, torch.Tensor):
                entries[keys[key]] = saved[key]
            else:  # from `get_extra_state`, which the module keeps
                entries[keys[key]] = torch.utils._pytree.tree_map_only(torch.Tensor, devices.owned, saved[key])
        entries._metadata = metadata
        self.target.load_state_dict(entries, strict=False)  # `check` has compared the keys

    def _set_buffer(self, module: Module, name: str, saved: Any) -> None:
        live: Any = module._buffers.get(name)
        if (
            tensors.is_dense(live)
            and tensors.is_dense(saved)
            and tensors.TorchArray(live).fill(tensors.TorchArray(saved))
        ):
            return
        beside = live if live is not None else next(self.target.parameters(), saved)
        value = None if saved is None else devices.owned(saved, beside.device)
        if name in module._buffers:
            module._buffers[name] = value
        elif not hasattr(module, name):  # registered on first use, as caches are
            module.register_buffer(name, value, persistent=False)

    def load(self, state: dict[str, Any]) -> None:
        if "state_dict" in state:
            self._load_members(state)
        in_eval, frozen = set(state["eval"]), set(state["frozen"])
        for prefix, module in self._modules.items():
            module.training = prefix not in in_eval
        for _, _, module in _walk(self._outermost):
            if (name := _wrapped_name(module)) is not None:
                module.training = getattr(module, name).training
        for key, parameter in self.parameters().items():
            if not is_lazy(parameter) and parameter.requires_grad == (key in frozen):
                parameter.requires_grad_(key not in frozen)
        for (holder, names), flags in zip(self._syncing(), state.get("syncs", ())):
            vars(holder).update(zip(names, flags))
        if "grads" in state:
            self._load_grads(state["grads"])
            self._loaded = state

    def _load_grads(self, grads: dict[str, torch.Tensor]) -> None:
        for key, parameter in self.parameters().items():
            if not is_lazy(parameter):
                parameter.grad = tensors.placed_like(grads[key], parameter, parameter.grad) if key in grads else None

    def settle(self) -> None:
        state, self._loaded = self._loaded, {}
        pairs = zip(self._replicated(), state.get("buckets", ()))
        if sum(distributed.order_buckets(*pair) for pair in pairs):
            self._load_grads(state["grads"])
        if state:
            sharding.set_unreduced(self.target, state.get("unreduced", {}))

    def attributes(self) -> dict[str, Any]:
        own = vars(self.target)
        found = {name: it for name, it in own.items() if name not in _BARE or (name in _HOOKS and _is_set(it))}
        found.pop("_compiled_call_impl", None)
        if not self.is_complete:
            return {name: it for name, it in found.items() if not name.startswith("_")}
        # As one text, which is quick to compare. No member's name has a dot.
        kinds = (own["_parameters"], own["_buffers"], own["_modules"], sorted(own["_non_persistent_buffers_set"]))
        names = "\0".join(map(".".join, kinds))
        parameters = {} if _is_swapped_by_fsdp(self.target) else own["_parameters"]
        return {_NAMES: names, **parameters, **own["_buffers"], **own["_modules"], **found}

    def set_attribute(self, name: str, value: Any) -> None:
        prefix = name[: name.rfind(".") + 1]  # format 1 has a child's attributes on the outermost module
        own, name = vars(self._modules[prefix] if prefix else self.target), name[len(prefix) :]
        if name == _NAMES:
            _arrange(own, value)
        elif name not in _BOOKKEEPING and not name.startswith("__"):
            home = next((own[kind] for kind in _MEMBERS if self.is_complete and name in own[kind]), own)
            replaced = home.get(name)
            if devices.refuge() and replaced is None and home is not own:
                replaced = next(self.target.parameters(), None)
            home[name] = tensors.beside(value, replaced) if home is not own or devices.refuge() else value

    def drop_attribute(self, name: str) -> None:
        if name in _BARE and name not in _BOOKKEEPING:
            vars(self.target)[name] = copy(_BARE[name])
        elif name not in _BOOKKEEPING:
            vars(self.target).pop(name, None)

    def covers(self, name: str) -> bool:
        if name == "_forward_cache":  # the value that one of torchmetrics' metrics last returned
            return True
        hooks = (
            it for it in self.target._forward_pre_hooks.values() if type(it).__module__.startswith("torch.nn.utils")
        )
        return any(getattr(hook, field, None) == name for hook in hooks for field in _COMPUTED)

    def runs(self, name: str) -> bool:
        return name.endswith(("state_dict_hooks", "state_dict_pre_hooks", "state_dict_post_hooks")) or super().runs(
            name
        )

    def _tensors(self) -> dict[str, Any]:
        members = self.parameters() | self._members("_buffers")
        return {key: tensor for key, tensor in members.items() if tensor is not None}

    def parts(self) -> dict[str, Any]:
        grads = {f"{key}.grad": grad for key, grad in self._grads().items()}
        return self._tensors() | grads | {prefix: it for prefix, it in self._modules.items() if it is not self.target}

    def layout(self) -> Hashable | None:
        shapes = tuple((key, None if is_lazy(it) else (it.shape, it.dtype)) for key, it in self._tensors().items())
        # By the class that the user wrote: FSDP puts one of its own in front of it.
        return shapes, tuple(type(module).__name__.removeprefix("FSDP") for module in self._modules.values())

    def settings(self) -> dict[str, Any]:
        """A bit for each parameter, since there may be thousands."""
        parameters = enumerate(self.parameters().values())
        return {"frozen": sum(1 << place for place, it in parameters if not it.requires_grad)}

    def joint_keys(self) -> list[str]:
        return ["grads", "unreduced"]

    def join(self, key: str, values: list[Any]) -> bool:
        """Gradients that were gathered under `no_sync` would have been averaged at the next exchange."""
        if key != "grads" or any(grads.keys() != values[0].keys() for grads in values):
            return False
        self._load_grads({name: torch.stack([grads[name] for grads in values]).mean(0) for name in values[0]})
        return True

    def refusal(self) -> str | None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        wrappers = (it for it in self._modules.values() if fsdp and isinstance(it, fsdp.FullyShardedDataParallel))
        if any(it.world_size > 1 for it in wrappers):
            return (
                "the state_dict of FullyShardedDataParallel needs every rank at once, and would hang a save. "
                "Use torch.distributed.fsdp.fully_shard instead."
            )
        return None

    def is_sharded(self) -> bool:
        return any(map(tensors.is_split, self.parameters().values()))

    def concerns(self) -> list[str]:
        found = [reason for module in self._replicated() for reason in distributed.concerns(module)]
        found += [_HIDDEN_DROPOUT] * any(map(_has_hidden_dropout, self.target.modules()))
        return found + sharding.concerns(self._groups())


def _has_hidden_dropout(module: Module) -> bool:
    if not isinstance(module, torch.nn.RNNBase) or not module.dropout or module.num_layers < 2:
        return False
    return any(map(torch.backends.cudnn.is_acceptable, module.parameters()))


def _write(member: torch.Tensor, saved: torch.Tensor) -> None:
    tensors.reshape(member, saved)
    if tensors.is_dense(member):
        tensors.assign(member, saved)
        return
    with torch.no_grad():  # a sparse or quantized tensor knows how to take another's content
        member.copy_(saved)


def _is_set(hooks: Any) -> bool:
    """Whether a hook attribute needs saving. Empty ones do not, nor FSDP's hooks, which it adds again itself."""
    if not isinstance(hooks, dict):
        return hooks is not None
    return bool(hooks) and not all(
        str(getattr(it, "__module__", "")).startswith("torch.distributed.") for it in hooks.values()
    )


def _is_swapped_by_fsdp(module: Module) -> bool:
    """FSDP gives a module whole parameters as it runs, and takes them back for `state_dict`."""
    return getattr(module, "_is_fsdp_managed_module", False) is True


def _arrange(own: dict[str, Any], names: str) -> None:
    """Give a module these members in this order. One that it lacks is None until it is set."""
    held = {name: it for kind in _MEMBERS for name, it in own[kind].items()}
    *kinds, not_persistent = (text.split(".") if text else [] for text in names.split("\0"))
    for kind, wanted in zip(_MEMBERS, kinds, strict=True):
        own[kind].clear()
        own[kind].update({name: own.pop(name, held.get(name)) for name in wanted if name not in _BARE})
    own["_non_persistent_buffers_set"] = set(not_persistent)


def blank(cls: Any) -> Module:
    module: Module = object.__new__(cls)
    vars(module).update({name: copy(value) for name, value in _BARE.items()})
    return module
