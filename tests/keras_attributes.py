"""Tests of the attributes of Keras's objects, and of its switches. The test module of each back end imports them."""

from functools import partial

import keras
import numpy as np
import pytest

from harness import Crash
from replaying import assert_exact_through_crashes, attempt, tick
from resumable import ResumeError

__all__ = [
    "test_a_change_that_cannot_be_made_again_is_refused",
    "test_a_dictionary_of_loss_objects_is_no_loss",
    "test_compiled_metric_objects_come_back",
    "test_keras_switches_that_the_loops_change_come_back",
    "test_kerass_own_bookkeeping_is_no_loss",
    "test_the_attributes_of_kerass_own_objects_come_back",
    "test_the_attributes_of_the_users_layers_come_back",
]
X = np.arange(6, dtype="float32").reshape(2, 3)


def numbers(value):
    return keras.ops.convert_to_numpy(keras.ops.cast(value, "float32")).tolist()


class Counting(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self._calls, self.__seen, self._is_warm = 0, [], False
        self.parts = {"dense": keras.layers.Dense(2), "gain": 1.0}
        self.steps = [keras.layers.ReLU(), 1]
        self._pair = (keras.layers.Identity(), 0)
        self.last = keras.layers.ReLU()

    def build(self, shape):
        self.parts["dense"].build(shape)

    def grow(self):
        self._calls += 1
        self._is_warm = True
        self.__seen.append(self._calls)
        self.parts["gain"] *= 2
        self.steps.append(self._calls)
        self._pair = (self._pair[0], self._pair[1] + 1)

    def call(self, x):
        extra = sum(self.__seen) + sum(self.steps[1:]) + self._pair[1] + self._is_warm
        return self.last(self.parts["dense"](x) * self.parts["gain"]) + extra


class Outer(keras.layers.Layer):
    def build(self, shape):
        self.inner = Counting()

    def grow(self):
        self.inner.grow()

    def call(self, x):
        return self.inner(x)


@pytest.mark.parametrize(("kind", "is_built"), [(Counting, True), (Counting, False), (Outer, False)])
def test_the_attributes_of_the_users_layers_come_back(kind, is_built):
    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        layer, seen = kind(), []
        if is_built:
            layer(X)
        with run:
            for _ in loop(range(3)):
                tick()
                seen.append(numbers(layer(X)))
                layer.grow()
        return seen, [type(it).__name__ for it in layer._flatten_layers()]

    assert_exact_through_crashes(trainer)


def test_the_attributes_of_kerass_own_objects_come_back():
    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse", run_eagerly=True)
        with run:
            for step in loop(range(3)):
                tick()
                model.fit(X, X[:, :1], shuffle=False, verbose=0)
                if step == 0:
                    model.layers[0].activation = keras.activations.tanh
                    model.layers[1].dtype_policy = "mixed_bfloat16"
                    model.optimizer.clipvalue = 1
                    model.optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.2, 5)
        return list(map(numbers, model.weights)), model.history.history

    assert_exact_through_crashes(trainer)
    assert attempt(trainer, "crashing") == attempt(trainer, None), "a finished run has the history of its last fit"


def test_kerass_own_bookkeeping_is_no_loss():
    layers = keras.layers

    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(1, 2)
            first = [layers.Rescaling(0.5), layers.Conv1D(2, 1), layers.LayerNormalization(), layers.PReLU()]
            self.stack = [*first, layers.Bidirectional(layers.GRU(1)), layers.Lambda(lambda x: x), layers.Dense(1)]

        def call(self, x):
            x = self.attention(x, x)
            for layer in self.stack:
                x = layer(x)
            return x

    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        model = Mixed()
        model.compile("sgd", keras.losses.Huber(), run_eagerly=keras.backend.backend() != "jax")
        with run:
            for _ in loop(range(2)):
                tick()
                model.train_on_batch(X[:, :2, None], X[:, :1])
        return list(map(numbers, model.weights))

    assert_exact_through_crashes(trainer)


def replace_a_layer(model):
    model.layers[0].last = model.layers[0]._pair[0]


def compile_with_another_loss(model):
    model.compile(model.optimizer, "mae")


@pytest.mark.parametrize(("change", "name"), [(replace_a_layer, "last"), (compile_with_another_loss, "loss")])
def test_a_change_that_cannot_be_made_again_is_refused(change, name):
    def trainer(change, run, loop):
        model = keras.Sequential([keras.Input([3]), Counting()])
        model.compile("sgd", "mse")
        with run:
            for step in loop(range(3)):
                tick()
                if step == 0:
                    change(model)

    with pytest.raises(Crash):
        attempt(partial(trainer, change), "run", 2)
    with pytest.raises(ResumeError, match=f"the loops had replaced .*{name}"):
        attempt(partial(trainer, change), "run")


def test_keras_switches_that_the_loops_change_come_back():
    def trainer(run, loop):
        seen = []
        try:
            with run:
                for step in loop(range(3)):
                    tick()
                    if step == 0:
                        keras.config.set_floatx("float16")
                        keras.config.set_dtype_policy("mixed_bfloat16")
                    seen.append((keras.config.floatx(), keras.layers.Identity().compute_dtype))
        finally:
            keras.config.set_floatx("float32")
            keras.config.set_dtype_policy("float32")
        return seen

    assert_exact_through_crashes(trainer)


@pytest.mark.parametrize("others", [[], ["accuracy"]], ids=["alone", "beside a name"])
def test_compiled_metric_objects_come_back(others):
    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        model, seen = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, "sigmoid")]), []
        metrics = [*others, keras.metrics.RootMeanSquaredError()]
        model.compile("sgd", "mse", metrics=metrics, run_eagerly=True)
        with run:
            for step in loop(range(5)):
                tick()
                if step == 3:  # so that one resume resets them before Keras has built its lists
                    model.reset_metrics()
                seen.append(model.train_on_batch(X + step, np.eye(2, 1), return_dict=True))
        return seen

    assert_exact_through_crashes(trainer)


def test_a_dictionary_of_loss_objects_is_no_loss():
    def trainer(run, loop):
        keras.utils.set_random_seed(0)
        rows = keras.Input([3])
        model, seen = keras.Model(rows, [keras.layers.Dense(3, name=name)(rows) for name in "ab"]), []
        model.compile("sgd", {"a": "mse", "b": keras.losses.MeanAbsoluteError()}, run_eagerly=True)
        with run:
            for _ in loop(range(2)):
                tick()
                seen.append(model.train_on_batch(X, [X, X], return_dict=True))
        return seen

    assert_exact_through_crashes(trainer)
