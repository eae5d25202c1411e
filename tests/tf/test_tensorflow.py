import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled
from tensorflow.python.ops import gen_random_ops

import resumable
from harness import Crash
from keras_attributes import *  # noqa: F403  # its tests run on every back end
from replaying import assert_exact_through_crashes, tick
from resumable import InexactWarning, ResumeError, Run, loop
from resumable.testing import AdapterConformance


class TestConformance(AdapterConformance):
    def seed(self, seed):
        keras.utils.set_random_seed(seed)

    def make_objects(self, width):
        model = keras.Sequential([keras.layers.Dense(width), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        return {"model": model, "optimizer": keras.optimizers.Adam()}

    def make_data(self):
        return tf.data.Dataset.from_tensor_slices(tf.random.normal([4, 3])).shuffle(4).batch(2)

    def step(self, objects, batch):
        model = objects["model"]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(batch + tf.random.normal([3]), training=True))
        objects["optimizer"].apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    def make_tensors(self):
        grid = tf.reshape(tf.range(6.0), [2, 3])
        dtypes = [tf.bool, tf.uint16, tf.bfloat16, tf.complex128]
        return [tf.constant(1.5), tf.zeros([0, 2]), tf.constant(["é"]), *(tf.cast(grid, dtype) for dtype in dtypes)]


def one_pass(data, step=lambda: None):
    tf.random.set_seed(0)
    with Run("run"):
        for _ in loop(data(), save_every=1):
            step()
    assert resumable.load("run").progress[0].index == 2


def rows():
    return tf.data.Dataset.range(2)


def noisy(number):
    return np.random.rand() + float(number)


def loaded(number):
    return np.sqrt(float(number))


def squares():
    for number in range(3):
        yield float(number * number)


@pytest.mark.parametrize(
    "load",
    [
        lambda: tf.data.Dataset.range(3).map(lambda x: tf.numpy_function(loaded, [x], tf.float64)),
        lambda: tf.data.Dataset.from_generator(squares, output_signature=tf.TensorSpec([], tf.float64)),
    ],
)
def test_python_that_only_loads_the_data_is_exact_and_no_alarm(load):
    def trainer(run, loop):
        def with_noise(place, x):
            return x + tf.random.stateless_uniform([], tf.stack([place, 0]), dtype=tf.float64)

        data, seen = load().enumerate().map(with_noise).prefetch(2), []
        with run:
            for _ in loop(range(2), "epoch"):
                for x in loop(data, "train"):
                    tick()
                    seen.append(float(x))
        return seen

    assert_exact_through_crashes(trainer)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: rows().map(lambda x: tf.py_function(noisy, [x], tf.float64)), "py_function"),
        (lambda: tf.data.Dataset.from_generator(lambda: map(noisy, [1, 2]), tf.float64), "from_generator"),
        (lambda: rows().map(lambda x: tf.random.uniform([]), num_parallel_calls=2), "tf.random.uniform.* parallel map"),
        (lambda: tf.random.set_seed(None) or rows().shuffle(2), "no seed at all"),
    ],
)
def test_a_pipeline_that_may_not_be_exact_is_saved_with_a_warning(data, cause):
    with pytest.warns(InexactWarning, match=cause):
        one_pass(data)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda: tf.function(lambda: tf.random.shuffle([1, 2])), "tf.random.shuffle in the tf.function"),
        (lambda: tf.function(lambda: tf.function(lambda: tf.random.normal([]))()), "tf.random.normal in the tf.func"),
        (lambda: lambda: tf.random.normal([], seed=1), "tf.random.normal is called with seed="),
    ],
)
def test_a_legacy_op_that_cannot_be_replaced_is_named_with_its_replacement(step, cause):
    with pytest.warns(InexactWarning, match=f"{cause}.*tf.random.Generator"):
        one_pass(rows, step())
    with pytest.raises(ResumeError, match=cause):
        one_pass(rows, step())


@pytest.mark.parametrize("is_built", [True, False])
def test_a_changed_architecture_is_refused_with_path_and_shapes(is_built):
    def train(model, crash):
        if is_built:
            model.build((None, 3))
        with Run("run"):
            for step in loop(range(3), save_every=1):
                model(tf.ones([1, 3]))
                if crash and step:
                    raise Crash

    with pytest.raises(Crash):
        train(keras.Sequential([keras.layers.Dense(4)]), True)
    with pytest.raises(ResumeError, match=r"layers\.0\.kernel.*\[3, 4\].*\[3, 5\]"):
        train(keras.Sequential([keras.layers.Dense(5)]), False)


def test_restore_builds_an_unbuilt_model_outside_a_run():
    model = keras.Sequential([keras.layers.Dense(2)])
    with Run("run"):
        for _ in loop(range(1)):
            expected = model(tf.ones([1, 3]))
    fresh = keras.Sequential([keras.layers.Dense(2)])
    resumable.load("run").restore(model=fresh)
    assert np.array_equal(fresh(tf.ones([1, 3])), expected)


def test_both_frameworks_in_one_run():
    def train(directory, crash=False):
        torch.manual_seed(0)
        tf.random.set_seed(0)
        left, right = torch.zeros(()), tf.Variable(0.0)
        with Run(directory):
            for step in loop(range(4), save_every=1):
                if crash and step == 2:
                    raise Crash
                left += torch.rand(())
                right.assign_add(tf.random.uniform([]))
        return left.item(), float(right)

    with pytest.raises(Crash):
        train("run", crash=True)
    assert train("run") == train("straight")


def test_a_snapshot_of_a_variable_is_no_copy_and_does_not_change():
    from resumable_adapters.tensorflow.tensors import TensorArray

    variable = tf.Variable(tf.zeros([1000]))
    first, second = (TensorArray(variable.read_value()).copy() for _ in range(2))
    assert np.shares_memory(first.bytes(), second.bytes())
    variable.assign_add(tf.ones([1000]))
    assert not first.bytes().any()


def mutable_table():
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 0.0])


def dense_table():
    return tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, [0.0, 0.0], -1, -2, initial_num_buckets=16)


@pytest.mark.parametrize("make", [mutable_table, dense_table])
def test_a_lookup_table_comes_back_with_its_order(make):
    def trainer(run, loop):
        module, seen = tf.Module(), []
        module.table, names = make(), keras.layers.StringLookup(vocabulary=["a", "b"])
        with run:
            for step in loop(range(4)):
                tick()
                keys = tf.constant(np.random.randint(0, 200, 40), tf.int64)
                module.table.insert(keys, module.table.lookup(keys) + float(names("b")))
                module.table.remove(tf.range(150 * (step == 1), dtype=tf.int64))
                seen.append(module.table.export()[0].numpy().tolist())
        return seen, module.table.lookup(tf.range(200, dtype=tf.int64)).numpy().tolist()

    assert_exact_through_crashes(trainer)


def test_switches_that_the_loops_change_come_back():
    config = tf.config.experimental

    def trainer(run, loop):
        seen = []
        try:
            with run:
                for step in loop(range(3)):
                    tick()
                    if step == 0:
                        tf.config.run_functions_eagerly(True)
                        config.enable_tensor_float_32_execution(False)
                        config.enable_op_determinism()
                    seen.append([tf.function(tf.executing_eagerly)() is True, is_op_determinism_enabled()])
                    seen.append(config.tensor_float_32_execution_enabled())
        finally:
            tf.config.run_functions_eagerly(False)
            config.enable_tensor_float_32_execution(True)
            disable_op_determinism()
        return seen

    assert_exact_through_crashes(trainer)


def test_no_patch_is_left_behind():
    def patched():
        return type(tf.Variable).__call__, OwnedIterator._create_iterator, gen_random_ops.random_uniform

    before = patched()
    one_pass(rows)
    assert patched() == before


def test_a_scripts_own_checkpoint_that_lacks_a_variable_after_a_resume_is_refused():
    def train(crash):
        weight, optimizer = tf.Variable(1.0), tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(weight=weight, optimizer=optimizer), "own", 1)
        with Run("run", background=False):
            for step in loop(range(2), save_every=1):
                if step == 0:
                    optimizer.apply_gradients([(tf.constant(1.0), weight)])
                elif crash:
                    raise Crash
                manager.save()

    with pytest.raises(Crash):
        train(crash=True)
    with pytest.raises(ResumeError, match=r"your own checkpoint lacks MomentumOptimizer\.slots\.momentum\.0"):
        train(crash=False)


def test_keras_can_save_a_model_whose_metrics_are_not_built_again_yet():
    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        model, ones = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]), np.ones((1, 1))
        model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
        with run:
            for step in loop(range(2)):
                tick()
                if step == 0:
                    model.train_on_batch(ones, ones)
                keras.utils.clear_session(free_memory=False)  # as in a new process, where Keras makes an optimizer here
                model.save("model.keras")
        return [it.numpy().tolist() for it in keras.models.load_model("model.keras").optimizer.variables]

    assert_exact_through_crashes(trainer)


def test_an_optimizer_is_not_built_for_a_model_that_was_loaded_from_a_snapshot_of_its_own():
    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        online, target, optimizer = keras.layers.Dense(1), keras.layers.Dense(1), keras.optimizers.Adam()
        target(tf.ones([1, 1]))
        with run as entered:
            for _ in loop(range(2)):
                tick()
                with tf.GradientTape() as tape:
                    loss = online(tf.ones([1, 1]))
                optimizer.apply(tape.gradient(loss, online.weights), online.weights)
                if entered:
                    entered.snapshot("best")
                    resumable.load("crashing/snapshots/best").restore(online=target)
        return [it.numpy().tolist() for it in online.weights]

    assert_exact_through_crashes(trainer)


def test_a_model_of_keras_2_is_warned_of_and_keeps_every_layer(monkeypatch):
    # TensorFlow's own copy of it, since `tf_keras` cannot be installed beside `tensorflow-cpu`.
    from tensorflow.python.keras.engine.sequential import Sequential
    from tensorflow.python.keras.layers.core import Dense

    def trainer(run, loop):
        model = Sequential([Dense(1, kernel_initializer="ones") for _ in range(3)])
        model.build([1, 1])
        with run:
            for _ in loop(range(3)):
                tick()
                for variable in model.variables:
                    variable.assign_add(tf.ones_like(variable))
        return [it.numpy().tolist() for it in model.variables]

    monkeypatch.setenv("RESUMABLE_ALLOW_INEXACT", "1")
    with pytest.warns(InexactWarning, match="Keras 2, which is not supported"):
        assert_exact_through_crashes(trainer)
