"""Where an array lies: its device or mesh, and how it is split. A step is compiled anew if any of that differs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from resumable import ResumeError
from resumable.adapter import Unstorable, refuse_inexact

#: In a resume that was put on other devices: what now stands for each saved device or mesh. None until that is known.
_moves: list[dict[str, str] | None] = [None]


def name_of(where: Any) -> str:
    """Returns the JSON text by which a checkpoint names a device or a mesh."""
    if not isinstance(where, Mesh):
        own = jax.local_devices(backend=where.platform)
        if where in own:  # by its place among this process's, which holds for another process too
            return json.dumps([[], [], [], where.platform, [own.index(where)]])
        return json.dumps([[], [where.process_index], [], where.platform, [where.id]])
    kinds, devices = [kind.name for kind in where.axis_types], list(where.devices.flat)
    return json.dumps([where.axis_names, where.axis_sizes, kinds, devices[0].platform, [it.id for it in devices]])


def named(name: str) -> Any:
    axes, sizes, kinds, platform, ids = json.loads((_moves[0] or {}).get(name, name))
    present = {device.id: device for device in _devices(platform)}
    if not axes and not sizes:
        present = dict(enumerate(it for it in present.values() if it.process_index == jax.process_index()))
    if not present.keys() >= set(ids):
        raise ResumeError(
            f"the checkpoint has an array on the {platform} devices {ids}, and this process has {sorted(present)}. "
            "Give the job the devices that it had, or make the mesh and the weights before the loops.",
            page="other-device",
        )
    if not axes:
        return present[ids[0]]
    grid = np.array([present[it] for it in ids]).reshape(sizes)
    return Mesh(grid, tuple(axes), axis_types=tuple(AxisType[kind] for kind in kinds))


def _devices(platform: str) -> list[Any]:
    try:
        return list(jax.devices(platform))
    except RuntimeError:  # how JAX says that it has none of that kind
        return []


def axes_of(spec: PartitionSpec) -> list[Any]:
    if spec.unreduced or spec.reduced or any(it is PartitionSpec.UNCONSTRAINED for it in spec):
        raise Unstorable(f"the partition {spec} cannot be stored")
    return [list(it) if isinstance(it, tuple) else it for it in spec]


def spec_of(axes: list[Any]) -> PartitionSpec:
    return PartitionSpec(*(tuple(it) if isinstance(it, list) else it for it in axes))


@lru_cache(maxsize=1024)
def _describe(sharding: Any) -> list[Any]:
    if isinstance(sharding, NamedSharding):
        return [name_of(sharding.mesh), axes_of(sharding.spec), sharding.memory_kind]
    if isinstance(sharding, SingleDeviceSharding):
        return [name_of(*sharding.device_set), None, sharding.memory_kind]
    raise Unstorable(f"a {type(sharding).__name__} cannot be stored", "Use a jax.NamedSharding")


def describe(sharding: Any) -> list[Any]:
    return list(_describe(sharding))


def sharding_of(name: str, axes: list[Any] | None, memory: str | None) -> Any:
    if axes is None:
        return SingleDeviceSharding(named(name), memory_kind=memory)
    return NamedSharding(named(name), spec_of(axes), memory_kind=memory)


def follow(shardings: list[Any], saved: list[str] | None) -> list[str]:
    """Names the devices and meshes in use. Each `saved` one that is gone is mapped to a new one with the same axes."""
    usual = (it for it in dict.fromkeys(shardings) if isinstance(it, NamedSharding | SingleDeviceSharding))
    now = list(dict.fromkeys(describe(it)[0] for it in usual))
    if saved is None or _moves[0] is not None:  # later, the arrays are those of the checkpoint
        return now
    moves, fresh = {}, [name for name in now if name not in saved]
    for old in (name for name in saved if name not in now):
        if new := next((it for it in fresh if json.loads(it)[0] == json.loads(old)[0]), None):
            fresh.remove(new)
            moves[old] = new
            _check_sizes(*(dict(zip(*json.loads(it)[:2])) for it in (old, new)))
    _moves[0] = moves
    return now


def _check_sizes(was: dict[str, int], now: dict[str, int]) -> None:
    if was != now:
        refuse_inexact(
            f"the mesh was {was} at the save, and now it is {now}, so sums will be taken in another order",
            "Give the job the devices that it had.",
            page="size-changed",
        )


@contextmanager
def following() -> Iterator[None]:
    try:
        yield
    finally:
        _moves[0] = None
