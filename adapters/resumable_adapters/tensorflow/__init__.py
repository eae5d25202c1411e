"""The adapter for TensorFlow's eager mode and Keras 3."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from resumable.adapter import Adapter, Array, Handler, LiveArray, Source, Team
from resumable_adapters.tensorflow import data, lazy, objects, randomness, summaries, team, tensors


class TensorFlowAdapter(Adapter):
    name = "tensorflow"

    def handler(self, value: Any) -> Handler | None:
        return objects.handler(value) or data.handler(value) or summaries.handler(value)

    def array(self, value: Any) -> LiveArray | None:
        return tensors.TensorArray(value) if tensors.is_numeric(value) else None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        return tensors.make(saved, borrow)

    def reduce(self, value: Any) -> Any | None:
        return tensors.reduce(value)

    def rebuild(self, data: Any) -> Any:
        return tensors.rebuild(data)

    def random_state(self) -> Any:
        return randomness.global_state()

    def set_random_state(self, state: Any) -> None:
        randomness.set_global_state(state)

    def source(self, iterable: Any) -> Source | None:
        return data.source(iterable)

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        return objects.weights_mark(values)

    def team(self) -> Team | None:
        return team.find_team()

    @contextmanager
    def running(self) -> Iterator[None]:
        with lazy.watching(), randomness.watching(), data.watching():
            yield
