"""What a save and a restore cost in JAX, beside Orbax's asynchronous ones.

Each way has a process of its own. The step donates its state, so a save that holds on to that makes the next step
dearer. That is why the time for a save and a step together is given too.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir, suppress
from functools import partial

import jax
import numpy as np
import optax
from common import Measured, in_new_process, table, timed, wait_for_checkpoint

import resumable

SAVES, WARM_UP, ROUNDS, WIDTH = 9, 2, 3, 2048
ADAM = optax.adam(1e-3)


def build():
    params = [jax.random.normal(key, (WIDTH, WIDTH)) / 45 for key in jax.random.split(jax.random.key(0), 8)]
    return step(step((params, ADAM.init(params))))


@partial(jax.jit, donate_argnums=0)
def update(state):
    def loss(params):
        x = np.ones((8, WIDTH), "float32")
        for weights in params:
            x = jax.numpy.tanh(x @ weights)
        return (x**2).sum()

    changes, moments = ADAM.update(jax.grad(loss)(state[0]), state[1])
    return optax.apply_updates(state[0], changes), moments


def step(state):
    return jax.block_until_ready(update(state))


def ours():
    """Every other save is left alone until it is durable. Training goes on beside the rest."""
    state, rows, started = build(), [], 0.0
    with suppress(Measured), resumable.Run("run", every=None, keep=2 * SAVES, bar="none") as run:
        for number in resumable.loop(range(2 * SAVES + 1)):
            blocked = time.perf_counter() - started
            if number % 2:
                wait_for_checkpoint("run", number)
                rows.append([blocked, time.perf_counter() - started])
            state = step(state)
            if number and number % 2 == 0:
                rows[-1].append(time.perf_counter() - started)
                wait_for_checkpoint("run", number)
            if number == 2 * SAVES:
                raise Measured
            run.save()
            started = time.perf_counter()

    def restore(state):
        with resumable.Run("finished", bar="none"):
            for _ in resumable.loop(range(1)):
                state = step(state)
        return jax.block_until_ready(state)

    state = restore(state)
    return rows, timed(lambda: restore(state))


def orbax(**options):
    import orbax.checkpoint as ocp

    saver = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**options))
    state, rows = build(), []
    for number in range(2 * SAVES):
        started = time.perf_counter()
        saver.save(path := os.path.abspath(str(number)), state)
        blocked = time.perf_counter() - started
        if number % 2 == 0:
            saver.wait_until_finished()
            rows.append([blocked, time.perf_counter() - started])
        state = step(state)
        if number % 2:
            rows[-1].append(time.perf_counter() - started)
            saver.wait_until_finished()
    wanted = ocp.args.PyTreeRestore(state, restore_args=ocp.checkpoint_utils.construct_restore_args(state))
    return rows, timed(lambda: jax.block_until_ready(saver.restore(path, args=wanted)))


def no_save():
    state, rows = build(), []
    for _ in range(SAVES):
        started = time.perf_counter()
        state = step(state)
        rows.append([0, 0, time.perf_counter() - started])
    return rows, 0


WAYS = {
    "resumable": ours,
    "Orbax": orbax,
    "Orbax, without compression": partial(orbax, use_compression=False),
    "no save": no_save,
}

if __name__ == "__main__" and sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        rows, restore = WAYS[sys.argv[1]]()
        print(json.dumps([*np.median(rows[WARM_UP:], axis=0), restore]))
elif __name__ == "__main__":
    rounds = [[in_new_process(__file__, way) for way in WAYS] for _ in range(ROUNDS)]
    print(f"403 MB of weights and Adam's moments, on {jax.devices()[0].device_kind}")
    table(
        ["way", "blocked, ms", "durable, ms", "a save and the next step, ms", "restore, ms"],
        (
            [way, *(f"{statistics.median(it) * 1e3:,.0f}" for it in zip(*found))]
            for way, found in zip(WAYS, zip(*rounds))
        ),
    )
