"""Keras's `fit`. Each back end has its own."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from itertools import chain, islice
from typing import Any

from resumable.adapter import Launch, Library, TrainingLoop
from resumable_adapters.patch import around

_VARIABLES = [f"{kind}_variables" for kind in ("trainable", "non_trainable", "optimizer", "metrics")]


class Keras(Library):
    name = "Keras's fit"
    entry, classes = "fit", ("Trainer", "TensorFlowTrainer", "JAXTrainer", "TorchTrainer")
    packages, signs = ("keras", "tensorflow"), ("fit",)
    #: On JAX, these are the model's variables while it trains.
    unsaved = frozenset(["state", *_VARIABLES])

    def shapes(self) -> list[list[TrainingLoop]]:
        return [
            [TrainingLoop(fit, "for epoch in ", "epoch"), TrainingLoop(fit, start, "step")]
            for fit in (f"{self.module}:{name}.fit" for name in self.classes)
            for start in ("for begin_step, ", "for step, ")
        ]

    def train(self, entry: Callable[..., Any], launch: Launch, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        epochs = sys.modules["keras.src.trainers.epoch_iterator"].EpochIterator
        batches = sys.modules["keras.src.trainers.data_adapters.py_dataset_adapter"].PyDatasetAdapter
        board = sys.modules["keras.src.callbacks.tensorboard"].TensorBoard
        given = signature(entry).bind(trainer, *args, **kwargs).arguments
        is_validated = given.get("validation_data") is not None or given.get("validation_split")
        with (
            around(epochs, "__iter__", _begin_epoch),
            around(batches, "get_tf_dataset", _mark_pipeline),
            around(board, "on_train_begin", _open_both_writers) if is_validated else nullcontext(),
        ):
            return entry(trainer, *args, **kwargs)

    def before_a_look(self, variables: dict[str, Any]) -> None:
        model, epochs = variables["self"], variables["epoch_iterator"]
        if getattr(model, "_jax_state", None):  # the next step takes the values out of the variables again
            (model.state_sync if hasattr(model, "state_sync") else model.jax_state_sync)()
            model._jax_state = None
        if epochs.steps_per_epoch is None and not epochs._steps_seen:  # the next epoch makes another
            epochs._current_iterator = None


def _open_both_writers(begin: Callable[..., None], board: Any, *args: Any, **kwargs: Any) -> None:
    """Keras opens that for validation at its first use, and a checkpoint could not make one."""
    begin(board, *args, **kwargs)
    board._val_writer  # noqa: B018  # a property that makes it


def _mark_pipeline(make: Callable[..., Any], batches: Any) -> Any:
    """The Python in it is a `PyDataset`'s, which the run can see. So it is a concern only during a pass."""
    pipeline = make(batches)
    vars(pipeline)["_resumable_has_python_in_reach"] = True
    return pipeline


def _begin_epoch(begin: Callable[..., Any], epochs: Any) -> Any:
    """Opens the data now, and not with the first batch. A replay then opens it too, so that it need only be moved on.

    What Keras makes for that could not be made from a checkpoint: it defines classes, and starts threads.
    """
    begin(epochs)
    rest = epochs._epoch_iterator
    epochs._epoch_iterator = chain(list(islice(rest, 1)), rest)
    return epochs
