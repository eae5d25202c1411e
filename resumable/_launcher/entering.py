"""When a launched script enters its run: at its first chosen loop, or before that for the sake of a tracker.

Not at its first line. A script may only print its help, and the run needs to know which rank this is.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import has_adapter, is_namesake
from resumable._engine.shared.observers import NoLoopYet
from resumable._errors import BadOption
from resumable._launcher.first_sight import FirstSight
from resumable._loops.open_loops import beginning_later
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._system.entry_points import load_plugin, registered
from resumable._system.imports import watching_imports
from resumable._system.process import launched_rank, rank_in_the_environment

#: Each is over 1 in a job of several processes, whose script may work out its rank by itself.
_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Entrance:
    def __init__(self, enter: Callable[[], None], sight: FirstSight) -> None:
        self._enter, self._sight = enter, sight
        self._set_up = ExitStack()
        self._is_entered = self._has_a_tracker = False
        #: What an early entry has left for the first loop.
        self._rest: list[Callable[[], None]] = []

    @contextmanager
    def following_set_up(self, is_first_launch: bool) -> Iterator[None]:
        with self._set_up:
            if is_first_launch and launched_rank() == 0:
                self._set_up.enter_context(NoLoopYet().waiting())
            names = {*registered("set_up"), *registered("services"), *registered("adapters")}
            self._set_up.enter_context(watching_imports(names, self._on_import))
            self._set_up.enter_context(self._sight.during_set_up())
            yield

    def _on_import(self, name: str) -> None:
        if name in registered("set_up") and not is_namesake(name, "set_up"):
            following: Callable[[], AbstractContextManager[object]] = load_plugin("set_up", name)
            self._set_up.enter_context(following())
        self._has_a_tracker |= name in registered("services") and not is_namesake(name, "services")
        if self._has_a_tracker and not self._is_entered and _may_enter_now():
            self._is_entered = True
            with beginning_later(self._rest):
                self._enter()

    def at_the_first_loop(self) -> None:
        self._set_up.close()
        if not self._is_entered:
            self._is_entered = True
            _require_a_known_rank()
            self._enter()
        self._sight.keep()
        for begin in self._rest:
            begin()


def _may_enter_now() -> bool:
    """A run loads the adapters, which need their libraries whole. One that is being imported tells when it is done."""
    importing = (module_of(frame) for frame in outward(sys._getframe()) if frame.f_code.co_name == "<module>")
    if any(has_adapter(module.partition(".")[0]) for module in importing):
        return False
    return {"-h", "--help"}.isdisjoint(sys.argv) and _is_rank_known()


def _is_rank_known() -> bool:
    is_alone = "TF_CONFIG" not in os.environ and all(os.environ.get(name, "1") == "1" for name in _SIZES)
    return (is_alone and not launched_rank()) or ask(Adapter.team) is not None


def _require_a_known_rank() -> None:
    """Each rank's seed, and what its set-up saw, are read before the script has begun."""
    if rank_in_the_environment() is None and (team := ask(Adapter.team)) is not None:
        raise BadOption(
            f"this is process {team.rank} of {team.size}, which `resumable run` must know before the script begins. "
            f"Put RANK={team.rank} in its environment, and the like in each other's."
        )
