"""Transformers' `Trainer`, and its subclasses."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from inspect import signature
from typing import Any

from resumable.adapter import Launch, Library, TrainingLoop, skip_items
from resumable_adapters.fitting.own_checkpoints import as_at_first
from resumable_adapters.patch import around, replaced

#: The variables of an epoch that follow from the batch size, the accumulation and the ranks.
_SIZED = ("epoch_iterator", "remainder", "steps_in_epoch", "num_update_steps_per_epoch", "total_updates")


class Transformers(Library):
    name = "Transformers' Trainer"
    entry = "train"
    packages, signs = ("transformers", "trl", "sentence_transformers"), ("Trainer",)

    def shapes(self) -> list[list[TrainingLoop]]:
        whole, one_epoch = (f"{self.module}:Trainer.{name}" for name in ("_inner_training_loop", "_run_epoch"))
        epochs = TrainingLoop(whole, "for epoch in ", "epoch")
        return [
            [epochs, TrainingLoop(one_epoch, "for update_step in ", "step")],
            [epochs, TrainingLoop(whole, "for _ in range(total_updates)", "step")],
        ]

    def sizes(self, variables: dict[str, Any]) -> dict[str, int]:
        args = variables["self"].args
        accumulated = args.gradient_accumulation_steps
        return {"batch_size": args.train_batch_size * accumulated, "accumulated": accumulated, "ranks": args.world_size}

    def share_anew(self, variables: dict[str, Any], done: int) -> dict[str, Any] | None:
        from resumable_adapters.torch.data.shares import is_the_same_on_any_ranks

        loader = getattr(variables.get("train_dataloader"), "base_dataloader", None)
        if "epoch_iterator" not in variables or loader is None or not is_the_same_on_any_ranks(loader):
            return None
        batches = min(done * variables["self"].args.gradient_accumulation_steps, variables["steps_in_epoch"])
        skip_items(variables["epoch_iterator"], batches)
        return {name: variables[name] for name in _SIZED if name in variables} | {"step": batches - 1}

    def train(self, entry: Callable[..., Any], launch: Launch, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = signature(entry).bind(trainer, *args, **kwargs)
        path = given.arguments.get("resume_from_checkpoint") or None
        if path is True:
            path = sys.modules["transformers.trainer_utils"].get_last_checkpoint(trainer.args.output_dir) or True
        if path is not True:  # else there is none, which the library is about to say
            given.arguments["resume_from_checkpoint"] = as_at_first(launch, "resume_from_checkpoint", path)
        with _evaluation_set_up(trainer), _same_log_folder(launch):
            return entry(*given.args, **given.kwargs)


def _same_log_folder(launch: Launch) -> AbstractContextManager[None]:
    """It is named after the time and the host. Before release 5 that is done with the arguments, in set-up code."""
    loggers = sys.modules.get("transformers.integrations.integration_utils")
    if not hasattr(loggers, "default_logdir"):
        return nullcontext()
    return around(loggers, "default_logdir", lambda name: launch.as_at_first("logging_dir", name()))


@contextmanager
def _evaluation_set_up(trainer: Any) -> Iterator[None]:
    """Each evaluation makes a data set and a loader, and leaves them with the callbacks. A checkpoint could make
    neither that data set nor persistent workers, so they are made here, once."""
    given = trainer.eval_dataset if trainer.args.eval_strategy != "no" else None
    by_name = given if isinstance(given, dict) else {} if given is None else {None: given}
    tables = (it for it in by_name.values() if hasattr(it, "column_names"))
    pairs = [(it, trainer._remove_unused_columns(it, description="Evaluation")) for it in tables]
    with replaced(trainer, "_remove_unused_columns", partial(_trimmed, pairs, trainer._remove_unused_columns)):
        for name in by_name if trainer.args.dataloader_persistent_workers else ():
            trainer.get_eval_dataloader(name)
        yield


def _trimmed(pairs: list[tuple[Any, Any]], trim: Callable[..., Any], dataset: Any, description: Any = None) -> Any:
    known = [trimmed for whole, trimmed in pairs if whole is dataset]
    return known[0] if known else trim(dataset, description=description)
