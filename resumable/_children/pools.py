"""Lets a program leave `multiprocessing`'s pools and queues after a signal has ended the processes behind them.

A pool waits for ever for a job whose worker has died. Even `terminate()` hangs, as at the end of a `with` block or at
exit, since a worker that was killed keeps the lock of its queue. This file knows the private parts of a pool.
"""

from __future__ import annotations

import signal
import sys
import threading
from typing import Any

from resumable._cpython.heap import instances_of

_PATIENCE = 5.0  # seconds


def let_go(number: int) -> None:
    for pool in _instances("multiprocessing.pool", "Pool"):
        if not hasattr(getattr(pool, "_inqueue", None), "_rlock") or not hasattr(pool, "_terminate"):
            continue  # a pool of threads, or one that is still being made
        # In a thread, since the signal may have interrupted the pool's own code.
        ending = threading.Thread(target=_end, args=[pool, number], name="resumable-pool", daemon=True)
        ending.start()
        ending.join(_PATIENCE)
    for queue in _instances("multiprocessing.queues", "Queue"):
        queue.cancel_join_thread()  # or the exit waits until a dead reader has taken all that was put


def _instances(module: str, name: str) -> list[Any]:
    cls = getattr(sys.modules.get(module), name, None)
    return instances_of([cls]) if cls else []


def _end(pool: Any, number: int) -> None:
    if not pool._terminate.still_active():
        return
    was_running = pool._state == "RUN"
    pool._worker_handler._state = "TERMINATE"  # so that it starts no more workers
    pool._change_notifier.put(None)
    pool._worker_handler.join()
    for worker in pool._pool:
        worker.kill()
    for worker in pool._pool:
        worker.join()
    for lock in (pool._inqueue._rlock, pool._outqueue._wlock):
        lock.acquire(timeout=0.1)  # one of the pool's threads may have it for an instant
        lock.release()
    pool.terminate()
    if was_running and number == signal.SIGINT:  # a notebook outlives Ctrl-C, and its next cell may use the pool
        settings = pool._processes, pool._initializer, pool._initargs, pool._maxtasksperchild, pool._ctx
        sys.modules["multiprocessing.pool"].Pool.__init__(pool, *settings)
