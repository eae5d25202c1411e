"""Weights & Biases: a run that is opened inside ours gets the same id in every launch, and each row once."""

import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import wandb
from wandb.sdk.data_types.base_types.wb_value import WBValue
from wandb.sdk.wandb_config import Config
from wandb.sdk.wandb_init import _WandbInit
from wandb.sdk.wandb_run import Run

from resumable.adapter import Adapter, Handler, Launch, Service, warn
from resumable_adapters.patch import around, replaced
from resumable_adapters.wandb import media
from resumable_adapters.wandb.history import History
from resumable_adapters.wandb.offline import rows_in

#: Tables and media are left out: a program may build one up over its steps.
_MACHINERY = tuple(f"wandb.{it}" for it in ("sdk.wandb_", "sdk.lib.", "apis.", "integration.torch."))
#: Each launch has a folder of its own, which W&B's process writes and may still be sending.
_OWN_FILES = re.compile(r"/\.?wandb/((offline-)?run-\d{8}_\d{6}-|latest-run|debug[^/]*\.log$|wandb-resume\.json$)")


class WandbAdapter(Adapter):
    name = "wandb"
    helper_programs = ("wandb-core",)

    def handler(self, value: Any) -> Handler | None:
        return media.handler(value)

    def is_harmless(self, value: Any) -> bool | None:
        return type(value).__module__.startswith(_MACHINERY) or None

    def is_only_logged(self, value: Any) -> bool | None:
        return issubclass(type(value), WBValue | wandb.Artifact) or None

    def is_left_alone(self, path: str) -> bool | None:
        return bool(_OWN_FILES.search(path)) or None

    def settings(self, value: Any) -> Mapping[str, Any] | None:
        return dict(value.items()) if type(value) is Config else None


class WandbService(Service):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._opened: set[str] = set()  # the ids of the W&B runs that were opened inside the resumable run
        self._reopened: set[str] = set()
        self._watched: set[tuple[str, str]] = set()  # runs, and the folders of events that they read
        self._histories: dict[str, History | None] = {}
        self._saved: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._stock_log, self._stock_step = Run._log, vars(Run)["step"].fget

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            around(_WandbInit, "set_run_id", self._set_run_id),
            around(Run, "_log", self._log),
            around(Run, "_finish", self._finish),
            around(Run, "_tensorboard_callback", self._watch_events),
            around(Config, "_sanitize", self._sanitize),
            replaced(Run, "step", property(self._step)),
        ):
            if wandb.run is not None and wandb.patched["tensorboard"]:
                self._history(wandb.run)  # to warn, since such a program may never call `log`
            yield
            if wandb.run is not None and wandb.run.id in self._saved and not self.launch.is_inherited:
                self._history(wandb.run)  # nothing was logged since the resume, but the save's open row is owed
            for history in filter(None, list(self._histories.values())):
                history.flush()

    def state(self) -> Any:
        with self._lock:
            return self._saved | {name: it.state() for name, it in self._histories.items() if it}

    def load(self, state: Any) -> None:
        if not self.launch.is_first:  # a fork, or a run that was rolled back, owes no rows
            self._saved = dict(state)

    def _set_run_id(self, stock: Callable[..., None], init: Any, settings: Any) -> None:
        if self.launch.is_inherited or settings._noop:
            return stock(init, settings)
        if settings.run_id is None and settings.resume_from is None and settings.resume != "auto":
            settings.run_id = self.launch.name_here("wandb")
        stock(init, settings)
        key = f"wandb {settings.run_id} was opened"
        if self.launch.note(key, ""):
            settings.fork_from = settings.resume_from = None  # the first launch has seen to that
            settings.resume = settings.resume or "allow"
            self._reopened.add(settings.run_id)
        self.launch.set_note(key, "yes")
        self._opened.add(settings.run_id)

    def _watch_events(self, stock: Callable[..., None], run: Any, logdir: str, *args: Any, **kwargs: Any) -> None:
        """A resume opens TensorBoard's writer again. W&B would then read its folder twice."""
        if not self.launch.is_inherited:
            self._history(run)
        if (run.id, logdir) not in self._watched:
            self._watched.add((run.id, logdir))
            stock(run, logdir, *args, **kwargs)

    def _sanitize(
        self, stock: Callable[..., Any], config: Any, key: Any, value: Any, allow_val_change: Any = None
    ) -> Any:
        """Lets a reopened run's config change. W&B keeps the old one, and would refuse a new value such as a date."""
        return stock(config, key, value, True if self._reopened else allow_val_change)

    def _log(self, stock: Callable[..., None], run: Any, data: Any, step: Any = None, commit: Any = None) -> None:
        if self.launch.is_inherited or not isinstance(data, Mapping) or not all(isinstance(it, str) for it in data):
            return stock(run, data, step, commit)
        with self._lock:
            if self.launch.is_repeating and (run.id in self._reopened or run.settings.resume):
                return None
            history = self._history(run)
            return history.log(data, step, commit) if history else stock(run, data, step, commit)

    def _step(self, run: Any) -> Any:
        history = None if self.launch.is_inherited or self.launch.is_repeating else self._history(run)
        return history.step if history else self._stock_step(run)

    def _finish(self, stock: Callable[..., None], run: Any, *args: Any, **kwargs: Any) -> None:
        """After a stop or an error the open row stays with the checkpoint, since a resume may have more for it."""
        if not self.launch.is_inherited and not run._is_finished:
            with self._lock:
                is_over = sys.exception() is None
                is_owed = is_over and run.id in self._saved and not self.launch.is_repeating
                history = self._history(run) if is_owed else self._histories.get(run.id)
                if history and is_over:
                    history.flush()
                self._histories.pop(run.id, None)
        stock(run, *args, **kwargs)

    def _history(self, run: Any) -> History | None:
        if run.id not in self._histories:
            self._histories[run.id] = self._follow(run)
        return self._histories[run.id]

    def _follow(self, run: Any) -> History | None:
        settings = run.settings
        if run.disabled:
            return None
        if run.id not in self._opened and not settings.resume:
            warn(
                "the W&B run was opened before the resumable run, so each resume will open another. Move wandb.init(), "
                "or accelerator.init_trackers(), inside `with resumable.Run(...)`.",
                page="trackers",
            )
            return None
        if settings._shared or wandb.patched["tensorboard"]:
            warn(
                "W&B numbers the rows itself with sync_tensorboard or mode='shared', so it may have the steps after "
                "the last save twice, and lack the last seconds before a kill. To avoid that, log with wandb.log() in "
                "the default mode.",
                page="trackers",
            )
            return None
        theirs = self._stock_step(run)
        first = int(self.launch.note(f"wandb {run.id} begins at", str(theirs)))
        stored = self._stored_offline(run) if run.offline else theirs
        return History(partial(self._stock_log, run), first, theirs, stored, self._saved.pop(run.id, None))

    def _stored_offline(self, run: Any) -> int | None:
        """Returns the step that earlier offline launches reached. Each has its own file, and W&B reads no others."""
        key = f"wandb {run.id} files"
        files = json.loads(self.launch.note(key, "[]"))
        own = os.path.abspath(run.settings.sync_file)
        self.launch.set_note(key, json.dumps([*files, own]))
        return rows_in([it for it in files if it != own])

    @staticmethod
    @contextmanager
    def isolated(folder: str) -> Iterator[None]:
        def disable(stock: Callable[..., None], init: Any, settings: Any) -> None:
            settings.mode = "disabled"
            stock(init, settings)

        os.environ["WANDB_MODE"] = "disabled"
        with around(_WandbInit, "maybe_login", disable):
            yield
