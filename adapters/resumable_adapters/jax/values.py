"""JAX's values other than arrays, which a pytree or a variable may hold."""

from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from jax.tree_util import Partial, PyTreeDef

from resumable.adapter import Handler, Mismatch, Role
from resumable_adapters.jax import arrays, placement

#: Flax's objects note the transformation that they were made under. Between two steps there is none.
_TraceState = type(get_opaque_trace_state())


def reduce(value: Any) -> list[Any] | None:
    cls = type(value)
    if arrays.is_gone(value):
        return ["gone", list(value.shape), "uint32" if str(value.dtype).startswith("key") else str(value.dtype)]
    if cls is PyTreeDef:
        return ["structure", value.node_data(), value.children()]
    if cls is Partial:
        return ["partial", getattr(value.func, "fun", value.func), value.args, value.keywords]
    if cls is jax.Device or (cls is Mesh and not value.empty):
        return ["devices", placement.name_of(value)]
    if cls is SingleDeviceSharding or (cls is NamedSharding and isinstance(value.mesh, Mesh)):
        return ["sharding", *placement.describe(value)]
    if cls is PartitionSpec and not any(it is PartitionSpec.UNCONSTRAINED for it in value):
        return ["spec", placement.axes_of(value)]
    return ["no trace"] if cls is _TraceState else None


def rebuild(data: list[Any]) -> Any:
    match data:
        case ["gone", list(shape), str(dtype)]:
            return arrays.make_gone(shape, dtype)
        case ["structure", node, list(children)]:
            return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, children)
        case ["partial", function, tuple(args), dict(keywords)]:
            return Partial(function, *args, **keywords)
        case ["devices", str(name)]:
            return placement.named(name)
        case ["sharding", str(name), axes, memory]:
            return placement.sharding_of(name, axes, memory)
        case ["spec", list(axes)]:
            return placement.spec_of(axes)
        case ["no trace"]:
            return get_opaque_trace_state()
    raise ValueError("unknown JAX value")


class RefHandler(Handler):
    """`jax.new_ref`, the one kind of array that changes in place."""

    role = Role.PLAIN

    def state(self) -> dict[str, Any]:
        return {"state_dict": {"value": self.target[...]}}

    def check(self, state: dict[str, Any]) -> None:
        if (saved := state["state_dict"]["value"]).shape[: self.target.ndim] != self.target.shape:
            raise Mismatch("", list(saved.shape), list(self.target.shape))

    def load(self, state: dict[str, Any]) -> None:
        self.target[...] = state["state_dict"]["value"]
