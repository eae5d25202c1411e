"""The adapter for TensorFlow's eager mode. It builds on that for Keras."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from resumable.adapter import Array, Handler, LiveArray, Source, Switch, Team
from resumable_adapters.tensorboard import EventsAdapter
from resumable_adapters.tensorflow import (
    checkpoints,
    creation,
    data,
    iterators,
    objects,
    randomness,
    summaries,
    switches,
    tables,
    team,
    tensors,
)

#: Where a checkpoint may name classes and functions.
_NAMEABLE = tuple(
    f"tensorflow.python.ops.{it}." for it in ("math_ops", "nn_ops", "nn_impl", "gen_math_ops", "gen_nn_ops")
)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith(("tensorflow.", "keras."))


class TensorFlowAdapter(EventsAdapter):
    name = "tensorflow"

    def handler(self, value: Any) -> Handler | None:
        found = objects.handler(value) or data.handler(value) or iterators.handler(value)
        return found or summaries.handler(value) or tables.handler(value)

    def is_transparent(self, value: Any) -> bool | None:
        if type(value) is tf.data.NumpyIterator:
            return True
        return False if type(value).__module__.startswith("tensorflow.") and isinstance(value, Iterator) else None

    def is_harmless(self, value: Any) -> bool | None:
        return (_is_ours(value) and objects.is_machinery(value)) or None

    def allows(self, module: str, name: str) -> bool | None:
        if module.partition(".")[0] != "tensorflow":
            return None
        return f"{module}.".startswith(_NAMEABLE) or name == "NumpyIterator"

    def array(self, value: Any) -> LiveArray | None:
        return tensors.TensorArray(value) if tensors.is_numeric(value) else None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        return tensors.make(saved, borrow)

    def reduce(self, value: Any) -> Any | None:
        return tensors.reduce(value)

    def rebuild(self, data: Any) -> Any:
        return iterators.blank() if data == ["iterator"] else tensors.rebuild(data)

    def random_state(self) -> Any:
        return randomness.global_state()

    def set_random_state(self, state: Any) -> None:
        randomness.set_global_state(state)

    def switches(self) -> dict[str, Switch]:
        return switches.SWITCHES

    def source(self, iterable: Any) -> Source | None:
        return data.source(iterable)

    def for_later(self, value: Any) -> Any | None:
        return value if issubclass(type(value), tf.Tensor) and "CPU" not in value.device else None

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        return objects.weights_mark(values)

    def team(self) -> Team | None:
        return team.find_team()

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            super().running(),
            creation.watching(),
            randomness.watching(),
            iterators.watching(),
            checkpoints.watching(),
            tables.watching(),
        ):
            yield
