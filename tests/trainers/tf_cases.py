"""Small TensorFlow trainers, one for each way a resume goes wrong. Run as `tf_cases.py NAME [OPTION...]`."""

import hashlib
import random
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import resumable
from resumable import loop

OPTIONS = sys.argv[2:]


def report(*values):
    leaves = [np.asarray(leaf).tolist() for leaf in tf.nest.flatten(values)]
    after = float(tf.random.uniform([])), random.random()
    print("result:", hashlib.sha256(repr([leaves, after]).encode()).hexdigest()[:16])


def maybe_traced(function):
    return tf.function(function) if "traced" in OPTIONS else function


def pipeline(kind):
    rows, generator = tf.data.Dataset.range(6), tf.random.Generator.from_seed(1)
    return generator, {
        "usual": lambda: rows.shuffle(6).map(lambda row: row * 2, num_parallel_calls=2).batch(3).prefetch(2),
        "parallel": lambda: rows.map(lambda row: tf.random.uniform([]), num_parallel_calls=2).batch(3),
        "v1": lambda: tf.compat.v1.data.Dataset.range(6).shuffle(6, seed=1).batch(3),
        "repeat": lambda: rows.shuffle(6).repeat(2).batch(6),
        "cache": lambda: rows.shuffle(6).cache().shuffle(3).batch(3),
        "unknown": lambda: rows.shuffle(6).filter(lambda row: row != 2).batch(3),
        "legacy": lambda: rows.map(lambda row: tf.random.uniform([]) + tf.cast(row, tf.float32)).batch(3),
        "generator": lambda: rows.shuffle(6).map(lambda row: generator.normal([])).batch(3).prefetch(1),
    }[kind]()


def data_order():
    if "deterministic" in OPTIONS:
        tf.config.experimental.enable_op_determinism()
    (generator, data), seen = pipeline(OPTIONS[0]), []
    with resumable.Run("run", {"generator": generator}, bar="none"):
        for _ in loop(range(5), "epoch"):
            for batch in loop(data.as_numpy_iterator() if "numpy" in OPTIONS else data, "train"):
                seen.append(batch)
            if "peek" in OPTIONS:
                seen.append(next(iter(data.take(1))))
    report(seen)


def endless():
    batches, seen = resumable.cycle(pipeline("usual")[1]), []
    ahead = next(batches)
    with resumable.Run("run", bar="none"):
        for batch in loop(pipeline("usual")[1].repeat().take(8), "step"):
            seen.append((batch, ahead))
            ahead = next(batches)
    report(seen)


def own_checkpoints():
    """The optimizer's slots do not exist yet at the script's own restore, so TensorFlow defers theirs."""
    model, optimizer = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]), keras.optimizers.Adam(0.1)
    own, saved, held = tf.train.Checkpoint(model=model, optimizer=optimizer), [], []
    by_steps = {"step_counter": optimizer.iterations.value, "checkpoint_interval": 3} if "interval" in OPTIONS else {}
    manager = tf.train.CheckpointManager(own, "own", max_to_keep=2, **by_steps)
    own.restore(manager.latest_checkpoint)
    with resumable.Run("run", bar="none"):
        for _ in loop(range(3), "epoch"):
            for _ in loop(range(2), "train"):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((model(tf.ones([1, 2])) - 5) ** 2)
                optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            saved.append(manager.save())
            held.append(saved[-1] and [hashlib.sha256(it.read_bytes()).hexdigest() for it in files_of(saved[-1])])
    report(model.get_weights(), own.save_counter, saved, manager.checkpoints, held)


def files_of(checkpoint):
    return sorted(Path().glob(f"{checkpoint}.*"))


class LazyDense(tf.Module):
    def __init__(self):
        self.is_built, self.calls = False, 0
        self.noise, self.inner = tf.random.Generator.from_seed(2), keras.layers.Dense(3)

    def __call__(self, x, training=False):
        if not self.is_built:
            self.w = tf.Variable(tf.random.normal([3, 2]))
            self.is_built = True
        self.calls += 1
        return (self.inner(x) + self.noise.normal([3]) / self.calls) @ self.w

    @property
    def trainable_variables(self):
        return [self.w, *(variable.value for variable in self.inner.trainable_variables)]


class Block(keras.layers.Layer):
    def build(self, shape):
        self.dense, self.norm = keras.layers.Dense(4), keras.layers.BatchNormalization()
        self.dropout = keras.layers.Dropout(0.5)

    def call(self, x, training=False):
        return self.dropout(self.norm(self.dense(x), training=training), training=training)


def lazy_variables():
    model = LazyDense() if "module" in OPTIONS else Block()
    optimizer = keras.optimizers.Adam(0.1, gradient_accumulation_steps=2 if "module" in OPTIONS else None)
    if "scaled" in OPTIONS:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
    average, level = tf.train.ExponentialMovingAverage(0.5), tf.Variable(0.0)
    holder = tf.train.Checkpoint(seen=tf.Variable(0))

    @maybe_traced
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.random.normal([2, 3]), training=True) ** 2 * keras.random.uniform([]))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
        holder.seen.assign_add(1)
        return loss

    keras.random.uniform([])
    with resumable.Run("run", bar="none"):
        for _ in loop(range(2), "epoch"):
            for _ in loop(range(2), "train"):
                loss = step()
                level.assign(loss + random.random())
                average.apply([level])
        predictions = model(tf.ones([2, 3]))
        average.apply([level])
    report(loss, predictions, average.average(level).numpy(), holder.seen.numpy(), model(tf.ones([2, 3])))


def legacy_noise():
    """Every substituted op, at two shapes, with the global seed set again on the way."""
    seen = []

    @tf.function
    def noise(like):
        shape = tf.shape(like)
        drawn = [tf.random.normal(shape), tf.random.uniform(shape, seed=4), tf.random.truncated_normal(shape)]
        return [*drawn, tf.random.uniform(shape, 0, 99, tf.int32), tf.nn.dropout(like, 0.5)]

    with resumable.Run("run", bar="none"):
        for epoch in loop(range(3), "epoch"):
            if epoch == 2:
                tf.random.set_seed(7)
            for size in loop([3, 3, 2], "train"):
                seen.append([noise(tf.ones([size])), tf.random.shuffle(tf.range(4)), keras.random.normal([2])])
    report(seen)


def strategy():
    if "workers" in OPTIONS:
        chosen = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
        chosen = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    rows = tf.data.Dataset.from_tensor_slices(np.random.rand(8, 3).astype("float32"))
    data = chosen.experimental_distribute_dataset(rows.shuffle(8, seed=1).batch(4))
    with chosen.scope():
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(4), keras.layers.BatchNormalization()])
        optimizer, mean = keras.optimizers.Adam(0.1), keras.metrics.Mean()

    def replica_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x, training=True) - x[:, :1]) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        mean.update_state(loss)
        return loss

    step = tf.function(lambda x: chosen.run(replica_step, [x]))
    with resumable.Run("run", bar="none"):
        for _ in loop(range(3), "epoch"):
            for batch in loop(data, "train"):
                losses = step(batch)
    replicas = [variable.value.values for variable in model.variables + mean.variables]
    report(chosen.experimental_local_results(losses), [[copy.numpy() for copy in copies] for copies in replicas])


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    globals()[sys.argv[1]]()
