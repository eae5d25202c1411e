"""Keeps a loader's workers alive through a signal to the whole job, until the save is made.

This file alone knows the private parts of `multiprocessing`.
"""

import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from multiprocessing import forkserver, resource_tracker
from typing import Any, TypeVar

from resumable.adapter import blocked, catching, stop_signals, tending_helpers
from resumable_adapters.patch import replaced

_CAN_SHIELD = hasattr(signal, "pthread_sigmask")
_for_life = ExitStack()  # holds a worker's signal handlers for as long as it lives
#: In a worker: the signals that have come, and the children that they have ended for good.
_heard: list[int] = []
_lost: list[int] = []
_SPOILED = (
    "a signal to the job has also ended a process that the dataset relies on. The last checkpoint stands. "
    "(See: resumable help stopped)"
)
T = TypeVar("T")


def signals() -> list[int]:
    """Returns the signals that workers must survive: the run's, or the defaults if a `cycle` starts before the run."""
    return sorted(stop_signals() or {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}) if _CAN_SHIELD else []


def raise_in_worker(numbers: Collection[int]) -> None:
    """Makes this worker survive these signals. It uses a handler, as the dataset's children would inherit a mask."""
    if numbers:
        _for_life.enter_context(catching(map(signal.Signals, numbers), _heard.append))
        for number in numbers:
            signal.siginterrupt(number, False)
        threading.Thread(target=_end_with_the_trainer, name="resumable-orphan", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _end_with_the_trainer() -> None:
    """Exits when the trainer does. The worker ignores signals, and would wait for ever to send its last batches."""
    if (trainer := multiprocessing.parent_process()) is not None:
        trainer.join()
        os._exit(1)


def unspoiled(make: Callable[[], T], rewind: Callable[[], None] | None) -> T:
    """A signal to the whole job ends what the dataset has started, and it may take that for a bad sample.

    So such a batch is made again, after `rewind`. If it cannot be, that is an error: it must not be trained on.
    """
    if not _CAN_SHIELD:
        return make()
    if _heard and _has_lost_a_child():
        raise RuntimeError(_SPOILED)
    heard, ended = len(_heard), _work_of_ended_children()

    def was_hit() -> bool:
        return len(_heard) > heard and (_has_lost_a_child() or _work_of_ended_children() != ended)

    try:
        batch = make()
        if not was_hit():
            return batch
    except Exception:
        if not was_hit():
            raise
    if rewind is not None:
        rewind()
        ended = _work_of_ended_children()
        batch = unspoiled(make, rewind)
        if _work_of_ended_children() != ended:  # else it has not started the process anew
            return batch
    _lost.append(0)
    raise RuntimeError(_SPOILED)


def _work_of_ended_children() -> int:
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _has_lost_a_child() -> bool:
    """Whether a subprocess that the dataset keeps between batches has ended."""
    with suppress(ChildProcessError):
        _lost.extend(filter(None, os.waitpid(-1, os.WNOHANG)[:1]))
    return bool(_lost)


def kill_to_terminate(worker: Any, prepare: Callable[[], None]) -> None:
    """Makes `worker.terminate()` use SIGKILL, since the worker ignores SIGTERM even from its parent."""
    kill, popen = type(worker._popen).kill, weakref.ref(worker._popen)

    def terminate() -> None:
        prepare()
        kill(popen())

    worker._popen.terminate = terminate


@contextmanager
def starting(method: str) -> Iterator[None]:
    """Workers inherit a mask, so that no signal can hit one before it has its handler."""
    if not _CAN_SHIELD:
        yield
        return
    if method != "fork":
        with blocked(signals()):
            resource_tracker.ensure_running()  # which unblocks some of them, the first time
    with tending_helpers(), blocked(signals()), _own_fork_server(tuple(signals()) if method == "forkserver" else ()):
        yield


def _own_fork_server(numbers: tuple[int, ...]) -> AbstractContextManager[None]:
    """Uses a separate fork server that blocks the signals, since workers die with their server.

    The program's own server is left alone, or every process that it starts would inherit the mask.
    """
    if not numbers:
        return nullcontext()
    return replaced(forkserver, "connect_to_new_process", _fork_server(numbers).connect_to_new_process)


@cache
def _fork_server(numbers: tuple[int, ...]) -> forkserver.ForkServer:
    server = forkserver.ForkServer()
    server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)
    return server
