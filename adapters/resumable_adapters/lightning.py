"""The adapter for Lightning's `Trainer`, between two calls of `fit`.

Its loops have a `load_state_dict`, but that is for going on within a `fit`: it marks them as restarting, and the next
call then skips work. So the counters are put back directly. Each `fit` sets up its data and its optimizers anew.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any

import resumable
from resumable.adapter import Adapter, Handler, Team, is_looping, is_wrapped_by_hand, refuse_inexact, warn_of_loss
from resumable_adapters.patch import around
from resumable_adapters.torch.distributed import TorchTeam, find_team

#: Lightning is published under both of these names.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
#: Its bars, and what has started the other ranks.
_HARMLESS = tuple(f"{package}.{it}." for package in _PACKAGES for it in ("callbacks.progress", "strategies.launchers"))
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
#: What a trainer holds that may have state of its own, by its path from the trainer.
_HELD = ("callbacks", "loggers", "precision_plugin")
#: What `fit` leaves for the program to read, and sets again when it is next called.
_LEFT = (
    "datamodule",
    "strategy._lightning_module",
    "strategy.model",
    "strategy.optimizers",
    "strategy.lr_scheduler_configs",
)
_FROM_A_FILE = "the loops call fit() with ckpt_path=, and a resume may find that file as a later epoch left it"
_ONE_TRAINER = (
    "Make one Trainer before the loops, raise its fit_loop.max_epochs before each fit(), and have "
    "configure_optimizers return the same optimizer each time."
)


def _classes(module: str, name: str) -> tuple[type, ...]:
    return tuple(getattr(sys.modules[f"{it}.{module}"], name) for it in _PACKAGES if f"{it}.{module}" in sys.modules)


def _trainers() -> tuple[type, ...]:
    return _classes("trainer.trainer", "Trainer")


def _counting(holder: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The trainer, its loops, and their records of progress."""
    yield path, holder
    for name, value in vars(holder).items():
        if issubclass(type(value), _classes("loops.loop", "_Loop") + _classes("loops.progress", "_BaseProgress")):
            yield from _counting(value, f"{path}{name}.")


def _is_count(name: str, value: Any) -> bool:
    is_clock = name.endswith("_time")
    return type(value) in (bool, int, float, type(None)) and not is_clock


def _follow(holder: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        holder = getattr(holder, name, None)
    return holder


class _Trainer(Handler):
    def state(self) -> dict[str, Any]:
        trainer = self.target
        counts = {
            path + name: value
            for path, holder in _counting(trainer)
            for name, value in vars(holder).items()
            if _is_count(name, value) and value is not None
        }
        return {
            "counts": counts,
            "metrics": {name: dict(getattr(trainer._logger_connector, name)) for name in _METRICS},
            "stage": {name: it and it.value for name, it in vars(trainer.state).items()},
        }

    def load(self, state: dict[str, Any]) -> None:
        trainer = self.target
        holders = dict(_counting(trainer))
        for path in self.state()["counts"].keys() | state["counts"].keys():
            name = path.rpartition(".")[2]
            vars(holders[path.removesuffix(name)])[name] = state["counts"].get(path)
        for name in _METRICS:
            setattr(trainer._logger_connector, name, dict(state["metrics"][name]))
        states = sys.modules[type(trainer.state).__module__]
        for name, kind in {
            "status": states.TrainerStatus,
            "fn": states.TrainerFn,
            "stage": states.RunningStage,
        }.items():
            setattr(trainer.state, name, state["stage"][name] and kind(state["stage"][name]))

    def attributes(self) -> dict[str, Any]:
        return {path: _follow(self.target, path) for path in (*_HELD, *_LEFT)}

    def set_attribute(self, name: str, value: Any) -> None:
        path, _, attribute = name.rpartition(".")
        if name in (*_HELD, *_LEFT) and _follow(self.target, name) is not value:
            setattr(_follow(self.target, path), attribute, value)

    def covers(self, name: str) -> bool:
        return name in _LEFT

    def concerns(self) -> list[str]:
        if self.target.state.status.value != "running":
            return []
        return ["it cannot be saved while it runs. Wrap only the loop around its calls."]


def _fit(fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_one_step = is_wrapped_by_hand() and is_looping()
    if is_one_step and signature(fit).bind(*args, **kwargs).arguments.get("ckpt_path") is not None:
        if resumable.current().resumed:
            refuse_inexact(_FROM_A_FILE, _ONE_TRAINER, page="will-differ")
        warn_of_loss(f"{_FROM_A_FILE}. {_ONE_TRAINER}", page="will-differ")
    return fit(*args, **kwargs)


class LightningAdapter(Adapter):
    name = "lightning"

    def handler(self, value: Any) -> Handler | None:
        return _Trainer(value) if issubclass(type(value), _trainers()) and is_wrapped_by_hand() else None

    def team(self) -> Team | None:
        """A rank that Lightning has started joins the others only inside `fit`."""
        if "RANK" in os.environ or not {"LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"} <= os.environ.keys():
            return None
        rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
        is_known = size > 1 and os.environ["NODE_RANK"] == "0"
        return find_team() or (TorchTeam(rank, size) if is_known else None)

    def allows(self, module: str, name: str) -> bool | None:
        """`self.log` keeps its values in metrics of torchmetrics', which the script need not have imported."""
        return module.partition(".")[0] == "torchmetrics" or None

    def is_harmless(self, value: Any) -> bool | None:
        return type(value).__module__.startswith(_HARMLESS) or None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as patches:
            for trainer in _trainers():
                patches.enter_context(around(trainer, "fit", _fit))
            yield
