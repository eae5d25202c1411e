"""Run by `test_apart.py`, once on JAX and once on PyTorch. On TensorFlow, Keras is tested with that framework."""

import random
from functools import partial

import keras
import numpy as np
import pytest

import resumable
from harness import Crash
from keras_attributes import *  # noqa: F403  # its tests run on every back end
from replaying import assert_exact_through_crashes, attempt, tick
from resumable._tools.cli import main
from resumable.testing import AdapterConformance

BACKEND = keras.backend.backend()
on_jax, on_torch = (pytest.mark.skipif(name != BACKEND, reason=f"for {name}") for name in ("jax", "torch"))
if BACKEND == "jax":
    import jax
else:
    import torch


def described(*values):
    arrays = [keras.ops.convert_to_numpy(value) for value in keras.tree.flatten(values)]
    after = keras.ops.convert_to_numpy(keras.random.normal([2])).tolist(), random.random()
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays], after


def network(width=4, is_built=True):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    return keras.Sequential([keras.Input([3])] * is_built + layers + [keras.layers.Dense(1)])


def batches(count=2):
    return np.random.rand(count, 4, 3).astype("float32")


ONES = np.ones((4, 1), "float32")


class TestConformance(AdapterConformance):
    def seed(self, seed):
        keras.utils.set_random_seed(seed)

    def make_objects(self, width):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(width), keras.layers.Dropout(0.3)])
        model.compile("adam", "mse", run_eagerly=True)
        return {"model": model}

    def make_data(self):
        class Shuffled:
            def __iter__(self):
                return iter(batches())

        return Shuffled()

    def step(self, objects, batch):
        return objects["model"].train_on_batch(batch + keras.ops.convert_to_numpy(keras.random.normal([3])), ONES)

    def make_tensors(self):
        return [keras.ops.ones([2], dtype) for dtype in ("bool", "int32", "bfloat16", "float32")]


def on_batch(run, loop, is_built=True, optimizer="adam", width=4):
    model, logs = network(width, is_built), []
    model.compile(keras.optimizers.get(optimizer), "mse", metrics=["mae"], run_eagerly=True)
    with run:
        for epoch in loop(range(2), "epoch"):
            model.reset_metrics()
            model.optimizer.learning_rate = 0.1 / (epoch + 1)
            for x in loop(batches(), "train"):
                tick()
                logs.append(model.train_on_batch(x, ONES))
            logs.append(model.test_on_batch(batches()[0], ONES))
    return described(model.variables, model.optimizer.variables, logs)


def unbuilt_on_batch(run, loop):
    return on_batch(run, loop, is_built=False)


class Falling(keras.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`."""

    def __call__(self, step):
        return 0.1 / keras.ops.cast(step + 1, "float32")


def using_the_optimizer_between_steps(run, loop, make=lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5)):
    model, seen = network(), []
    model.compile(make(), "mse")
    with run:
        for epoch in loop(range(2), "epoch"):
            if epoch == 0:
                model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
            for x in loop(batches(1), "train"):
                tick()
                model.train_on_batch(x, ONES)
            seen.append(described(model.optimizer.variables))
            for _ in loop(range(2), "valid"):
                tick()
            seen.append(described(model.optimizer.variables, model.variables))
    return seen


def by_name():
    return keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.1), {".*bias": keras.optimizers.RMSprop()})


def several_optimizers_in_one(run, loop, make_selector=by_name):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("needs a later Keras")
    return using_the_optimizer_between_steps(run, loop, lambda: keras.optimizers.MultiOptimizer(make_selector()))


def optimizers_that_a_function_picks(run, loop):
    def by_rank():
        choices = [keras.optimizers.Adam(0.1), keras.optimizers.RMSprop()]
        return lambda variable: choices[len(variable.shape) - 1]

    return several_optimizers_in_one(run, loop, by_rank)


def two_outputs(**options):
    keras.utils.set_random_seed(0)
    x = keras.Input([3])
    model = keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in "ab"])
    model.compile("sgd", ["mse", "mae"], run_eagerly=True, **options)
    return model


def summing_each_outputs_loss(run, loop):
    model, logs = two_outputs(), []
    with run:
        for _ in loop(range(2), "epoch"):
            model.reset_metrics()
            for x in loop(batches(), "train"):
                tick()
                model.compute_loss(x, [ONES, -ONES], model(x))
                logs.append(model.get_metrics_result())
    return described(logs)


def two_outputs_on_batch(run, loop):
    model, logs = two_outputs(metrics=["mae", "mse"]), []
    with run:
        for x in loop(batches(3), "train"):
            tick()
            logs.append(model.train_on_batch(x, [ONES, -ONES]))
    return described(model.variables, logs)


def compiled_on_batch(run, loop):
    model = network()
    model.compile(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(Falling(), momentum=0.9, use_ema=True)), "mse"
    )
    with run:
        for x in loop(batches(3), "train"):
            tick()
            model.train_on_batch(x, ONES)
    return described(model.variables, model.optimizer.variables)


def fit_in_each_epoch(run, loop):
    model, seeds, losses = network(), keras.random.SeedGenerator(1), []
    model.compile("adam", "mse", run_eagerly=True)
    with run:
        for _ in loop(range(3), "epoch"):
            tick()
            x = keras.ops.convert_to_numpy(keras.random.normal([4, 3], seed=seeds))
            losses += model.fit(x, ONES, batch_size=2, verbose=0).history["loss"]
    return described(model.variables, losses)


def metric_that_builds_itself(run, loop, is_built=True):
    keras.utils.set_random_seed(0)
    score, results = keras.metrics.F1Score(), []
    if is_built:
        score.update_state(np.eye(3), np.eye(3))
    with run:
        for _ in loop(range(2), "epoch"):
            score.reset_state()
            for x in loop(batches(), "train"):
                tick()
                score.update_state(np.eye(3, dtype="float32"), x[:3])
            results.append(score.result())
    return described(results, score.variables)


def stateless(run, loop):
    model, optimizer = network(), keras.optimizers.Adam(0.1)
    optimizer.build(model.trainable_variables)

    def loss(trained, others, x):
        out, others = model.stateless_call(trained, others, x, training=True)
        return (out**2).mean(), others

    def step(state, x):
        gradients, others = jax.grad(loss, has_aux=True)(state[0], state[1], x)
        trained, moments = optimizer.stateless_apply(state[2], gradients, state[0])
        return trained, others, moments

    step, groups = jax.jit(step, donate_argnums=0), (model.trainable_variables, model.non_trainable_variables)
    state = tuple([variable.value for variable in group] for group in (*groups, optimizer.variables))
    with run:
        for x in loop(batches(3), "train"):
            tick()
            state = step(state, x)
    for variable, value in zip(model.trainable_variables + model.non_trainable_variables, state[0] + state[1]):
        variable.assign(value)
    return described(state, model(np.ones((1, 3))))


def accumulating_with_torch(run, loop, model=None, optimizer=None):
    model = model or network()
    optimizer, mean = optimizer or torch.optim.Adam(model.parameters(), 0.1), keras.metrics.Mean()
    with run:
        for step, x in enumerate(loop(batches(5), "train")):
            tick()
            loss = model(torch.from_numpy(x), training=True).square().mean()
            loss.backward()
            mean.update_state(loss)
            if step % 2 == 0:
                continue
            if isinstance(optimizer, keras.Optimizer):
                with torch.no_grad():
                    optimizer.apply([it.value.grad for it in model.trainable_weights], model.trainable_weights)
            else:
                optimizer.step()
            model.zero_grad()
    return described(list(model.state_dict().values()), mean.result())


def own_optimizer_on_torch(run, loop):
    return accumulating_with_torch(run, loop, optimizer=keras.optimizers.Adam(0.1))


def torch_inside_keras(run, loop):
    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
            self.second = network()

        def call(self, x, training=False):
            return self.second(self.first(x, training=training), training=training)

    return accumulating_with_torch(run, loop, Mixed())


def keras_inside_torch(run, loop):
    keras.backend.clear_session()  # or the names of its layers, which PyTorch takes for keys, would count on

    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(3, 3), network()

        def forward(self, x, training):
            return self.second(self.first(x), training=training)

    return accumulating_with_torch(run, loop, Mixed())


@pytest.mark.parametrize(
    "trainer",
    [
        on_batch,
        unbuilt_on_batch,
        compiled_on_batch,
        using_the_optimizer_between_steps,
        pytest.param(several_optimizers_in_one, marks=on_torch),
        pytest.param(optimizers_that_a_function_picks, marks=on_torch),
        pytest.param(summing_each_outputs_loss, marks=on_torch),
        two_outputs_on_batch,
        fit_in_each_epoch,
        metric_that_builds_itself,
        pytest.param(stateless, marks=on_jax),
        pytest.param(accumulating_with_torch, marks=on_torch),
        pytest.param(own_optimizer_on_torch, marks=on_torch),
        pytest.param(torch_inside_keras, marks=on_torch),
        pytest.param(keras_inside_torch, marks=on_torch),
    ],
)
def test_a_trainer_resumes_exactly(trainer):
    assert_exact_through_crashes(trainer)


def test_a_metric_that_is_first_built_in_the_loops_is_warned_of_and_exact_if_it_is_updated_first():
    with pytest.warns(resumable.InexactWarning, match="F1Score makes its variables at its first update"):
        assert_exact_through_crashes(partial(metric_that_builds_itself, is_built=False))


@on_torch
def test_optimizers_that_the_first_step_makes_are_warned_of_before_a_kill():
    trainer = partial(several_optimizers_in_one, make_selector=lambda: lambda variable: keras.optimizers.Adam())
    with pytest.warns(resumable.InexactWarning, match="Adam that was made inside the loops"), pytest.raises(Crash):
        attempt(trainer, "run", 4)
    with pytest.raises(resumable.ResumeError, match="made inside the loops"):
        attempt(trainer, "run")


@on_torch
def test_reading_each_outputs_loss_before_a_resumed_step_is_refused():
    def trainer(run, loop):
        model = two_outputs()
        with run:
            for x in loop(batches()):
                tick()
                model.get_metrics_result()
                model.train_on_batch(x, [ONES, ONES])

    with pytest.raises(Crash):
        attempt(trainer, "run", 1)
    with pytest.raises(resumable.ResumeError, match="read too early"):
        attempt(trainer, "run")


def test_an_unbuilt_model_of_another_width_is_refused():
    with pytest.raises(Crash):
        attempt(unbuilt_on_batch, "run", 1)
    with pytest.raises(resumable.ResumeError, match=r"\[3, 4\].*\[3, 5\]"):
        attempt(lambda run, loop: on_batch(run, loop, is_built=False, width=5), "run")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_keras_loads_what_export_writes(dtype):
    def build():
        x = keras.Input([3])
        model = keras.Model(x, keras.layers.Dense(1, dtype=dtype)(network()(x)))
        model.compile("adam", "mse", run_eagerly=True)
        model.optimizer.build(model.trainable_variables)
        return model

    model = build()
    with resumable.Run("run", bar="none"):
        for x in resumable.loop(batches()):
            model.train_on_batch(x, ONES)
    assert main(["export", "run", "model", "model.weights.h5"]) == 0
    loaded, restored = build(), build()
    untrained = described(loaded.weights)[0]
    loaded.load_weights("model.weights.h5")
    resumable.load("run").restore(model=restored)
    for other in (loaded, restored):
        assert described(other.weights)[0] == described(model.weights)[0] != untrained
        assert described(other.optimizer.variables)[0] == described(model.optimizer.variables)[0]
