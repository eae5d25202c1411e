"""The adapter for JAX. Optax, Flax and Equinox need none: their states are plain objects around JAX's arrays."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import jax

from resumable.adapter import Adapter, Array, Handler, LiveArray, Rows, Switch, Team, is_user_module
from resumable_adapters.jax import arrays, placement, switches, team, values

_Jitted = type(jax.jit(abs))
#: Where a checkpoint may name classes and functions.
_NAMEABLE = (
    *(f"jax.{name}." for name in ("nn", "numpy", "lax", "random", "scipy", "tree_util", "example_libraries")),
    *(f"jax._src.{name}." for name in ("nn", "numpy", "lax", "random", "scipy", "tree_util")),
)
_READS_FILES = ("load", "save", "savez", "fromfile")
#: Compiled code, and descriptions that cannot change.
_MACHINERY = tuple(f"jax._src.{name}." for name in ("stages", "mesh", "layout", "config", "profiler"))


def _is_a_librarys(function: Any) -> bool:
    """Whether this is a library's function, such as `jax.numpy.tanh`, which a checkpoint can refer to by name."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    return not is_user_module(module) and getattr(sys.modules.get(str(module)), name, None) is function


class JaxAdapter(Adapter):
    name = "jax"

    def handler(self, value: Any) -> Handler | None:
        return values.RefHandler(value) if type(value) is jax.Ref else None

    def is_harmless(self, value: Any) -> bool | None:
        if type(value) is _Jitted:
            return not _is_a_librarys(value) or None
        is_machinery = f"{type(value).__module__}.".startswith(_MACHINERY) and values.reduce(value) is None
        return is_machinery or issubclass(type(value), jax.core.Tracer) or None

    def traced(self, value: Any) -> Any | None:
        return vars(value).get("__wrapped__") if type(value) is _Jitted and value._cache_size() else None

    def allows(self, module: str, name: str) -> bool | None:
        if module.partition(".")[0] not in ("jax", "jaxlib"):
            return None
        is_nameable = f"{module}.".startswith(_NAMEABLE) and name not in _READS_FILES
        return is_nameable or name == "ShapeDtypeStruct"

    def array(self, value: Any) -> LiveArray | None:
        return arrays.JaxArray(value) if arrays.is_storable(value) else None

    def rows(self, sample: LiveArray) -> Rows | None:
        return arrays.JaxRows()

    def make_array(self, saved: Array, borrow: bool) -> Any:
        return arrays.make(saved, borrow)

    def is_pending(self, value: Any) -> bool | None:
        return not arrays.numbers_of(value).is_ready() if arrays.is_storable(value) else None

    def is_gone(self, value: Any) -> bool | None:
        return arrays.is_gone(value) or None

    def reduce(self, value: Any) -> Any | None:
        return values.reduce(value)

    def rebuild(self, data: Any) -> Any:
        return values.rebuild(data)

    def switches(self) -> dict[str, Switch]:
        return switches.find()

    def devices(self, values: list[Any], saved: list[str] | None) -> list[str] | None:
        return placement.follow([value.sharding for value in values if arrays.is_storable(value)], saved)

    def team(self) -> Team | None:
        return team.find_team()

    def running(self) -> AbstractContextManager[object]:
        return placement.following()
