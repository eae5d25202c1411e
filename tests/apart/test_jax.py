"""Run by `test_apart.py`, with four CPU devices."""

import itertools
import shutil
import threading
import warnings
from functools import partial

import equinox as eqx
import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.flax import load_file

import resumable
from harness import Crash
from replaying import (
    assert_exact_at_every_step,
    assert_exact_through_crashes,
    assert_goes_on_exactly,
    assert_warned_and_refused,
    attempt,
    crash,
    refusal_of,
    tick,
)
from resumable._tools.cli import main
from resumable.testing import AdapterConformance

DTYPES = "bool int4 uint8 int16 uint32 float8_e4m3fn bfloat16 float16 float32 complex64".split()


def described(tree):
    """All that a compiled step or a result can depend on."""

    def leaf(value):
        if not isinstance(value, jax.Array):
            return type(value), np.asarray(value).dtype, np.asarray(value).tobytes()
        numbers = jax.random.key_data(value) if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else value
        return jax.typeof(value), value.sharding, numbers.committed, np.asarray(numbers).tobytes()

    return [(jax.tree_util.keystr(path), leaf(value)) for path, value in jax.tree.leaves_with_path(tree)]


def loss_of(params, x):
    return ((x @ params["w"] + params["b"]) ** 2).mean()


def first_params(width=3):
    return {"w": jnp.ones((4, width)), "b": jnp.zeros(width)}


ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 20)))


@partial(jax.jit, donate_argnums=(0, 1))
def adam_step(params, moments, key):
    key, use = jax.random.split(key)
    loss, gradients = jax.value_and_grad(loss_of)(params, jax.random.normal(use, (8, 4)))
    changes, moments = ADAM.update(gradients, moments, params)
    return optax.apply_updates(params, changes), moments, key, loss


class TestConformance(AdapterConformance):
    has_global_generators = False

    def make_objects(self, width):
        params = first_params(width)
        return {"model": params, "moments": ADAM.init(params), "key": jax.random.key(0)}

    def make_data(self):
        return grain.MapDataset.range(3).shuffle(seed=0)

    def step(self, objects, batch):
        *new, loss = adam_step(*objects.values())
        objects.update(zip(list(objects), new))
        return loss + batch

    def make_tensors(self):
        grid = jnp.arange(6).reshape(2, 3)
        return [jnp.asarray(1.5), jnp.zeros((0, 2)), grid.T, jax.random.key(1), *map(grid.astype, DTYPES)]


def optax_with_donation(run, loop, width=3, key=jax.random.key):
    params, key, losses = first_params(width), key(0), []
    moments, best = ADAM.init(params), None
    with run:
        for epoch in loop(range(2), "epoch"):
            total = 0.0
            for _ in loop(range(3), "train"):
                tick()
                params, moments, key, loss = adam_step(params, moments, key)
                total += loss
            for x in loop(np.eye(4)[:2], "valid"):
                tick()
                losses.append(loss_of(params, x))
            best = jax.tree.map(jnp.copy, params), total
    return described((params, moments, key, losses, best))


def large_weights_read_above_the_loop(run, loop):
    params, key, drifts = first_params(20_000), jax.random.PRNGKey(0), []
    moments = ADAM.init(params)
    with run:
        for epoch in loop(range(2), "epoch"):
            before = params["w"].sum()
            for _ in loop(range(3), "train"):
                tick()
                params, moments, key, _ = adam_step(params, moments, key)
            drifts.append(params["w"].sum() - before)
    return described((params, moments, key, drifts))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(use_running_average=False)(x)))


class WithStatistics(TrainState):
    statistics: dict
    key: jax.Array


@partial(jax.jit, donate_argnums=0)
def linen_step(state, x):
    def loss(params):
        variables, key = {"params": params, **state.statistics}, jax.random.fold_in(state.key, state.step)
        out, statistics = state.apply_fn(variables, x, rngs={"dropout": key}, mutable=["batch_stats"])
        return (out**2).mean(), statistics

    gradients, statistics = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, statistics=statistics)


NORMED = Normed()
APPLY = NORMED.apply


def linen_state():
    variables = NORMED.init(jax.random.key(0), np.ones((2, 3), "float32"))
    params = variables.pop("params")
    return WithStatistics.create(apply_fn=APPLY, params=params, tx=ADAM, statistics=variables, key=jax.random.key(1))


def flax_train_state(run, loop):
    state = linen_state()
    with run:
        for epoch in loop(range(2), "epoch"):
            for x in loop(np.random.rand(3, 4, 3), "train"):
                tick()
                state = linen_step(state, x)
    return described(state)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](self.drop(self.layers[0](self.norm(x))))


@nnx.jit
def nnx_step(model, optimizer, metrics, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    metrics.update(loss=loss)


def nnx_objects():
    model = Network(nnx.Rngs(0))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), nnx.MultiMetric(loss=nnx.metrics.Average("loss"))


def nnx_in_place(run, loop):
    (model, optimizer, metrics), rngs, history = nnx_objects(), nnx.Rngs(1), []
    with run:
        for epoch in loop(range(2), "epoch"):
            model.train()
            metrics.reset()
            for _ in loop(range(2), "train"):
                tick()
                nnx_step(model, optimizer, metrics, rngs.normal((4, 3)))
            model.eval()
            for x in loop(np.ones((2, 1, 3)), "valid"):
                tick()
                history.append((model(x), metrics.compute()))
    return described((nnx.state((model, optimizer, rngs)), history))


@jax.jit
def split_step(graph, state, x):
    objects = nnx.merge(graph, state)
    nnx_step(*objects, x)
    return nnx.state(objects)


def nnx_split_and_merged(run, loop):
    objects, seen = nnx_objects(), []
    graph, state = nnx.split(objects)
    with run:
        for epoch in loop(range(2), "epoch"):
            for x in loop(np.random.rand(2, 4, 3), "train"):
                tick()
                state = split_step(graph, state, x)
            nnx.update(objects, state)
            graph, state = nnx.split(objects)
            seen.append(objects[2].compute())
    return described((state, seen))


@eqx.filter_jit(donate="all")
def equinox_step(model, moments, x):
    gradients = eqx.filter_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(model)
    changes, moments = ADAM.update(gradients, moments, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, changes), moments


def equinox(run, loop):
    model = eqx.nn.MLP(3, 1, 4, 2, activation=jax.nn.gelu, key=jax.random.key(0))
    moments = ADAM.init(eqx.filter(model, eqx.is_array))
    with run:
        for epoch in loop(range(2), "epoch"):
            for x in loop(np.random.rand(2, 4, 3), "train"):
                tick()
                model, moments = equinox_step(model, moments, x)
    return described(eqx.filter((model, moments), eqx.is_array))


def sharded(run, loop, devices=4):
    mesh = jax.make_mesh((devices,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:devices])
    split = {"w": NamedSharding(mesh, PartitionSpec(None, "model")), "b": NamedSharding(mesh, PartitionSpec())}
    params, key = jax.device_put(first_params(8), split), jax.random.key(0)
    moments = ADAM.init(params)
    with run:
        for _ in loop(range(4), "train"):
            tick()
            params, moments, key, _ = adam_step(params, moments, key)
    return described((params, moments, key))


def explicit_mesh(run, loop):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        weights = jax.device_put(jnp.ones((4, 4)), PartitionSpec("data", "model"))
        with run:
            for step in loop(range(3), "train"):
                tick()
                weights = weights * 1.1 + step
        return described(weights)


@partial(jax.pmap, axis_name="devices")
def parallel_step(params, x):
    gradients = jax.lax.pmean(jax.grad(loss_of)(params, x), "devices")
    return jax.tree.map(lambda value, gradient: value - 0.1 * gradient, params, gradients)


def pmapped(run, loop):
    params = jax.tree.map(lambda value: jnp.stack([value] * 4), first_params())
    with run:
        for x in loop(np.random.rand(3, 4, 2, 4), "train"):
            tick()
            params = parallel_step(params, x)
    return described(params)


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def tree_flatten(self):
        return (self.left, self.right), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def every_kind_of_value(run, loop):
    kept, counter = [], jax.new_ref(jnp.zeros(2))
    with run:
        for step in loop(range(3), "train"):
            tick()
            counter[...] += 1
            keys = jax.random.PRNGKey(step), jax.random.split(jax.random.key(step, impl="rbg"))
            on_host = [np.full(2, step, dtype) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn)] + [
                jnp.bfloat16.dtype.type(step)
            ]
            elsewhere = jax.device_put(jnp.ones(2), jax.devices()[step])
            numbers = [jnp.full(2, step, dtype) for dtype in DTYPES]
            kept.append(Pair((keys, jnp.asarray(step), jnp.asarray(0.5), elsewhere, on_host), numbers))
            kept.append(jax.tree_util.Partial(jnp.add, jnp.asarray(step)))
    return described((kept, counter[...]))


def doubles(run, loop):
    with jax.enable_x64(True):
        value = jnp.ones(2)
        with run:
            for _ in loop(range(3), "train"):
                tick()
                value = value / 3
        return described(value)


def stax_optimizer(run, loop):
    from jax.example_libraries import optimizers

    start, update, params_of = optimizers.momentum(0.1, 0.9)
    state, count = start(first_params()), itertools.count()
    with run:
        for x in loop(np.random.rand(3, 2, 4), "train"):
            tick()
            state = update(next(count), jax.grad(loss_of)(params_of(state), x), state)
    return described(state)


def noisy(value, rng):
    return value + rng.random()


def grain_passes(run, loop):
    data, seen = grain.MapDataset.range(6).seed(1).shuffle().random_map(noisy).batch(2), []
    with run:
        for epoch in loop(range(2), "epoch"):
            for batch in loop(data.to_iter_dataset(grain.ReadOptions(2, 2)), "train"):
                tick()
                seen.append(batch)
    return described(seen)


def grain_iterator(run, loop):
    data = grain.MapDataset.range(6).seed(1).shuffle().repeat().to_iter_dataset().filter(bool).random_map(noisy)
    batches, again, seen = iter(data.batch(2)), resumable.cycle(grain.MapDataset.range(3).shuffle(seed=2)), []
    with run:
        for _ in loop(range(5), "train"):
            tick()
            seen.append((next(batches), next(again)))
    return described(seen)


def grain_loader(run, loop, seed=0):
    sampler = grain.samplers.IndexSampler(4, shuffle=True, num_epochs=2, seed=seed)
    source = grain.sources.RangeDataSource(0, 4, 1)
    loader, seen = grain.DataLoader(data_source=source, sampler=sampler, operations=[grain.transforms.Batch(2)]), []
    with run:
        for batch in loop(loader, "train"):
            tick()
            seen.append(batch)
    return described(seen)


@pytest.mark.parametrize(
    "trainer",
    [
        optax_with_donation,
        large_weights_read_above_the_loop,
        flax_train_state,
        nnx_in_place,
        nnx_split_and_merged,
        equinox,
        sharded,
        explicit_mesh,
        pmapped,
        every_kind_of_value,
        doubles,
        stax_optimizer,
        grain_passes,
        grain_iterator,
        grain_loader,
    ],
)
def test_a_trainer_resumes_exactly(trainer):
    assert_exact_through_crashes(trainer)


@pytest.mark.parametrize(("options", "stride"), [({"key": jax.random.PRNGKey}, 1), ({"width": 20_000}, 3)])
def test_a_first_launch_can_crash_anywhere(options, stride):
    assert_exact_at_every_step(partial(optax_with_donation, **options), stride=stride)


@pytest.mark.parametrize("trainer", [optax_with_donation, flax_train_state, sharded])
def test_saving_and_resuming_compile_nothing(trainer, caplog):
    jax.clear_caches()
    attempt(trainer, None)
    with jax.log_compiles():
        with pytest.raises(Crash):
            attempt(trainer, "run", 2)
        attempt(trainer, "run")
        assert "Compiling" not in caplog.text
        jax.jit(lambda: jnp.ones(7))()
        assert "Compiling" in caplog.text


def test_show_does_not_wait_for_the_device():
    released, drawn = threading.Event(), []

    def held_up(x):
        assert released.wait(60), "the loop waited for the device"
        return x

    class Recording:
        interval = 0

        def __init__(self, **options): ...

        def draw(self, progress):
            drawn.append(progress.metrics)

        close = draw

    # A step with a callback is not run in the background, unless its input is still being worked on.
    slow = jax.jit(lambda x: jax.pure_callback(held_up, jax.typeof(x), x))
    busy = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: x @ x, x)[0, 0])
    slow.lower(busy(jnp.eye(400))).compile()
    with resumable.Run("run", bar=Recording, discover=False):
        for step in resumable.loop(range(4)):
            resumable.show(loss=loss if step else (loss := slow(busy(jnp.eye(400)))))  # noqa: F821
            if step == 2:
                assert not loss.is_ready() and drawn and not any(drawn)
                released.set()
                loss.block_until_ready()
    assert drawn[-1] == {"loss": 1.0}


def test_options_that_the_loops_change_come_back():
    def trainer(run, loop):
        total, seen = jnp.ones(2), []
        try:
            with run:
                for step in loop(range(3)):
                    tick()
                    if step == 0:
                        jax.config.update("jax_enable_x64", True)
                        jax.config.update("jax_default_matmul_precision", "highest")
                        jax.config.update("jax_default_device", jax.devices()[1])
                    total = total + jnp.array(np.random.rand(2))
                    seen.append((jax.config.jax_default_matmul_precision, jnp.ones(1).device.id))
            return described(total), seen
        finally:
            jax.config.update("jax_enable_x64", False)
            jax.config.update("jax_default_matmul_precision", None)
            jax.config.update("jax_default_device", None)

    assert_exact_through_crashes(trainer)


def test_other_devices_are_refused_unless_the_user_allows_it():
    with pytest.raises(Crash):
        attempt(sharded, "run", 2)
    with pytest.raises(resumable.ResumeError, match=r"mesh was \{'model': 4\}.*\{'model': 2\}.*allow_inexact"):
        attempt(partial(sharded, devices=2), "run")
    shutil.copytree("run", "with its devices")
    assert_goes_on_exactly(sharded, "with its devices", 2)
    with pytest.warns(resumable.InexactWarning, match="mesh"):
        ended = sharded(
            resumable.Run("run", allow_inexact=True, ignore=["Steps", "devices"]), resumable.loop, devices=2
        )
    assert {len(sharding.device_set) for _, (_, sharding, *_) in ended} == {2}


def test_a_compiled_function_that_reads_a_changing_variable_is_warned_of():
    rate, weights = 1.0, jnp.ones(2)
    step, after = jax.jit(lambda weights: weights * rate), jax.jit(lambda: weights)
    with warnings.catch_warnings(record=True, action="always") as caught, resumable.Run("run", bar="none"):
        for _ in resumable.loop(range(3), save_every=1):
            weights, rate = step(weights), rate / 2
    assert [str(it.message)[:44] for it in caught] == ["step is compiled, and goes on with the rate "]
    assert after().tolist() == [1, 1]


def test_a_changing_variable_is_passed_to_a_compiled_function():
    def trainer(is_passed, run, loop):
        rate, weights = 1.0, jnp.ones(2)
        step = jax.jit(lambda weights, given: weights * given) if is_passed else jax.jit(lambda it, _: it * rate)
        with run:
            for _ in loop(range(4)):
                tick()
                weights, rate = step(weights, rate), rate / 2
        return described(weights)

    assert_warned_and_refused(partial(trainer, False), "Pass rate to it as an argument")
    assert_exact_through_crashes(partial(trainer, True))


def test_a_change_to_a_grain_loader_is_undone_or_gets_a_new_directory():
    changed = partial(grain_loader, seed=1)
    crash(grain_loader, "run", 2)
    refusal_of(changed, "run", "Grain refuses the saved position. Undo the change, or use a new directory")
    assert_goes_on_exactly(grain_loader, "run", 2)
    assert_goes_on_exactly(changed, "new", 0)


def test_a_schedule_that_its_first_trace_changes_is_no_alarm():
    def trainer(run, loop):
        schedule, total = optax.cosine_decay_schedule(0.1, 20), jnp.zeros(2)
        step = jax.jit(lambda total, count: total + schedule(count))
        with run:
            for count in loop(range(3)):
                tick()
                total = step(total, count)
        return described(total)

    assert_exact_through_crashes(trainer)


def test_weights_that_turn_to_nan_are_noticed():
    params = first_params()
    with pytest.warns(RuntimeWarning, match="params"), resumable.Run("run", bar="none", background=False):
        for step in resumable.loop(range(3), save_every=1):
            params = jax.tree.map(lambda value: value * (np.nan if step else 2), params)


def test_training_that_nothing_announces_in_a_second_top_level_loop_is_told_of():
    params = first_params()
    with (
        pytest.warns(resumable.InexactWarning, match="'second' .* no save points"),
        resumable.Run("run", bar="none"),
    ):
        for _ in resumable.loop(range(2), "first"):
            params = jax.tree.map(lambda value: value + 1, params)
        for _ in resumable.loop(range(2), "second"):
            params = jax.tree.map(lambda value: value + 1, params)


def test_a_pytree_is_rebuilt_and_exported_outside_a_run():
    expected, _ = attempt(flax_train_state, "run")
    checkpoint = resumable.load("run")
    state = checkpoint.rebuild("state", linen_state())
    assert described(state) == expected
    assert state.apply_fn is APPLY and state.tx is ADAM
    with pytest.raises(resumable.ResumeError, match=r"Dense_0.*float32\[1\].*float32\[2\]"):
        checkpoint.rebuild(
            "state", state.replace(params=state.params | {"Dense_0": {"bias": jnp.ones(2), "kernel": 0}})
        )
    with pytest.raises(resumable.ResumeError, match="variable of that name"):
        checkpoint.rebuild("weights", state)
    assert main(["export", "run", "state", "state.safetensors"]) == 0
    assert main(["export", "run", "state.params", "params.safetensors"]) == 0
    assert "Dense_0.kernel" in load_file("params.safetensors")
    assert (load_file("state.safetensors")["params.Dense_0.kernel"] == state.params["Dense_0"]["kernel"]).all()


def test_a_model_that_trains_in_place_is_rebuilt_too():
    model, optimizer, metrics = nnx_objects()
    with resumable.Run("run", bar="none"):
        for x in resumable.loop(np.random.rand(2, 4, 3)):
            nnx_step(model, optimizer, metrics, x)
    fresh = Network(nnx.Rngs(0))
    before = described(nnx.state(fresh))
    assert described(nnx.state(resumable.load("run").rebuild("model", fresh))) == described(nnx.state(model)) != before
    assert described(nnx.state(fresh)) == before
    assert main(["export", "run", "model", "model.safetensors"]) == 0
    assert any(key.startswith("norm.scale") for key in load_file("model.safetensors"))


def test_a_new_run_starts_with_the_weights_of_another_but_not_its_optimizer():
    trained = dict(attempt(flax_train_state, "source")[0])
    state = linen_state()
    with resumable.Run("run", bar="none", start_from="source", only="state.params"):
        for _ in resumable.loop(range(1)):
            pass
    fresh = dict(described(linen_state()))
    assert dict(described(state)) == {key: (trained if key.startswith(".params") else fresh)[key] for key in fresh}
