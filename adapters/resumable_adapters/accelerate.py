"""The adapter for Hugging Face Accelerate: what `prepare` puts around loaders, optimizers and schedulers."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DistributedType, slice_tensors

from resumable.adapter import Adapter, Handler, Moved, Role, Skip, Source
from resumable_adapters.torch.data.wrapped_loaders import WrappedLoader
from resumable_adapters.torch.optimizers import OptimizerHandler
from resumable_adapters.torch.schedulers import SchedulerHandler

#: What an `Accelerator` does without a look at the models that it holds.
_READS_NO_WEIGHTS = frozenset(
    """print log device is_main_process is_local_main_process process_index local_process_index num_processes
    wait_for_everyone main_process_first gradient_accumulation_steps sync_gradients gather gather_for_metrics reduce
    pad_across_processes autocast mixed_precision distributed_type""".split()
)


class _ByAttributes(Handler):
    def state(self) -> dict[str, Any]:
        return {}

    def attributes(self) -> dict[str, Any]:
        return dict(vars(self.target))


class _Accelerator(_ByAttributes):
    is_complete = True
    blind_attributes = _READS_NO_WEIGHTS

    def refusal(self) -> str | None:
        if self.target.distributed_type in (
            DistributedType.DEEPSPEED,
            DistributedType.MEGATRON_LM,
            DistributedType.XLA,
        ):
            return f"{self.target.distributed_type.value} keeps state that resumable cannot read. Use save_state."
        return None


class _Loader(_ByAttributes):
    """Saves a prepared loader by its attributes. Its `state_dict` raises, or holds only part of the state."""

    role = Role.DATA
    is_complete = True


class _Optimizer(OptimizerHandler):
    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.optimizer)
        self._prepared = prepared

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"was_skipped": self._prepared._is_overflow}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._prepared._is_overflow = state.get("was_skipped", False)

    def attributes(self) -> dict[str, Any]:
        """Leaves out the optimizer's own `step`, which Accelerate sets as an attribute when it uses a scaler."""
        own = getattr(self._prepared, "_optimizer_original_step_method", self)
        return {name: it for name, it in super().attributes().items() if it is not own}


class _Shard(WrappedLoader):
    reads_ahead = True


class _Dispatcher(WrappedLoader):
    """The dispatcher pads the last batch with samples of the first, so those are saved and used as the stand-ins."""

    reads_ahead = True

    def __init__(self, iterable: Any, attribute: str) -> None:
        super().__init__(iterable, attribute)
        self._ranks = iterable.state.num_processes
        self._pulls_per_item = 1 if iterable.split_batches else self._ranks
        self._heads: list[Any] = []
        self._cuts_its_own_way = iterable.slice_fn is not slice_tensors

    @property
    def loads_everything(self) -> bool:
        return super().loads_everything or self._cuts_its_own_way

    def note(self, pull: int, batch: Any) -> None:
        if self._ranks > 1 and pull == len(self._heads) < self._pulls_per_item and not self.loads_everything:
            self._heads.append(_head(batch, self._ranks))

    def stand_in(self, pull: int) -> Any:
        return self._heads[pull % len(self._heads)] if self._heads else torch.zeros(1)

    def moved(self, shape: dict[str, Any], index: int, position: Any, ranks: tuple[int, int]) -> Moved | None:
        return None  # its loader's batches are not those that it hands out

    def position(self) -> Any:
        return super().position() | {"heads": self._heads}

    def reopen(self, index: int, position: Any, skip: Skip) -> Any:
        self._heads = list(position["heads"]) if position else []
        return super().reopen(index, position, skip)


def _head(batch: Any, count: int) -> Any:
    """The first samples, in plain containers."""
    if isinstance(batch, Mapping):
        return {key: _head(part, count) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        return [_head(part, count) for part in batch]
    return batch[:count].clone() if isinstance(batch, torch.Tensor) else batch


class AccelerateAdapter(Adapter):
    name = "accelerate"

    def handler(self, value: Any) -> Handler | None:
        cls = type(value)
        if issubclass(cls, Accelerator):
            return _Accelerator(value)
        if issubclass(cls, DataLoaderShard | DataLoaderDispatcher):
            return _Loader(value)
        if cls is AcceleratedOptimizer:
            return _Optimizer(value)
        if cls is AcceleratedScheduler and isinstance(value.scheduler, torch.optim.lr_scheduler.LRScheduler):
            return SchedulerHandler(value.scheduler)
        return None

    def source(self, iterable: Any) -> Source | None:
        if issubclass(type(iterable), DataLoaderDispatcher):
            return _Dispatcher(iterable, "base_dataloader")
        return _Shard(iterable, "base_dataloader") if issubclass(type(iterable), DataLoaderShard) else None
