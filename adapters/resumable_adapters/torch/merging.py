"""Lets a new rate, schedule or frozen layer take effect in a resume."""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from resumable.adapter import ANEW, Edit, Edits, Merge
from resumable_adapters.torch.modules import ModuleHandler
from resumable_adapters.torch.optimizers import OptimizerHandler, group_settings, plain
from resumable_adapters.torch.schedulers import SchedulerHandler

Stretch = Callable[[int], int]
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_MOMENTA = ("momentum", "betas", "max_momentum", "base_momentum")


def merge(edits: Edits) -> Merge:
    schedulers = {handler.target: found for handler, found in edits if isinstance(handler, SchedulerHandler)}
    merges: list[Merge] = []
    for handler, found in edits:
        if isinstance(handler, OptimizerHandler):
            own = {it: changed for it, changed in schedulers.items() if _optimizer_of(it) is handler.target}
            merges.append(_Optimizer(handler.target, found, own).finish)
        elif isinstance(handler, ModuleHandler) and "frozen" in found:
            merges.append(_Freezing(handler, found["frozen"]).finish)

    def finish(stretch: Stretch) -> None:
        for each in merges:
            each(stretch)

    return finish


def _optimizer_of(scheduler: Any) -> Any:
    optimizer = getattr(scheduler, "optimizer", None)
    return vars(optimizer).get("optimizer", optimizer) if optimizer is not None else None


class _Freezing:
    def __init__(self, handler: ModuleHandler, edit: Edit) -> None:
        self._edit, self._parameters = edit, handler.parameters()
        self._trains = {key: it.requires_grad for key, it in self._parameters.items()}

    def finish(self, stretch: Stretch) -> None:
        edit = self._edit
        changed = -1 if edit.is_ignored else edit.was ^ edit.now
        keys = [key for place, key in enumerate(self._parameters) if changed >> place & 1]
        for key in keys:
            self._parameters[key].requires_grad_(self._trains[key])
            if not self._trains[key]:  # an optimizer steps whatever has a gradient
                self._parameters[key].grad = None
        frozen, freed = ([key for key in keys if self._trains[key] == trains] for trains in (False, True))
        said = [f"{_some(keys)} now {state}" for keys, state in ((frozen, "frozen"), (freed, "trained")) if keys]
        edit.is_merged, edit.outcome = True, " and ".join(said)


def _some(keys: list[str]) -> str:
    return f"{keys[0]} is" if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more are"


class _Optimizer:
    """It is made while the optimizer and its schedulers are as set-up code has made them."""

    def __init__(self, optimizer: Any, edits: dict[str, Edit], schedulers: dict[Any, dict[str, Edit]]) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers
        self._groups = [_copy_of(group) for group in optimizer.param_groups]
        self._edits = [(place, key, edits[name]) for name, place, key, _ in group_settings(optimizer) if name in edits]
        self._is_anew = ANEW in edits
        if self._has_loaded():
            for edit in [*edits.values(), *self._schedule_edits()]:
                edit.is_deliberate = False
            self._edits, self._schedulers = [], {}
        inner = {child for it in self._schedulers for child in _children(it)}
        self._outermost = [it for it in self._schedulers if it not in inner and not isinstance(it, ReduceLROnPlateau)]
        kept = {id(it): it for scheduler in self._schedulers for it in (scheduler, scheduler.optimizer)}
        has_edits = bool(self._edits or self._schedule_edits() or self._is_anew)
        self._fresh = {it: deepcopy(vars(it), dict(kept)) for it in self._schedulers if has_edits}
        self._begun_at = {it: _count(it) for it in self._outermost}

    def _schedule_edits(self) -> list[Edit]:
        return [edit for edits in self._schedulers.values() for edit in edits.values()]

    def _has_loaded(self) -> bool:
        """Whether set-up code has loaded the script's own checkpoint, which is no edit."""
        if any("last_epoch" in edits for edits in self._schedulers.values()):
            return True
        return not all(self._is_the_users(self._groups[place], key, edit) for place, key, edit in self._edits)

    def _is_the_users(self, group: dict[str, Any], key: str, edit: Edit) -> bool:
        default = plain(self._optimizer.defaults.get(key))
        if edit.is_ignored or edit.now == default or ("initial_lr" in group and key in _RATES + _MOMENTA):
            return True
        has_own_value = not _is_same(edit.was, default)
        return has_own_value and edit.is_deliberate and not self._optimizer.state

    def finish(self, stretch: Stretch) -> None:
        follows_a_schedule = self._reschedule(stretch)
        for place, key, edit in self._edits:
            if not (follows_a_schedule and key in self._scheduled()):
                self._set(place, key, edit)
        for scheduler, edits in self._schedulers.items():
            if isinstance(scheduler, ReduceLROnPlateau):
                _set_attributes(scheduler, edits)
        for place, key, edit in self._edits:
            rate = plain(self._optimizer.param_groups[place]["lr"]) if key == "lr" else edit.now
            if edit.is_merged and rate != edit.now and not edit.is_ignored:
                edit.outcome = f"the rate was set to {edit.was} and is set to {edit.now}, which gives {rate:.6g} here"

    def _scheduled(self) -> tuple[str, ...]:
        return _RATES + _MOMENTA if "max_momentum" in self._groups[0] else _RATES

    def _set(self, place: int, key: str, edit: Edit) -> None:
        group, fresh = self._optimizer.param_groups[place], self._groups[place]
        restored = plain(group.get(key))
        if key == "lr" and "initial_lr" in group and "initial_lr" not in fresh:
            return  # the loops have made a scheduler, which has the old rate
        if edit.is_ignored or _is_same(edit.was, restored):
            _write(group, key, edit.now)
        elif key == "lr" and edit.was:
            _write(group, key, restored / edit.was * edit.now)  # so it keeps the decay that the loops have given it
        else:
            return
        if key == "lr" and "initial_lr" in fresh:
            _write(group, "initial_lr", edit.now)
        edit.is_merged = True

    def _reschedule(self, stretch: Stretch) -> bool:
        """Takes the new schedule through the steps that the saved one had done. Returns whether it has."""
        if len(self._outermost) != 1:  # else it is not known in what order they were stepped
            return False
        (scheduler,) = self._outermost
        of_the_schedule = [edit for it in (scheduler, *_children(scheduler)) for edit in self._edits_of(it)]
        of_the_groups = [edit for _, key, edit in self._edits if key in self._scheduled()]
        if not of_the_schedule and not of_the_groups and not self._is_anew:
            return False
        anew = self._schedulers[scheduler].get(ANEW)  # it takes over at the step that the old one had reached
        steps = (_count(scheduler) if anew is None else anew.was.get("last_epoch", 0)) - self._begun_at[scheduler]
        if not self._step_anew(scheduler, stretch(steps) if of_the_schedule else steps):
            return False
        for edit in of_the_schedule + of_the_groups:
            edit.is_merged = True
        return True

    def _edits_of(self, scheduler: Any) -> list[Edit]:
        return list(self._schedulers.get(scheduler, {}).values())

    def _step_anew(self, scheduler: Any, steps: int) -> bool:
        restored = {it: dict(vars(it)) for it in (scheduler, *_children(scheduler)) if it in self._fresh}
        groups = [_copy_of(group) for group in self._optimizer.param_groups]
        self._put({it: self._fresh[it] for it in restored}, self._groups)
        try:
            with warnings.catch_warnings(action="ignore"):
                for _ in range(steps):
                    scheduler.step()
        except (TypeError, ValueError, ZeroDivisionError):  # it needs a metric, or is over: that is a conflict
            self._put(restored, groups)
            return False
        return True

    def _put(self, schedulers: dict[Any, dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        for scheduler, attributes in schedulers.items():
            vars(scheduler).clear()
            vars(scheduler).update(attributes)
        for group, values in zip(self._optimizer.param_groups, groups):
            for key in values.keys() & self._scheduled():
                _write(group, key, values[key])


def _set_attributes(scheduler: Any, edits: dict[str, Edit]) -> None:
    for name, edit in edits.items():
        if name in vars(scheduler) and (edit.is_ignored or _is_same(edit.was, vars(scheduler)[name])):
            vars(scheduler)[name], edit.is_merged = edit.now, True


def _children(scheduler: Any) -> Iterator[LRScheduler]:
    for child in vars(scheduler).get("_schedulers", ()):
        yield child
        yield from _children(child)


def _count(scheduler: Any) -> int:
    """A `ChainedScheduler` leaves the counting to those in it."""
    return int(next((it.last_epoch for it in (scheduler, *_children(scheduler)) if "last_epoch" in vars(it)), 0))


def _copy_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in group.items() if key != "params"}


def _is_same(was: Any, value: Any) -> bool:
    """No loop changes a text such as `mode="min"`."""
    return isinstance(value, str) or bool(was == value)


def _write(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # a compiled step holds it
        group[key].fill_(value)
    else:
        group[key] = value
