"""Each test provokes a message about TensorFlow or Keras, does what it says, and gets what it promises."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file

import resumable
from replaying import (
    assert_exact_through_crashes,
    assert_goes_on_exactly,
    assert_warned_and_refused,
    attempt,
    crash,
    refusal_of,
    tick,
)
from resumable import Run
from resumable._tools.cli import main


def assert_exact_after_a_crash(trainer):
    """In the second epoch. Tracing makes each launch too slow for more crashes."""
    crash(trainer, "mended", 4)
    assert_goes_on_exactly(trainer, "mended", 4)


def rows():
    return tf.data.Dataset.range(3)


def reading(make, seed=0):
    def trainer(run, loop):
        tf.random.set_seed(seed)
        data, seen = make(), []
        with run:
            for _ in loop(range(2), "epoch"):
                for item in loop(data, "train"):
                    tick()
                    seen.append(float(item))
        return seen

    return trainer


def noisy(**options):
    return rows().map(lambda _: tf.random.uniform([]), **options)


def noisy_without_state():
    return rows().map(lambda row: tf.random.stateless_uniform([], [row, 0]), num_parallel_calls=2)


UNSEEDED = reading(lambda: rows().shuffle(3), seed=None)
PARALLEL = reading(partial(noisy, num_parallel_calls=2))
PIPELINES = {
    "Call tf.random.set_seed": (UNSEEDED, reading(lambda: rows().shuffle(3))),
    "or pass seed=": (UNSEEDED, reading(lambda: rows().shuffle(3, seed=1), seed=None)),
    "Drop num_parallel_calls": (PARALLEL, reading(noisy)),
    "or use tf.random.stateless_": (PARALLEL, reading(noisy_without_state)),
}


@pytest.mark.parametrize("remedy", PIPELINES)
def test_a_pipeline_that_does_not_repeat_itself(remedy):
    warned, mended = PIPELINES[remedy]
    assert_warned_and_refused(warned, remedy, 4)
    assert_exact_after_a_crash(mended)


def test_a_pipeline_on_a_shared_random_map_is_built_once():
    def trainer(is_built_once, run, loop):
        tf.random.set_seed(0)
        shared, seen = noisy(), []
        data = shared.batch(1)
        with run:
            for _ in loop(range(3), "epoch"):
                for item in loop(data if is_built_once else shared.batch(1), "train"):
                    tick()
                    seen.append(float(item[0]))
        return seen

    assert_warned_and_refused(partial(trainer, False), "Build the pipeline once, before the loops", 7)
    assert_exact_after_a_crash(partial(trainer, True))


def test_a_pipeline_that_is_ahead_of_the_save_is_built_anew():
    def make():
        return rows().shuffle(3, seed=1)

    kept = make()
    crash(reading(lambda: kept), "run", 1)
    attempt(reading(lambda: kept), "other")
    refusal_of(reading(lambda: kept), "run", "more passes than at the save.*Build it anew with the run")
    assert_goes_on_exactly(reading(make), "run", 1)


def drawing(draw, is_traced):
    def trainer(run, loop):
        tf.random.set_seed(0)
        generator, seen = tf.random.Generator.from_seed(0), []
        step = tf.function(draw) if is_traced else draw
        with run:
            for number in loop(range(6)):
                tick()
                seen.append(step(generator, tf.constant(number)).numpy().tolist())
        return seen

    return trainer


@pytest.mark.parametrize(
    "mended",
    [
        lambda generator, number: tf.argsort(generator.uniform([9])),
        lambda generator, number: tf.random.experimental.stateless_shuffle(tf.range(9), [number, 0]),
    ],
    ids=["a generator", "a stateless op"],
)
def test_a_legacy_op_is_replaced(mended):
    said = r"Draw from a tf.random.Generator made before the loops, or use a tf.random.stateless_\* op"
    assert_warned_and_refused(drawing(lambda generator, number: tf.random.shuffle(tf.range(9)), True), said)
    assert_exact_after_a_crash(drawing(mended, True))


def test_what_a_scripts_own_checkpoint_lacks_is_created_before_the_loops():
    def trainer(is_created, run, loop):
        weight, optimizer = tf.Variable(1.0), tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
        own = tf.train.Checkpoint(weight=weight, optimizer=optimizer)
        if is_created:
            optimizer.apply_gradients([(tf.constant(0.0), weight)])
        with run:
            for step in loop(range(3)):
                tick()
                if step == 0:
                    optimizer.apply_gradients([(tf.constant(1.0), weight)])
                own.write("own")
        return {name: tf.train.load_variable("own", name) for name, _ in tf.train.list_variables("own") if "/" in name}

    crash(partial(trainer, False), "run", 1)
    refusal_of(partial(trainer, False), "run", "your own checkpoint lacks.*Create it before the loops")
    assert_exact_through_crashes(partial(trainer, True))


def test_a_layer_that_a_resume_never_builds_is_created_before_the_loops():
    class Late(tf.Module):
        def build(self):
            self.inner = tf.Module()
            self.inner.weight = tf.Variable(1.0)

    def trainer(is_created, run, loop):
        model = Late()
        if is_created:
            model.build()
        with run:
            for step in loop(range(3)):
                tick()
                if step == 0 and not is_created:
                    model.build()
                if step == 0:
                    model.inner.weight.assign_add(1.0)
        return [float(it) for it in model.variables]

    crash(partial(trainer, False), "run", 1)
    refusal_of(partial(trainer, False), "run", "was never created.*Create it before the loops")
    assert_exact_through_crashes(partial(trainer, True))


def test_a_metric_that_is_read_too_early_is_updated_and_reset_before_the_loops():
    def trainer(is_updated, run, loop):
        score, seen = keras.metrics.F1Score(), []
        if is_updated:
            score.update_state(np.eye(2), np.eye(2))
            score.reset_state()
        with run:
            for step in loop(range(3)):
                tick()
                seen.append(step and score.result().numpy().tolist())
                score.update_state(np.eye(2), np.random.rand(2, 2))
        return seen

    with pytest.warns(resumable.InexactWarning, match="Update it once before the loops, and reset it"):
        crash(partial(trainer, False), "run", 2)
    refusal_of(partial(trainer, False), "run", "read too early.*Update it once before the loops, and reset it")
    assert_exact_through_crashes(partial(trainer, True))


def test_models_that_are_compiled_before_the_loops_are_chosen_by_a_variable():
    def trainer(compiles_again, run, loop):
        keras.utils.set_random_seed(0)
        layer, ones, losses, chosen = keras.layers.Dense(1), np.ones((1, 1)), [], "mse"
        models = {loss: keras.Sequential([keras.Input([1]), layer]) for loss in ("mse", "mae")}
        for loss, model in models.items():
            model.compile("sgd", loss, run_eagerly=True)
        with run:
            for step in loop(range(3)):
                tick()
                if step == 1 and compiles_again:
                    models["mse"].compile(models["mse"].optimizer, "mae", run_eagerly=True)
                elif step == 1:
                    chosen = "mae"
                losses.append(float(models[chosen].train_on_batch(ones, ones)))
        return losses

    crash(partial(trainer, True), "run", 2)
    refusal_of(partial(trainer, True), "run", "the loops had replaced .*choose among them by a variable")
    assert_exact_through_crashes(partial(trainer, False))


def test_a_model_that_export_cannot_write_for_keras_goes_another_way(capsys):
    class Doubling(keras.layers.Dense):
        def save_own_variables(self, store):
            store["doubled"] = 2 * self.kernel.numpy()

        def load_own_variables(self, store):
            self.kernel.assign(store["doubled"][...] / 2)

    def build():
        return keras.Sequential([keras.Input([1]), Doubling(1, use_bias=False)])

    model = build()
    with Run("run"):
        for _ in resumable.loop(range(1)):
            model.weights[0].assign([[7.0]])
    assert main(["export", "run", "model", "model.weights.h5"]) == 2
    assert "Export it to .safetensors; or call resumable.load(path).restore(model=model)" in capsys.readouterr().err

    assert main(["export", "run", "model", "model.safetensors"]) == 0
    assert [it.item() for it in load_file("model.safetensors").values()] == [7]

    restored, loaded = build(), build()
    resumable.load("run").restore(model=restored)
    restored.save_weights("model.weights.h5")
    loaded.load_weights("model.weights.h5")
    assert loaded.weights[0].numpy().item() == 7
