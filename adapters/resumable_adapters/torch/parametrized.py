"""`torch.nn.utils.parametrize` gives a module a class of its own. This file alone knows how it makes one."""

from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from resumable_adapters.torch import modules


def reduce(value: Any) -> list[Any] | None:
    if not (issubclass(type(value), type) and issubclass(value, Module) and value.__module__ == parametrize.__name__):
        return None
    names = [name for name, member in vars(value).items() if type(member) is property]
    return ["parametrized", value.__bases__[0], names] if names else None


def rebuild(base: Any, names: list[str]) -> type:
    if not issubclass(base, Module) or hasattr(base, "__del__"):
        raise ValueError(f"{base.__name__} cannot be parametrized")
    stand_in = modules.blank(base)
    parametrize._inject_new_class(stand_in)
    for name in names:
        parametrize._inject_property(stand_in, name)
    return type(stand_in)
