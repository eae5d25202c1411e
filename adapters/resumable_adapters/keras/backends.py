"""Keras's variables on JAX and PyTorch. On TensorFlow, the TensorFlow adapter handles them."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from resumable.adapter import live_array, preserving_generators
from resumable_adapters.keras import lazy
from resumable_adapters.keras.objects import VariablesHandler
from resumable_adapters.patch import around

_WAS_PREPARED = "_resumable_was_prepared"
_WAS_DONATED = "_resumable_was_donated"


def _create(
    create: Callable[..., None], variable: Any, initializer: Any, shape: Any = None, *args: Any, **options: Any
) -> None:
    is_drawn = callable(initializer) or isinstance(initializer, str)
    _, taken = lazy.take(lambda: shape if is_drawn else np.shape(initializer)) or ("", None)

    def saved(shape: Any, dtype: Any = None) -> Any:
        assert taken is not None
        return sys.modules["keras"].ops.convert_to_tensor(taken.values[0], dtype)

    create(variable, saved if taken and is_drawn else initializer, shape, *args, **options)
    if taken and not is_drawn:  # it may wrap a parameter that a module holds too
        variable.assign(taken.values[0])
    lazy.note_creation(variable, taken)


def _prepare(prepare: Callable[..., None], model: Any, *args: Any, **options: Any) -> None:
    """Keras draws random numbers as it builds before a first step. After a resume, those draws are undone."""
    with preserving_generators() if vars(model).pop(_WAS_PREPARED, False) else nullcontext():
        prepare(model, *args, **options)


def _is_prepared(model: Any) -> bool:
    return bool(vars(model).get(_WAS_PREPARED) or getattr(getattr(model, "_compile_loss", None), "built", False))


@contextmanager
def watching() -> Iterator[None]:
    creation = around(sys.modules["keras.src.backend.common.variables"].Variable, "__init__", _create)
    with (
        lazy.watching(creation),
        around(sys.modules["keras"].Model, "_symbolic_build", _prepare),
    ):
        yield


class OnJax(VariablesHandler):
    """Keras's variables on JAX. A value donated to a stateless step is skipped: the program holds the new one."""

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "prepared": [path for path, it in self._structure.holders.items() if _is_prepared(it)]
        }

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        for path, holder in self._structure.holders.items():
            if path in state.get("prepared", ()) and not _is_prepared(holder):
                vars(holder)[_WAS_PREPARED] = True

    def read(self, variable: Any) -> list[Any]:
        return [variable._value]

    def write(self, variable: Any, values: list[Any]) -> None:
        if live_array(values[0]) is None:
            vars(variable)[_WAS_DONATED] = True
        else:
            vars(variable).pop(_WAS_DONATED, None)
            variable.assign(values[0])

    def is_pending(self) -> bool:
        """A variable whose value had been donated waits for the program to assign the new one."""
        return super().is_pending() or any(_WAS_DONATED in vars(it) for it in self._structure.variables.values())

    def own(self, saved: Any) -> Any:
        return saved.copy() if isinstance(saved, np.ndarray) else saved

    def sample(self, variable: Any) -> Hashable:
        return array.sample() if (array := live_array(variable._value)) else None

    def watching(self) -> AbstractContextManager[None]:
        return watching()

    def settings(self) -> dict[str, Any]:
        is_readable = all(live_array(it._value) for it in self._structure.variables.values() if not it.shape)
        return super().settings() if is_readable else {}


class OnTorch(OnJax):
    """The values are parameters, which change in place, gather gradients, and may be held by PyTorch's optimizers."""

    borrows = True

    def read(self, variable: Any) -> list[Any]:
        return [variable._value.detach()]

    def own(self, saved: Any) -> Any:
        return saved.copy() if isinstance(saved, np.ndarray) else saved.detach().clone()

    def _gradients(self) -> dict[str, Any]:
        return {path: it._value.grad for path, it in self._structure.variables.items() if it._value.grad is not None}

    def state(self) -> dict[str, Any]:
        return super().state() | {"gradients": self._gradients()}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        for path, variable in self.structure().variables.items() if "gradients" in state else ():
            saved = state["gradients"].get(path)
            variable._value.grad = None if saved is None else saved.to(variable._value.device, copy=True)

    def parts(self) -> dict[str, Any]:
        parameters = {path: variable._value for path, variable in self._structure.variables.items()}
        return parameters | {f"{path}.grad": gradient for path, gradient in self._gradients().items()}
