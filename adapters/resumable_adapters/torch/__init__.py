"""The adapter for PyTorch."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from resumable.adapter import Adapter, Array, Edits, Handler, LiveArray, Merge, Rows, Source, Switch, Team, windowed
from resumable_adapters.torch import (
    arrays,
    devices,
    distributed,
    generators,
    making,
    many,
    merging,
    modules,
    optimizers,
    other_values,
    parametrized,
    rows,
    schedulers,
    switches,
    tensors,
)
from resumable_adapters.torch.compiling import compiler
from resumable_adapters.torch.data import iterators, loaders, workers

#: Compilers, profilers, streams and process groups: no result depends on their state.
_MACHINERY = tuple(
    f"torch.{name}."
    for name in """_dynamo _inductor _functorch _ops jit fx profiler autograd.profiler
    cuda cpu backends distributed _C._distributed_c10d""".split()
)
_DRAWING = "rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson".split()
_STALE_CASTS = (
    "autocast: it is on around a loop that trains, so it goes on using the casts of the weights as they first were, "
    "and those cannot be saved. Put it inside the loop, around the forward pass."
)
_HARMLESS = (torch.Stream, torch.Event, torch.finfo, torch.iinfo, torch.jit.ScriptFunction)
#: Where a checkpoint may name classes and functions. Nothing in these reaches the disk or starts a process.
_NAMEABLE = tuple(
    f"torch.{name}."
    for name in """nn optim ao amp distributions functional return_types utils.data utils.hooks utils._contextlib
    autograd.grad_mode _C._nn _C._linalg _C._fft _C._special""".split()
)


class TorchAdapter(Adapter):
    name = "torch"
    helper_programs = ("torch/_inductor/compile_worker", "torch_shm_manager")

    def handler(self, value: Any) -> Handler | None:
        cls = type(value)
        if issubclass(cls, torch.nn.Module):
            return modules.ModuleHandler(value)
        if issubclass(cls, torch.optim.Optimizer):
            return optimizers.OptimizerHandler(value)
        if issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
            return schedulers.SchedulerHandler(value)
        if issubclass(cls, torch.amp.GradScaler):
            return optimizers.ScalerHandler(value)
        if issubclass(cls, torch.Generator):
            return generators.GeneratorHandler(value)
        if issubclass(cls, DataLoader):
            return loaders.LoaderHandler(value)
        return other_values.SparseHandler(value) if tensors.is_sparse(value) else iterators.handler(value)

    def is_transparent(self, value: Any) -> bool | None:
        return False if workers.is_unreadable_iterator(value) else issubclass(type(value), Dataset | Sampler) or None

    def is_harmless(self, value: Any) -> bool | None:
        module = value.__globals__.get("__name__") if type(value) is FunctionType else type(value).__module__
        if str(module).startswith("torch.distributed.algorithms."):  # compression and averaging do keep state
            return None
        return f"{module}.".startswith(_MACHINERY) or type(value) in _HARMLESS or tensors.is_overwritten(value) or None

    def allows(self, module: str, name: str) -> bool | None:
        if module.partition(".")[0] != "torch":
            return None
        is_operator = module == "torch" and name != "from_file" and hasattr(torch._C._VariableFunctions, name)
        return f"{module}.".startswith(_NAMEABLE) or is_operator or (module, name) == ("torch", "Tensor")

    def blank(self, cls: type) -> Any | None:
        if issubclass(cls, torch.nn.Module):
            return modules.blank(cls)
        return optimizers.blank(cls) if issubclass(cls, torch.optim.Optimizer) else None

    def array(self, value: Any) -> LiveArray | None:
        return windowed(arrays.TorchArray(value)) if tensors.is_dense(value) else None

    def arrays(self, values: list[Any]) -> list[LiveArray] | None:
        return many.arrays_of(values)

    def for_later(self, value: Any) -> Any | None:
        is_on_a_device = issubclass(type(value), torch.Tensor) and not value.is_cpu
        return value.detach().clone() if is_on_a_device and value.numel() == 1 else None

    def rows(self, sample: LiveArray) -> Rows | None:
        return (
            rows.TensorRows() if isinstance(sample, arrays.TorchArray) and type(sample.value) is torch.Tensor else None
        )

    def make_array(self, saved: Array, borrow: bool) -> Any:
        return making.make(saved, borrow)

    def make_view(self, memory: Any, offset: int, strides: list[int], like: Array) -> Any:
        return making.make_view(memory, offset, strides, like)

    def reduce(self, value: Any) -> Any | None:
        if value is torch.default_generator:
            return ["global"]
        if type(value) is torch.Generator:
            return ["generator", devices.saved_name(value.device), value.get_state().numpy()]
        return other_values.reduce(value) or parametrized.reduce(value)

    def rebuild(self, data: Any) -> Any:
        if data[0] == "global":
            return torch.default_generator
        if data[0] == "workers":
            return workers.blank()
        if data[0] == "loader":
            return workers.blank_loader(data[1])
        if data[0] == "generator":
            return torch.Generator(devices.named(data[1])).set_state(torch.from_numpy(data[2].copy()))
        return parametrized.rebuild(*data[1:]) if data[0] == "parametrized" else other_values.rebuild(data)

    def random_state(self) -> Any:
        return generators.global_state()

    def set_random_state(self, state: Any) -> None:
        generators.set_global_state(state)

    def draws_globally(self, function: Any) -> bool | None:
        return any(function is getattr(torch, name) for name in _DRAWING) or None

    def switches(self) -> dict[str, Switch]:
        return switches.of_this_build() | compiler.switches()

    def source(self, iterable: Any) -> Source | None:
        return loaders.source(iterable)

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        return optimizers.weights_mark(values)

    def devices(self, values: list[Any], saved: list[str] | None) -> list[str] | None:
        # Modules' parameters count too, since an optimizer may hold copies on the CPU, or none of them.
        held = optimizers.parameters_among([it for it in values if not issubclass(type(it), torch.optim.Optimizer)])
        return devices.follow([it.device for it in optimizers.parameters_among(values) + held], saved)

    def team(self) -> Team | None:
        return distributed.find_team()

    def training_concerns(self, names: Collection[str]) -> list[str]:
        is_on = any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")))
        is_caching = is_on and torch.is_autocast_cache_enabled() and "clear_autocast_cache" not in names
        return [_STALE_CASTS] if is_caching and torch.is_grad_enabled() else []

    def merge(self, edits: Edits) -> Merge | None:
        return merging.merge(edits)

    def restoring(self) -> AbstractContextManager[object]:
        # Only if it is on, since entering it also turns gradients on, and leaving it undoes a restored grad mode.
        return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()

    @contextmanager
    def running(self) -> Iterator[None]:
        compiler.keep_out()
        with workers.supervised(), distributed.watching(), devices.following(), compiler.following():
            yield
