"""TensorFlow: the time a save blocks, and the time a resume takes early and late in a run."""

import logging
import statistics
import tempfile
import time
from contextlib import suppress

import keras
import numpy as np
import tensorflow as tf
from common import table, timed

from resumable import Run, Store, loop


class Crash(Exception):
    pass


def blocked():
    model = keras.Sequential([keras.Input([2048]), *(keras.layers.Dense(2048) for _ in range(18))])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    variables = [variable.value for variable in model.variables + optimizer.variables]

    def update():
        for variable in variables:
            variable.assign_add(tf.ones_like(variable))

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        theirs, usual = timed(lambda: checkpoint.write(f"{folder}/tf")), timed(update)
        gaps, updates, left = [], [], time.perf_counter()
        with suppress(Crash), Run(f"{folder}/run", bar="none", keep=1, ignore=["variables", "update"]) as run:
            for step in loop(range(9)):
                gaps.append(time.perf_counter() - left)
                updates.append(timed(update, 1))
                while run._job.engine.saver.writer.is_busy:
                    time.sleep(0.01)
                if step == 4:
                    raise Crash
                run.save()
                left = time.perf_counter()
        assert Store(f"{folder}/run").names() == ["ckpt-00000004"]
    ours, copying = statistics.median(gaps[2:]), statistics.median(updates[2:]) - usual
    return [
        (
            "blocked per save, 0.9 GB",
            f"{ours * 1e3:.0f} ms, {ours / theirs:.2f}x tf.train.Checkpoint's {theirs * 1e3:.0f} ms",
        ),
        ("the next update, which copies on write", f"{copying * 1e3:+.0f} ms"),
    ]


def resume_time(epoch):
    images = np.random.rand(10_000, 28, 28).astype("float32")

    def train(folder):
        tf.random.set_seed(0)
        data = tf.data.Dataset.from_tensor_slices(images).shuffle(10_000).map(lambda x: x * 2).batch(100).prefetch(2)
        at, start = (epoch - 1) * 100 + 50, time.perf_counter()
        with Run(folder, bar="none"):
            for _ in loop(range(epoch)):
                for _ in (batches := loop(data, save_every=at)):
                    if batches.step == at:
                        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        return statistics.median(train(folder) for _ in range(5))


def rows():
    yield from blocked()
    early, late = resume_time(2), resume_time(50)
    yield "resume in epoch 2, and in epoch 50", f"{early * 1e3:.0f} ms and {late * 1e3:.0f} ms ({late / early:.2f}x)"


if __name__ == "__main__":
    logging.getLogger("resumable").disabled = True
    table(["measure", "result"], rows())
