"""The values of `jax.config`."""

import enum
from functools import cache, partial
from typing import Any

import jax

from resumable.adapter import Switch
from resumable_adapters.jax import placement

_DEVICE = "jax_default_device"


def _read(name: str) -> Any:
    value = getattr(jax.config, name)
    return value.value if isinstance(value, enum.Enum) else value


def _read_device() -> str | tuple[str] | None:
    """The option holds a platform's name or a device. A tuple marks the latter."""
    device = _read(_DEVICE)
    return (placement.name_of(device),) if isinstance(device, jax.Device) else device


def _write_device(device: str | tuple[str] | None) -> None:
    jax.config.update(_DEVICE, placement.named(*device) if isinstance(device, tuple) else device)


@cache
def find() -> dict[str, Switch]:
    """The options that are attributes. The others are flags, which JAX reads once as it starts."""
    names = [name for name in jax.config.values if hasattr(jax.config, name)]
    plain = [name for name in names if isinstance(_read(name), bool | int | float | str | None)]
    found = {name: Switch(partial(_read, name), partial(jax.config.update, name)) for name in plain}
    found[_DEVICE] = Switch(_read_device, _write_device)
    return {f"jax.config.{name}": switch for name, switch in found.items()}
