"""Parameters that are keys deep in an optimizer's state. Saved as tensors, they would come back as strangers."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch

_TAG = "<parameter>"


def by_place(state: Any, parameters: list[torch.Tensor]) -> Any:
    """`state` with a tagged number for each such key."""
    places = {id(parameter): (_TAG, place) for place, parameter in enumerate(parameters)}
    return _rekeyed(state, lambda key: places.get(id(key), key))


def by_parameter(state: Any, parameters: list[torch.Tensor]) -> Any:
    """The way back."""

    def parameter(key: Any) -> Any:
        is_tagged = type(key) is tuple and len(key) == 2 and type(key[0]) is str and key[0] == _TAG
        return parameters[key[1]] if is_tagged else key

    return _rekeyed(state, parameter)


def _is_plain(mapping: dict[Any, Any]) -> bool:
    """As is the state of each of thousands of parameters: tensors by name."""
    return {str}.issuperset(map(type, mapping)) and {torch.Tensor}.issuperset(map(type, mapping.values()))


def _rekeyed(value: Any, rename: Callable[[Any], Any]) -> Any:
    """Only the dictionaries on the way to such a key are copied."""
    if not isinstance(value, dict) or _is_plain(value):
        return value
    pairs = [(rename(key), _rekeyed(item, rename)) for key, item in value.items()]
    if all(new[0] is old[0] and new[1] is old[1] for new, old in zip(pairs, value.items())):
        return value
    renamed = copy(value)
    renamed.clear()
    renamed.update(pairs)
    return renamed
