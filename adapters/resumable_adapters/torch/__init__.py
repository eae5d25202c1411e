"""The adapter for PyTorch."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from resumable.adapter import Adapter, Array, Handler, LiveArray, Source, Team
from resumable_adapters.torch import distributed, generators, loaders, modules, optimizers, tensors, workers


class TorchAdapter(Adapter):
    name = "torch"

    def handler(self, value: Any) -> Handler | None:
        cls = type(value)
        if issubclass(cls, torch.nn.Module):
            return modules.ModuleHandler(value)
        if issubclass(cls, torch.optim.Optimizer):
            return optimizers.OptimizerHandler(value)
        if issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
            return optimizers.SchedulerHandler(value)
        if issubclass(cls, torch.amp.GradScaler):
            return optimizers.ScalerHandler(value)
        if issubclass(cls, torch.Generator):
            return generators.GeneratorHandler(value)
        if issubclass(cls, DataLoader):
            return loaders.LoaderHandler(value)
        return tensors.SparseHandler(value) if tensors.is_sparse(value) else None

    def is_transparent(self, value: Any) -> bool | None:
        return issubclass(type(value), Dataset | Sampler) or None

    def array(self, value: Any) -> LiveArray | None:
        return tensors.TorchArray(value) if tensors.is_dense(value) else None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        return tensors.make(saved, borrow)

    def reduce(self, value: Any) -> Any | None:
        if type(value) is torch.Generator:
            return ["generator", str(value.device), value.get_state().numpy()]
        return tensors.reduce(value)

    def rebuild(self, data: Any) -> Any:
        if data[0] == "generator":
            return torch.Generator(data[1]).set_state(torch.from_numpy(data[2].copy()))
        return tensors.rebuild(data)

    def random_state(self) -> Any:
        return generators.global_state()

    def set_random_state(self, state: Any) -> None:
        generators.set_global_state(state)

    def source(self, iterable: Any) -> Source | None:
        return loaders.source(iterable)

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        return optimizers.weights_mark(values)

    def team(self) -> Team | None:
        return distributed.find_team()

    @contextmanager
    def running(self) -> Iterator[None]:
        with workers.supervised(), distributed.watching():
            yield
