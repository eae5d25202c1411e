"""Lightning's `Trainer`, under either of its package's names."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import resumable
from resumable.adapter import Launch, Library, TrainingLoop, launch_command
from resumable_adapters.fitting.own_checkpoints import as_at_first
from resumable_adapters.patch import around, replaced


class Lightning(Library):
    name = "Lightning's Trainer"
    entry = "fit"
    packages, signs = ("lightning", "pytorch_lightning"), ("Trainer", "LightningCLI")

    @property
    def _package(self) -> str:
        return self.module.removesuffix(".trainer.trainer")

    def shapes(self) -> list[list[TrainingLoop]]:
        loops = f"{self._package}.loops"
        return [
            [
                TrainingLoop(f"{loops}.fit_loop:_FitLoop.run", "while not self.done", "epoch"),
                TrainingLoop(f"{loops}.training_epoch_loop:_TrainingEpochLoop.run", "while not self.done", "step"),
            ]
        ]

    def train(self, entry: Callable[..., Any], launch: Launch, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        numbered = [it for it in trainer.loggers if hasattr(it, "_get_next_version") and it._version is None]
        for logger in numbered:  # each launch would take a new one
            logger._version = launch.as_at_first("version", logger._get_next_version())
        is_our_folder = resumable.current().resumed or any(it is trainer.logger for it in numbered)
        cli = sys.modules.get(f"{self._package}.cli")
        children = sys.modules[f"{self._package}.strategies.launchers.subprocess_script"]
        with ExitStack() as patches:
            # Its own handlers would end the loop with an error before the save, or save a checkpoint of theirs.
            patches.enter_context(replaced(type(trainer._signal_connector), "register_signal_handlers", _nothing))
            connector = type(trainer._checkpoint_connector)
            patches.enter_context(around(connector, "_select_ckpt_path", partial(_select, launch)))
            patches.enter_context(around(children, "_basic_subprocess_cmd", lambda own: launch_command() or own()))
            if cli is not None and is_our_folder:
                patches.enter_context(around(cli.SaveConfigCallback, "setup", _save_config_again))
            try:
                return entry(trainer, *args, **kwargs)
            except SystemExit as leaving:  # it answers Ctrl-C with the exit code 1
                if isinstance(leaving.__context__, resumable.Stopped):
                    raise leaving.__context__ from None
                raise

    def before_a_look(self, variables: dict[str, Any]) -> None:
        task = variables["self"].trainer.lightning_module
        task._metric_attributes = None  # a cache by `id()`, which `log` fills again


def _nothing(connector: Any) -> None:
    pass


def _save_config_again(save: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
    """It would take the first launch's file for another run's."""
    with replaced(callback, "overwrite", True):
        save(callback, *args, **kwargs)


def _select(launch: Launch, select: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return as_at_first(launch, "ckpt_path", select(*args, **kwargs))
