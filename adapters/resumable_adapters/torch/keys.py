"""Parameters that are keys deep in an optimizer's state. Saved as tensors, they would come back as strangers."""

from collections.abc import Callable
from copy import copy
from functools import cache
from itertools import chain
from typing import Any

import torch

_TAG = "<parameter>"


def by_place(state: Any, parameters: list[torch.Tensor]) -> Any:
    """`state` with a tagged number for each such key."""
    places = cache(lambda: {id(parameter): (_TAG, place) for place, parameter in enumerate(parameters)})
    return _rekeyed(state, lambda key: places().get(id(key), key) if isinstance(key, torch.Tensor) else key)


def by_parameter(state: Any, parameters: list[torch.Tensor]) -> Any:
    """The way back."""

    def parameter(key: Any) -> Any:
        is_tagged = type(key) is tuple and len(key) == 2 and type(key[0]) is str and key[0] == _TAG
        return parameters[key[1]] if is_tagged else key

    return _rekeyed(state, parameter)


def _is_plain(mapping: dict[Any, Any]) -> bool:
    """As is the state of thousands of parameters: for each one's number, tensors by name."""
    if not {int}.issuperset(map(type, mapping)) or not {dict}.issuperset(map(type, mapping.values())):
        return False
    names, values = chain.from_iterable(mapping.values()), chain.from_iterable(map(dict.values, mapping.values()))
    return {str}.issuperset(map(type, names)) and {torch.Tensor, int, float}.issuperset(map(type, values))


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
