"""`Run`, as a context manager and as a decorator."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from resumable import _options
from resumable._cpython.frames import calling_module
from resumable._cpython.user_code import adopt
from resumable._errors import BadOption, WrongPlace, WrongType
from resumable._job import Job
from resumable._launcher.libraries import following_libraries
from resumable._options import DEFAULT_SIGNALS, BarChoice, Duration, Location, Options
from resumable._paths import warn_of_unset_variable
from resumable._plugins import blame_version
from resumable._progress import Progress
from resumable._storage.directory.identity import await_id
from resumable._storage.directory.store import Store

P = ParamSpec("P")
R = TypeVar("R")

_current: ContextVar[Run | None] = ContextVar("resumable_run", default=None)


class Run:
    """Saves the loops inside its `with` block, and resumes them if `directory` holds a checkpoint.

    >>> with resumable.Run("runs/digits"):                         # doctest: +SKIP
    ...     for epoch in resumable.loop(range(10), "epoch"):
    ...         for x, y in resumable.loop(loader, "train"):
    ...             ...

    Args:
        directory: a path or an fsspec URL. One job writes to it at a time.
        state: objects by name, saved along with whatever is discovered.
        discover: find objects and variables in the program. With False, only `state` is saved.
        ignore: variables that are neither saved nor restored, and files or folders that a resume leaves alone.
        every: the time between saves, or None for no timer.
        keep: how many checkpoints to keep, besides snapshots.
        bar: `"auto"`, `"tqdm"`, `"progress"`, `"rich"`, `"log"`, `"none"`, a bar's class, or a backend.
        start_from: another run's checkpoint to fork from, used only while `directory` has none.
        allow_inexact: go on where a resume would be refused because it cannot be exact.
        background: write while training goes on. With False, go on only once the checkpoint is durable.
        max_time: save and raise `Stopped` after this long.
        signals: save and raise `Stopped` on any of these.
        resume: with False, set aside what `directory` holds and start afresh, at every launch.
        only: take just these objects from `start_from`, and start at step 0.
        renamed: by its name in the checkpoint, the name that a variable, a key, a function or a loop has now.
        anew: objects or variables that the next resume leaves as set-up code makes them. They are saved from then on.
    """

    # The id and the directory of the latest launch. A run pickled by an earlier release lacks both.
    _id: str | None = None
    _location: str | None = None

    def __init__(
        self,
        directory: Location,
        state: Mapping[str, Any] | None = None,
        *,
        discover: bool = True,
        ignore: Location | Iterable[Location] = (),
        every: Duration = "10min",
        keep: int = 3,
        bar: BarChoice = "auto",
        start_from: Location | None = None,
        allow_inexact: bool = False,
        background: bool = True,
        max_time: Duration = None,
        signals: Iterable[signal.Signals | int | str] | None = DEFAULT_SIGNALS,
        resume: bool = True,
        only: str | Iterable[str] = (),
        renamed: Mapping[str, str] | None = None,
        anew: str | Iterable[str] = (),
    ) -> None:
        _options.backend(bar)
        self._options = Options(
            directory=_options.location("directory", directory),
            state=_options.named_state(state),
            discover=_options.flag("discover", discover),
            ignore=_options.names("ignore", ignore),
            every=_options.seconds("every", every),
            keep=_options.count("keep", keep, 1),
            bar=bar,
            start_from=None if start_from is None else _options.location("start_from", start_from),
            allow_inexact=_options.flag("allow_inexact", allow_inexact),
            background=_options.flag("background", background),
            max_time=_options.seconds("max_time", max_time),
            signals=_options.signal_numbers(signals),
            resume=_options.flag("resume", resume),
            only=_options.names("only", only),
            renamed=_options.renamings(renamed),
            anew=_options.names("anew", anew),
        )
        if self._options.only and start_from is None:
            raise BadOption("only= names what to take from start_from=, so give that too")
        self._job: Job | None = None
        self._running: AbstractContextManager[None] | None = None
        self._resumed = False
        self._progress: list[Progress] = []

    def __enter__(self) -> Self:
        if (other := _current.get()) is not None and not other._is_inherited:
            raise WrongPlace("a Run is already in effect; runs can follow each other, but do not nest")
        adopt(calling_module())
        warn_of_unset_variable(self._options.directory)
        try:
            job = Job(self._options)
            self._running = job.running(following_libraries() if self._options.discover else nullcontext())
            self._running.__enter__()
        except (AttributeError, ImportError) as error:
            blame_version(error)
            raise
        self._job, self._id, self._location = job, job.id, job.location
        _current.set(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        running, self._resumed = self._running, self.resumed
        self._job = self._running = None
        _current.set(None)
        assert running is not None
        running.__exit__(kind, error, trace)
        if isinstance(error, AttributeError | ImportError):
            blame_version(error)

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a forked child that inherited the run. Such a child may enter a run of its own."""
        return self._job is not None and self._job.engine.loops.process != os.getpid()

    @property
    def id(self) -> str:
        """Sixteen letters and digits that are the same in every launch and on every rank, as for a tracker's run.

        On another rank than 0, it waits until rank 0 has entered the run.
        """
        if self._location is None:
            raise WrongPlace("run.id is known only once the run's `with` block has been entered")
        self._id = self._id or await_id(Store(self._location))
        return self._id

    @property
    def resumed(self) -> bool:
        """Whether this run goes on from a checkpoint."""
        return self._job.resumed if self._job else self._resumed

    @property
    def replaying(self) -> bool:
        """Whether the code that is running has run before: true until a resume reaches its innermost loop."""
        return self._job is not None and self._job.is_replaying(sys._getframe(1))

    @property
    def progress(self) -> list[Progress]:
        """The open loops, outermost first."""
        if self._job is None:
            return self._progress
        self._job.engine.loops.close_left()
        return [current.progress() for current in self._job.engine.loops.passes]

    def save(self) -> None:
        """Ask for a checkpoint at the next save point."""
        self._entered("save").request_save()

    def snapshot(self, name: str) -> None:
        """Save the objects and variables now, as `name`. It is kept until replaced, and never resumed from."""
        if not isinstance(name, str) or not name:
            raise BadOption(f"a snapshot's name must be text, such as 'best'; found {name!r:.60}")
        self._entered("snapshot").snapshot(name)

    def _entered(self, method: str) -> Job:
        if self._job is None:
            raise WrongPlace(f"run.{method}() works only inside the run's `with` block")
        return self._job

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a run that has not been entered, and remembers where this one stood."""
        options = dataclasses.replace(self._options, state=dict(self._options.state))
        return (
            vars(self)
            | {"_options": options, "_job": None, "_running": None}
            | {
                "_resumed": self.resumed,
                "_progress": self.progress,
            }
        )

    def __repr__(self) -> str:
        return f"Run({self._options.directory!r})"


def current() -> Run:
    """The run in effect, for code under `checkpointed`."""
    run = _current.get()
    if run is None:
        raise WrongPlace("no run is in effect; call current() inside `with resumable.Run(...)` or @checkpointed")
    return run


def checkpointed(
    directory: Location | Callable[..., Location], **options: Any
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`Run` as a decorator. `directory` is a path, a format string over the arguments, or a callable of them.

    In a program that wraps no loop itself, it finds the loops that train.

    >>> @resumable.checkpointed("{self.cfg.model_dir}/run")  # doctest: +SKIP
    ... def train(self): ...
    """
    Run("unused" if callable(directory) else directory, **options)  # a wrong option fails here, not at the call

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise WrongType(f"use @checkpointed(directory) on a plain function or method; found {function!r:.60}")
        adopt(function.__module__)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            from resumable._launcher.function import wrapping_loops

            with wrapping_loops(function, "bar" in options), Run(_directory_for(directory, arguments), **options):
                return function(*args, **kwargs)

        return run

    return decorate


def _directory_for(directory: Location | Callable[..., Location], arguments: inspect.BoundArguments) -> Location:
    if callable(directory):
        return directory(*arguments.args, **arguments.kwargs)
    if not isinstance(directory, str):
        return directory
    try:
        return os.path.expandvars(directory).format(**arguments.arguments)
    except (LookupError, AttributeError) as error:
        known = ", ".join(arguments.arguments) or "none"
        raise BadOption(f"cannot fill in {directory!r}: {error!r}. The function's arguments are: {known}") from error
