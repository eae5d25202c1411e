"""The adapter for Keras 3 on any back end. Nothing here imports Keras, so TensorFlow's adapter can build on it."""

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from resumable.adapter import Adapter, Edits, Merge, Switch, refuse_inexact
from resumable_adapters.keras import attributes, backends, merging, objects
from resumable_adapters.keras.structure import Structure, backend, keras_is

_HANDLERS = {"jax": backends.OnJax, "numpy": backends.OnJax, "torch": backends.OnTorch}
#: The iterators through which `fit` reads its data, and its bar.
_FEEDING = (
    "keras.src.utils.progbar.",
    "keras.src.trainers.epoch_iterator.",
    "keras.src.trainers.data_adapters.",
    *(f"keras.src.backend.{name}.trainer." for name in ("tensorflow", "jax", "torch")),
)


def global_generator(create: bool = False) -> Any:
    """What `keras.random` draws from when it is given no seed."""
    if create:
        return sys.modules["keras.src.random.seed_generator"].global_seed_generator()
    return _global_state().get_global_attribute("global_seed_generator")


def _global_state() -> Any:
    return sys.modules["keras.src.backend.common.global_state"]


def _read_policy() -> str | None:
    """Not `keras.config.dtype_policy()`: with none set, that would fix one from the present `floatx`."""
    policy = _global_state().get_global_attribute("dtype_policy")
    return None if policy is None else str(policy.name)


def _write_policy(name: str | None) -> None:
    policy = None if name is None else sys.modules["keras"].dtype_policies.get(name)
    _global_state().set_global_attribute("dtype_policy", policy)


class KerasAdapter(Adapter):
    name = "keras"

    def handler(self, value: Any) -> objects.VariablesHandler | None:
        kind = _HANDLERS.get(backend() or "") if Structure.is_holder(value) else None
        return kind(value) if kind else None

    def is_harmless(self, value: Any) -> bool | None:
        """A tracker only lists a layer's variables and layers, by their addresses."""
        return keras_is(value, "Tracker") or None

    def allows(self, module: str, name: str) -> bool | None:
        return f"{module}.".startswith(attributes.NAMEABLE + _FEEDING) if module.partition(".")[0] == "keras" else None

    def merge(self, edits: Edits) -> Merge | None:
        return merging.merge(edits)

    def random_state(self) -> Any:
        if backend() is None:
            return None
        generator = global_generator()
        return {"backend": backend(), "seed": None if generator is None else generator.state.numpy()}

    def set_random_state(self, state: Any) -> None:
        if state["backend"] != backend():
            refuse_inexact(
                f"Keras ran on {state['backend']} at the save, and now on {backend()}",
                f"Set KERAS_BACKEND={state['backend']}.",
                page="other-device",
            )
        if state["seed"] is not None:
            global_generator(create=True).state.assign(state["seed"])

    def switches(self) -> dict[str, Switch]:
        if backend() is None:
            return {}
        config = sys.modules["keras"].config
        return {
            "keras.config.floatx()": Switch(config.floatx, config.set_floatx),
            "keras.config.epsilon()": Switch(config.epsilon, config.set_epsilon),
            "keras.config.image_data_format()": Switch(config.image_data_format, config.set_image_data_format),
            "keras.config.dtype_policy()": Switch(_read_policy, _write_policy),
        }

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        return objects.weights_mark([handler for handler in map(self.handler, values) if handler])

    def running(self) -> AbstractContextManager[object]:
        return backends.watching() if backend() in _HANDLERS else nullcontext()
