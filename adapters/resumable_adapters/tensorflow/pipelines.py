"""Reads a `tf.data` pipeline, to tell what one pass leaves behind for the next."""

from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import DatasetV1Adapter
from tensorflow.python.framework.config import is_op_determinism_enabled

from resumable_adapters.tensorflow.purity import is_pure
from resumable_adapters.tensorflow.randomness import LEGACY, op_types

#: Each of these opens its inputs exactly once for each of its own passes, when that pass is opened.
_ONCE = frozenset(
    """Map ParallelMap Batch ParallelBatch PaddedBatch Prefetch Options Take Skip
    Filter Zip Unbatch Shard AssertCardinality FlatMap Interleave ParallelInterleave""".split()
)
_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc", "GeneratorDataset"})
_WRITES = ("Assign", "RngReadAndSkip", "RngSkip", "StatefulStandard", "StatefulUniform", "StatefulTruncated")


@dataclass
class Pipeline:
    #: The steps that keep state between passes: shuffles, and functions with random ops or variables.
    stateful: list[Any] = field(default_factory=list)
    #: Whether the only such state is the number of times that each shuffle has been opened.
    is_counted: bool = True
    written: list[Any] = field(default_factory=list)  # handles of the variables that it changes
    concerns: list[str] = field(default_factory=list)
    #: Whether all that its Python changes is saved with the program, as long as no pass is under way.
    has_python_in_reach: bool = False


def unwrapped(dataset: Any) -> Any:
    """`tf.compat.v1` wraps each step, and hands its passes on to that step."""
    while isinstance(dataset, DatasetV1Adapter):
        dataset = dataset._dataset
    return dataset


def read(dataset: Any) -> Pipeline:
    pipeline = Pipeline()
    _visit(dataset, pipeline, is_once=True)
    return pipeline


def _kind(step: Any) -> str:
    return type(step).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def _visit(step: Any, pipeline: Pipeline, is_once: bool) -> None:
    kind = _kind(step := unwrapped(step))
    pipeline.has_python_in_reach |= "_resumable_has_python_in_reach" in vars(step)
    if kind == "Shuffle" and not (int(step._seed) or int(step._seed2)):
        pipeline.concerns.append("its shuffle has no seed at all. Call tf.random.set_seed, or pass seed=.")
    if kind == "Shuffle" and step._reshuffle_each_iteration is not False:
        pipeline.is_counted &= is_once and not any(step is other for other in pipeline.stateful)
        pipeline.stateful.append(step)
    elif kind == "Random" and getattr(step, "_rerandomize", False):
        pipeline.is_counted = False
        pipeline.stateful.append(step)
    for wrapper in step._functions():
        _visit_function(step, kind, wrapper.function, pipeline)
    for source in step._inputs():
        _visit(source, pipeline, is_once and kind in _ONCE)


def _visit_function(step: Any, kind: str, function: Any, pipeline: Pipeline) -> None:
    ops = {op for op, _ in op_types(function.graph)}
    random_ops, writes = sorted(ops & LEGACY.keys()), any(op.startswith(_WRITES) for op in ops)
    if ops & _PYTHON and not pipeline.has_python_in_reach and not _runs_pure_python(function.graph):
        pipeline.concerns.append(
            "it runs Python (py_function or from_generator) in a background thread, and that code may draw random "
            "numbers or keep state. Have it only load the data, and use tf.random.stateless_* ops for randomness."
        )
    # Under `enable_op_determinism`, TensorFlow runs such a map in order.
    if kind.startswith("Parallel") and (random_ops or writes) and not is_op_determinism_enabled():
        what = LEGACY[random_ops[0]][1] if random_ops else "a stateful generator"
        pipeline.concerns.append(
            f"{what} in a parallel map gives other results in every run. Drop num_parallel_calls, or use "
            "tf.random.stateless_* ops."
        )
    has_datasets = any(it.dtype == tf.variant for it in function.captured_inputs)
    if random_ops or writes or has_datasets:
        pipeline.is_counted = False
        pipeline.stateful.append(step)
    if writes:
        pipeline.written += [it for it in function.captured_inputs if it.dtype == tf.resource]


def _runs_pure_python(graph: Any) -> bool:
    nodes = [op.node_def for op in graph.get_operations()]
    nodes += [node for called in graph._functions.values() for node in called.cached_definition.node_def]
    tokens = [node.attr["token"].s for node in nodes if node.op in _PYTHON and "token" in node.attr]
    return bool(tokens) and all(map(is_pure, tokens))
