"""The adapter for Keras 3 on any back end. Nothing here imports Keras, so TensorFlow's adapter can build on it."""

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from resumable.adapter import Adapter, warn
from resumable_adapters.keras import backends, objects
from resumable_adapters.keras.structure import Structure, backend

#: Where a checkpoint may name classes and functions.
_NAMEABLE = tuple(f"keras.src.{it}." for it in ("activations", "losses", "ops", "regularizers", "optimizers.schedules"))
_HANDLERS = {"jax": backends.OnJax, "numpy": backends.OnJax, "torch": backends.OnTorch}


def global_generator(create: bool = False) -> Any:
    """What `keras.random` draws from when it is given no seed."""
    module = sys.modules["keras.src.random.seed_generator"]
    return (
        module.global_seed_generator() if create else module.global_state.get_global_attribute("global_seed_generator")
    )


class KerasAdapter(Adapter):
    name = "keras"

    def handler(self, value: Any) -> objects.VariablesHandler | None:
        kind = _HANDLERS.get(backend() or "") if Structure.is_holder(value) else None
        return kind(value) if kind else None

    def allows(self, module: str, name: str) -> bool | None:
        return f"{module}.".startswith(_NAMEABLE) if module.partition(".")[0] == "keras" else None

    def random_state(self) -> Any:
        if backend() is None:
            return None
        generator = global_generator()
        return {"backend": backend(), "seed": None if generator is None else generator.state.numpy()}

    def set_random_state(self, state: Any) -> None:
        if state["backend"] != backend():
            warn(
                f"Keras ran on {state['backend']} at the save, and now on {backend()}; going on inexactly",
                page="other-device",
            )
        if state["seed"] is not None:
            global_generator(create=True).state.assign(state["seed"])

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        return objects.weights_mark([handler for handler in map(self.handler, values) if handler])

    def running(self) -> AbstractContextManager[object]:
        return backends.watching() if backend() in _HANDLERS else nullcontext()
