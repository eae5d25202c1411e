"""The modules, parameters and buffers in a module, under the keys that they would have without wrappers."""

import sys
from functools import cached_property, lru_cache
from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from resumable_adapters.torch import tensors


@lru_cache(maxsize=4096)
def wrapped_name(cls: type) -> str | None:
    """The child that a module of this class merely wraps. By type, since a real child may be called `module` too."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is not None and issubclass(cls, dynamo.OptimizedModule):
        return "_orig_mod"
    return "module" if issubclass(cls, DataParallel | DistributedDataParallel) else None


class Members:
    """One walk of a module. The tensors are read when they are first asked for."""

    def __init__(self, root: Module) -> None:
        self.modules: dict[str, Module] = {}
        self.wrappers: list[tuple[Module, str]] = []
        #: The prefixes of `state_dict`'s keys that have a wrapper in them, and what they would be without it.
        self.plain_prefixes: dict[str, str] = {}
        self._walk(root, "", "")

    def _walk(self, module: Module, plain: str, real: str) -> None:
        wrapped = wrapped_name(type(module))  # type: ignore[arg-type]
        if wrapped is None:
            self.modules[plain] = module
        else:
            self.wrappers.append((module, wrapped))
        if real != plain:
            self.plain_prefixes[real] = plain
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, plain if name == wrapped else f"{plain}{name}.", f"{real}{name}.")

    def plain_key(self, key: str) -> str:
        prefix = key[: key.rfind(".") + 1]
        return self.plain_prefixes.get(prefix, prefix) + key[len(prefix) :]

    def _all(self, kind: str) -> dict[str, Any]:
        modules = self.modules.items()
        return {prefix + name: it for prefix, module in modules for name, it in getattr(module, kind).items()}

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return {key: parameter for key, parameter in self._all("_parameters").items() if parameter is not None}

    @cached_property
    def buffers(self) -> dict[str, Any]:
        """Also those that are None."""
        return self._all("_buffers")

    @cached_property
    def tensors(self) -> dict[str, Any]:
        return {key: tensor for key, tensor in (self.parameters | self.buffers).items() if tensor is not None}

    def grads(self) -> dict[str, Any]:
        """But for those that a CUDA graph has overwritten, which no step can use."""
        grads = ((key, it.grad) for key, it in self.parameters.items() if not is_lazy(it))
        return {key: grad for key, grad in grads if grad is not None and not tensors.is_overwritten(grad)}

    def replicated(self) -> list[DistributedDataParallel]:
        return [module for module, _ in self.wrappers if isinstance(module, DistributedDataParallel)]
