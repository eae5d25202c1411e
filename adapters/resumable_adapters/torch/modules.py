"""Modules: their `state_dict` under its plain keys, and all that it leaves out."""

import sys
from collections import OrderedDict
from collections.abc import Hashable
from copy import copy
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from resumable.adapter import Handler, Mismatch, Role
from resumable_adapters.torch import arrays, devices, distributed, mapped, placing, sameness, sharding, tensors
from resumable_adapters.torch.members import Members, wrapped_name

_MEMBERS = ("_parameters", "_buffers", "_modules")
#: A made-up attribute that holds the names in each of `_MEMBERS`, in order, and those of non-persistent buffers.
_NAMES = "<members>"
_BARE = vars(Module())
_BOOKKEEPING = frozenset({*_MEMBERS, "training", "_non_persistent_buffers_set", "_compiled_call_impl"})
_HOOKS = _BARE.keys() - _BOOKKEEPING
#: Hooks of PyTorch's own that compute an attribute before each forward pass, and where they keep its name.
_COMPUTED = ("_tensor_name", "name")


_HIDDEN_DROPOUT = (
    "cuDNN keeps the state of the dropout between an RNN's layers to itself. Stack single layers with nn.Dropout "
    "between them, or set torch.backends.cudnn.enabled = False."
)


class ModuleHandler(Handler):
    role = Role.WEIGHTS
    unchecked = frozenset({"syncs", "buckets"})  # the model may be wrapped otherwise than at the save
    borrows = True
    answers_for_parts = True

    def __init__(self, module: Module) -> None:
        self._outermost = module
        while (name := wrapped_name(type(module))) is not None:  # type: ignore[arg-type]
            if isinstance(module, DistributedDataParallel):
                distributed.watch(module)
            module = getattr(module, name)
        super().__init__(module)
        self._loaded: dict[str, Any] = {}
        # Not TorchScript, which keeps its members in C++.
        self.is_complete = type(vars(module).get("_modules")) in (dict, OrderedDict)

    def _members(self) -> Members:
        """As they are now. The program's code may change them, and so does FSDP's `state_dict`."""
        return Members(self.target)

    def parameters(self) -> dict[str, Any]:
        return self._members().parameters

    def _state_dict(self) -> tuple[dict[str, Any], Members]:
        """The entries by plain key, and the members as they are after that call."""
        state, members = self.target.state_dict(), self._members()
        if not members.plain_prefixes:
            return dict(state), members
        return {members.plain_key(key): value for key, value in state.items()}, members

    def state(self) -> dict[str, Any]:
        entries, members = self._state_dict()
        entries = {key: value for key, value in entries.items() if not is_lazy(value)}
        replicated, groups = self._replicated(members), sharding.groups_in(self.target)
        return {
            "eval": [prefix for prefix, module in members.modules.items() if not module.training],
            "frozen": [key for key, parameter in members.parameters.items() if not parameter.requires_grad],
            "syncs": [[bool(getattr(holder, it)) for it in names] for holder, names in _syncing(replicated, groups)],
            "state_dict": entries,
            "grads": members.grads(),
            "buffers": {key: it for key, it in members.buffers.items() if key not in entries and not is_lazy(it)},
            "omitted": _omitted(members, entries),
            "buckets": [distributed.bucket_order(module) for module in replicated],
            "unreduced": sharding.unreduced(groups),
        }

    def _with_wrappers(self, members: Members) -> Members:
        return members if self._outermost is self.target else Members(self._outermost)

    def _replicated(self, members: Members) -> list[DistributedDataParallel]:
        return self._with_wrappers(members).replicated()

    def check(self, state: dict[str, Any]) -> None:
        if "eval" not in state:
            raise Mismatch("", "no module", "a module")
        live, members = self._state_dict()
        saved = state.get("state_dict", live)
        for key, value in saved.items():
            if key not in live and key not in members.buffers:
                raise Mismatch(key, tensors.describe(value), "nothing")
            placing.check_fit(key, value, live.get(key))
        for key, value in live.items():
            if key not in saved and not is_lazy(value) and key not in state["buffers"]:
                raise Mismatch(key, "nothing", tensors.describe(value))

    def _load_members(self, state: dict[str, Any]) -> None:
        members, entries = self._members(), state["state_dict"]
        unset = {key: value for key, value in entries.items() if members.buffers.get(key, key) is None}
        for key, value in (state["buffers"] | unset).items():
            prefix, name = key[: key.rfind(".") + 1], key[key.rfind(".") + 1 :]
            if prefix in members.modules:
                self._set_buffer(members.modules[prefix], name, value)
        for key, member in self._members().tensors.items():
            if is_lazy(member) and key in entries:  # its module may have its final class already
                member.materialize(entries[key].shape, dtype=entries[key].dtype)
        is_whole = self._write_members(state)
        if self.is_loaded_alone or not (is_whole or self._has_come_back(entries)):
            self._call_own_load(entries)
            self._write_members(state, only_omitted=True)

    def _write_members(self, state: dict[str, Any], only_omitted: bool = False) -> bool:
        """Returns whether each saved entry of `state_dict` is a member itself, and so has been written."""
        live, members = self._state_dict()
        unwritten, omitted = {} if only_omitted else dict(state["state_dict"]), state.get("omitted", {})
        with mapped.at_one_look():
            for key, member in members.tensors.items():
                if key in omitted:
                    _write(member, omitted[key])
                elif key in unwritten and sameness.is_itself(live.get(key), member):
                    _write(member, unwritten.pop(key))
        return not unwritten

    def _has_come_back(self, saved: dict[str, Any]) -> bool:
        """Whether the members and attributes have brought back all that `state_dict` has."""
        live, members = self._state_dict()
        # Before a replay that is yet to change the structure, it has entries that were not saved.
        others = (key for key in live if key in saved and not sameness.is_itself(live[key], members.tensors.get(key)))
        return all(sameness.is_same(live[key], saved[key]) for key in others)

    def _call_own_load(self, saved: dict[str, Any]) -> None:
        live, members = self.target.state_dict(), self._members()
        entries: Any = OrderedDict()
        for real, value in live.items():
            key = members.plain_key(real)
            if key not in saved:
                continue
            if tensors.is_split(value) or tensors.is_constant(value) or arrays.is_held_back(value, saved[key]):
                arrays.assign(value, saved[key])
            elif isinstance(value, torch.Tensor):
                entries[real] = saved[key]
            else:  # from `get_extra_state`, which the module keeps
                entries[real] = torch.utils._pytree.tree_map_only(torch.Tensor, devices.owned, saved[key])
        entries._metadata = getattr(live, "_metadata", None)
        self.target.load_state_dict(entries, strict=False)  # `check` has compared the keys

    def _set_buffer(self, module: Module, name: str, saved: Any) -> None:
        live: Any = module._buffers.get(name)
        if (
            tensors.is_dense(live)
            and tensors.is_dense(saved)
            and arrays.TorchArray(live).fill(arrays.TorchArray(saved))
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
        members, in_eval, frozen = self._members(), set(state["eval"]), set(state["frozen"])
        for prefix, module in members.modules.items():
            if module.training == (prefix in in_eval):
                module.training = prefix not in in_eval
        for wrapper, name in self._with_wrappers(members).wrappers:
            wrapper.training = getattr(wrapper, name).training
        for key, parameter in members.parameters.items():
            if not is_lazy(parameter) and parameter.requires_grad == (key in frozen):
                parameter.requires_grad_(key not in frozen)
        syncing = _syncing(self._replicated(members), sharding.groups_in(self.target))
        for (holder, names), flags in zip(syncing, state.get("syncs", ())):
            vars(holder).update(zip(names, flags))
        if "grads" in state:
            self._load_grads(state["grads"])
            self._loaded = state

    def _load_grads(self, grads: dict[str, torch.Tensor]) -> None:
        for key, parameter in self.parameters().items():
            if not is_lazy(parameter):
                parameter.grad = placing.placed_like(grads[key], parameter, parameter.grad) if key in grads else None

    def settle(self) -> None:
        state, self._loaded = self._loaded, {}
        pairs = zip(self._replicated(self._members()), state.get("buckets", ()))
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
        names = sys.intern("\0".join(map(".".join, kinds)))
        parameters = {} if _is_swapped_by_fsdp(self.target) else own["_parameters"]
        return {_NAMES: names, **parameters, **own["_buffers"], **own["_modules"], **found}

    def set_attribute(self, name: str, value: Any) -> None:
        prefix = name[: name.rfind(".") + 1]  # format 1 has a child's attributes on the outermost module
        own, name = vars(self._members().modules[prefix] if prefix else self.target), name[len(prefix) :]
        if name == _NAMES:
            _arrange(own, value)
        elif name not in _BOOKKEEPING and not name.startswith("__"):
            home = next((own[kind] for kind in _MEMBERS if self.is_complete and name in own[kind]), own)
            replaced = home.get(name)
            if devices.refuge() and replaced is None and home is not own:
                replaced = next(self.target.parameters(), None)
            home[name] = placing.beside(value, replaced) if home is not own or devices.refuge() else value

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

    def parts(self) -> dict[str, Any]:
        members = self._members()
        grads = {f"{key}.grad": grad for key, grad in members.grads().items()}
        return members.tensors | grads | {prefix: it for prefix, it in members.modules.items() if it is not self.target}

    def layout(self) -> Hashable | None:
        members = self._members()
        shapes = tuple((key, None if is_lazy(it) else (it.shape, it.dtype)) for key, it in members.tensors.items())
        # By the class that the user wrote: FSDP puts one of its own in front of it.
        return shapes, tuple(type(module).__name__.removeprefix("FSDP") for module in members.modules.values())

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
        modules = self._members().modules.values()
        wrappers = (it for it in modules if fsdp and isinstance(it, fsdp.FullyShardedDataParallel))
        if any(it.world_size > 1 for it in wrappers):
            return (
                "the state_dict of FullyShardedDataParallel needs every rank at once, and would hang a save. "
                "Use torch.distributed.fsdp.fully_shard instead."
            )
        return None

    def is_sharded(self) -> bool:
        return any(map(tensors.is_split, self.parameters().values()))

    def concerns(self) -> list[str]:
        members = self._members()
        found = [reason for module in self._replicated(members) for reason in distributed.concerns(module)]
        found += [_HIDDEN_DROPOUT] * any(map(_has_hidden_dropout, members.modules.values()))
        return found + sharding.concerns(sharding.groups_in(self.target))


def _syncing(replicated: list[DistributedDataParallel], groups: list[Any]) -> list[tuple[Any, tuple[str, ...]]]:
    """What exchanges data with other ranks, and its flags that say whether it next will."""
    return [(it, distributed.SYNCS) for it in replicated] + [(it, sharding.SYNCS) for it in groups]


def _omitted(members: Members, entries: dict[str, Any]) -> dict[str, Any]:
    """The parameters that the program's own `state_dict` leaves out, and the members that it alters."""
    left_out = {key: it for key, it in members.parameters.items() if key not in entries and not is_lazy(it)}
    shown = ((key, it) for key, it in members.tensors.items() if key in entries and not is_lazy(it))
    return left_out | {key: it for key, it in shown if not sameness.is_itself(entries[key], it)}


def _has_hidden_dropout(module: Module) -> bool:
    if not isinstance(module, torch.nn.RNNBase) or not module.dropout or module.num_layers < 2:
        return False
    return any(map(torch.backends.cudnn.is_acceptable, module.parameters()))


def _write(member: torch.Tensor, saved: torch.Tensor) -> None:
    placing.reshape(member, saved)
    if tensors.is_dense(member):
        arrays.assign(member, saved)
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
    return vars(module).get("_is_fsdp_managed_module") is True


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
