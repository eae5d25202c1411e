"""TensorFlow's global generators and its global step, and the counters hidden in legacy random ops.

A seeded legacy op inside `tf.function` counts its calls in its kernel, where nothing can read them. A
Philox `Generator` with the same seeds gives the same numbers and can be saved, so it takes the op's place
wherever that op would have exactly one kernel. Everywhere else, a warning names the op.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import control_flow_util, gen_random_ops, gradients_util, stateful_random_ops
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from resumable.adapter import calling_objects, is_looping, warn_of_loss
from resumable_adapters.keras import global_generator
from resumable_adapters.patch import around

#: By op type: the function that makes it, and what to call it in a message.
LEGACY = {
    "RandomStandardNormal": ("random_standard_normal", "tf.random.normal"),
    "RandomUniform": ("random_uniform", "tf.random.uniform (or tf.nn.dropout)"),
    "RandomUniformInt": ("random_uniform_int", "tf.random.uniform"),
    "TruncatedNormal": ("truncated_normal", "tf.random.truncated_normal"),
    "ParameterizedTruncatedNormal": ("parameterized_truncated_normal", "tf.random.truncated_normal"),
    "RandomShuffle": ("random_shuffle", "tf.random.shuffle"),
    "Multinomial": ("multinomial", "tf.random.categorical"),
    "RandomGamma": ("random_gamma", "tf.random.gamma"),
    "RandomPoissonV2": ("random_poisson_v2", "tf.random.poisson"),
}
_REPLACEMENT = "Draw from a tf.random.Generator made before the loops, or use a tf.random.stateless_* op."


class _Kernel:
    """Stands in for one legacy op's kernel."""

    def __init__(self, key: str, seeds: Any, graph: Any, saved: Any) -> None:
        self.graph = weakref.ref(graph)
        # The saved seeds win: the first run may have traced this under an earlier global seed.
        self.key, self.first = key, np.array([0, seeds[1], seeds[0]], np.int64) if saved is None else saved
        # Not `tf.Variable`, which a function that is being traced would take for one of its own.
        self.generator = tf.random.Generator(state=ResourceVariable(self.first, trainable=False), alg="philox")

    def state(self) -> Any:
        with tf.init_scope():
            return self.generator.state.numpy()

    def reset(self, state: Any) -> None:
        self.first = state
        self.generator.reset(state)

    @property
    def has_run(self) -> bool:
        return not np.array_equal(self.state(), self.first)


class _State:
    def __init__(self) -> None:
        self.kernels: list[_Kernel] = []
        self.saved: dict[str, Any] = {}  # for kernels that have not been traced again
        self.in_graph: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()
        self.modes: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()
        self.warned: set[str] = set()
        self.is_seed_explicit = self.keeps_last_draw = False
        self.before_draw: Any = None
        self.drawn_shape: Any = None


_state = _State()


def _rewound(state: Any) -> Any:
    return np.array([0, *state[1:]], np.int64)


def _stream() -> Any:
    """What eager ops take their seeds from, once `tf.random.set_seed` has been called."""
    return getattr(context.context(), "_rng", None)


def set_stream(state: Any) -> None:
    if state != _stream().getstate():
        _stream().setstate(state)
        context.context().clear_kernel_cache()  # a seed that comes again would find its kernel already advanced


def global_state() -> dict[str, Any]:
    generator = stateful_random_ops.global_generator
    step = tf.compat.v1.train.get_global_step()
    return {
        "stream": _stream() and np.array(_stream().getstate()[1], np.uint32),
        "seed": context.global_seed(),
        "generator": None if generator is None else generator.state.numpy(),
        "global_step": None if step is None else step.numpy(),
        "kernels": _state.saved | {kernel.key: kernel.state() for kernel in _state.kernels},
    }


def set_global_state(state: dict[str, Any]) -> None:
    if state["stream"] is not None:
        if context.global_seed() != state["seed"]:
            tf.random.set_seed(state["seed"])
        set_stream((3, tuple(state["stream"].tolist()), None))
    if state.get("keras") is not None and "keras" in sys.modules:  # before Keras had an adapter of its own
        global_generator(create=True).state.assign(state["keras"])
    if state["generator"] is not None and stateful_random_ops.global_generator is None:
        tf.random.set_global_generator(tf.random.Generator.from_state(state["generator"], alg="philox"))
    elif state["generator"] is not None:
        tf.random.get_global_generator().reset(state["generator"])
    if state["global_step"] is not None:
        tf.compat.v1.train.get_or_create_global_step().assign(state["global_step"])
    _state.saved = dict(state["kernels"])
    for kernel in _state.kernels:
        kernel.reset(_state.saved.get(kernel.key, _rewound(kernel.first)))


def keep_last_draw(keep: bool) -> None:
    _state.keeps_last_draw, _state.before_draw = keep, None


def undo_last_draw(shape: Any) -> None:
    """Undoes the draw in `tf.Variable(tf.random.normal(shape))`, which the saved run made before its save."""
    if _state.before_draw is not None and tf.executing_eagerly() and _state.drawn_shape == shape:
        set_stream(_state.before_draw)
    _state.before_draw = None


@contextmanager
def preserved() -> Iterator[None]:
    before = _stream() and _stream().getstate()
    yield
    if before:
        set_stream(before)


def _warn_once(message: str) -> None:
    if message not in _state.warned:
        _state.warned.add(message)
        warn_of_loss(
            f"{message}, so its random numbers will not be the same after a resume. {_REPLACEMENT}",
            page="tensorflow-random",
        )


def _get_seed(get_seed: Callable[..., Any], op_seed: Any) -> Any:
    _state.is_seed_explicit = op_seed is not None
    if _state.keeps_last_draw and tf.executing_eagerly() and _stream():
        _state.before_draw, _state.drawn_shape = _stream().getstate(), None
    return get_seed(op_seed)


def _reseed(set_seed: Callable[..., Any], *args: Any) -> None:
    """Seeding clears TensorFlow's kernels, and their counters with them."""
    set_seed(*args)
    _state.saved = {key: _rewound(state) for key, state in _state.saved.items()}
    for kernel in _state.kernels:
        kernel.reset(_rewound(kernel.first))


def _has_one_kernel(graph: Any) -> bool:
    is_outermost = graph.building_function and not getattr(graph.outer_graph, "building_function", False)
    if not is_outermost or control_flow_util.GraphOrParentsInXlaContext(graph) or tf.distribute.has_strategy():
        return False
    return not any(isinstance(caller, StructuredFunctionWrapper) for caller in calling_objects())


def _draw(op: str, legacy: Callable[..., Any], *args: Any, **options: Any) -> Any:
    seeds = options.get("seed"), options.get("seed2")
    if tf.executing_eagerly():
        if _state.is_seed_explicit and is_looping():
            _warn_once(f"{LEGACY[op][1]} is called with seed=, which keeps a hidden counter")
        result = legacy(*args, **options)
        _state.drawn_shape = result.shape
        return result
    graph = tf.compat.v1.get_default_graph()
    if op not in _SUBSTITUTES or not any(seeds) or not _has_one_kernel(graph):
        return legacy(*args, **options)
    counts = _state.in_graph.setdefault(graph, Counter())
    inputs = tf.nest.flatten(graph.structured_input_signature)
    shown = [it if isinstance(it, tf.TensorSpec | int | float | str) else type(it).__name__ for it in inputs]
    key = f"{graph.name} {shown} {op}"
    counts[key] += 1
    key = f"{key} {counts[key]}"
    if any(kernel.key == key and kernel.has_run for kernel in _state.kernels):
        _state.saved.pop(key, None)
        _warn_once(f"{LEGACY[op][1]} is in {graph.name}, which is traced more than once for the same inputs")
    with tf.init_scope():
        _state.kernels.append(_Kernel(key, seeds, graph, _state.saved.get(key)))
    return _SUBSTITUTES[op](
        _state.kernels[-1].generator,
        *args,
        **{k: v for k, v in options.items() if k not in ("seed", "seed2", "name")},
    )


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "RandomStandardNormal": lambda generator, shape, dtype: generator._standard_normal(shape, dtype),
    "RandomUniform": lambda generator, shape, dtype: generator._uniform(shape, dtype),
    "RandomUniformInt": lambda generator, shape, low, high: generator.uniform(shape, low, high, low.dtype),
    "TruncatedNormal": lambda generator, shape, dtype: generator._truncated_normal(shape, dtype),
}


def op_types(graph: Any) -> Iterator[tuple[str, bool]]:
    """The type of every op in a function and those it calls, and whether it has a seed."""
    for op in graph.get_operations():
        yield op.type, op.type in LEGACY and bool(op.get_attr("seed") or op.get_attr("seed2"))
    for function in graph._functions.values():
        for node in function.cached_definition.node_def:
            yield node.op, node.op in LEGACY and bool(node.attr["seed"].i or node.attr["seed2"].i)


def _call(call: Callable[..., Any], function: Any, inputs: Any, captured_inputs: Any, *args: Any, **kwargs: Any) -> Any:
    graph, is_eager = function.graph, tf.executing_eagerly()
    if is_eager and graph not in _state.modes and is_looping():
        _state.modes[graph] = set()
        for op in sorted({op for op, is_seeded in op_types(graph) if is_seeded}):
            _warn_once(f"{LEGACY[op][1]} in the tf.function {graph.name} keeps a hidden counter")
    if graph in _state.in_graph:
        # Under a tape, or inside another function, the legacy op would get a second kernel.
        modes = _state.modes.setdefault(graph, set())
        modes.add(
            gradients_util.PossibleTapeGradientTypes([*inputs, *captured_inputs])
            if is_eager
            else id(tf.compat.v1.get_default_graph())
        )
        if len(modes) > 1:
            _warn_once(f"the tf.function {graph.name} has legacy random ops and is called from several contexts")
    return call(function, inputs, captured_inputs, *args, **kwargs)


@contextmanager
def watching() -> Iterator[None]:
    # Functions traced in an earlier run, as in a notebook, still draw from its kernels.
    _state.warned.clear()
    _state.saved = {}
    _state.kernels = [kernel for kernel in _state.kernels if kernel.graph() is not None]
    with ExitStack() as patches:
        for op, (function, _) in LEGACY.items():
            patches.enter_context(around(gen_random_ops, function, partial(_draw, op)))
        patches.enter_context(around(random_seed, "get_seed", _get_seed))
        patches.enter_context(around(context.Context, "_set_global_seed", _reseed))
        patches.enter_context(around(ConcreteFunction, "_call_flat", _call))
        yield
    keep_last_draw(False)
