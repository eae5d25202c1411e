"""An attribute that holds layers or variables, beside other values or alone.

The layers' state is saved by path. So such an attribute is read as an outline: tuples that have its other values, and
only the kind of each layer. Writing one puts those values back around the layers that the program has.
"""

from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from itertools import islice
from typing import Any

_HOLDER, _MAPPING, _SEQUENCE = "<layer or variable>", "<mapping of them>", "<sequence of them>"
#: As far as `Structure` looks for variables.
_MOST_ITEMS, _MOST_NESTED = 10_000, 4

IsHolder = Callable[[Any], bool]


class Misfit(Exception):
    """The program has other layers than the outline."""


def holds_any(value: Any, is_holder: IsHolder, depth: int = 0) -> bool:
    if is_holder(value):
        return True
    if depth >= _MOST_NESTED or not isinstance(value, Mapping | Sequence) or isinstance(value, str | bytes | range):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return len(value) < _MOST_ITEMS and any(holds_any(it, is_holder, depth + 1) for it in islice(items, _MOST_ITEMS))


def is_outline(value: Any) -> bool:
    has_tag = type(value) is tuple and len(value) == 2 and type(value[0]) is str
    return has_tag and value[0] in (_HOLDER, _MAPPING, _SEQUENCE)


def read(value: Any, is_holder: IsHolder) -> Any:
    """A value that holds no layer or variable stands for itself."""
    if is_holder(value):
        return _HOLDER, type(value).__name__
    if not holds_any(value, is_holder):
        return value
    if isinstance(value, Mapping):
        return _MAPPING, tuple((key, read(item, is_holder)) for key, item in value.items())
    return _SEQUENCE, tuple(read(item, is_holder) for item in value)


def fill(live: Any, outline: Any, is_holder: IsHolder) -> Any:
    """Returns what the attribute is to hold: `live`, changed in place if it can be. Raises `Misfit`."""
    if not is_outline(outline):
        if holds_any(live, is_holder):
            raise Misfit
        return outline
    tag, content = outline
    if tag == _HOLDER and is_holder(live) and type(live).__name__ == content:
        return live
    if tag == _MAPPING and isinstance(live, Mapping):
        return _fill_mapping(live, dict(content), is_holder)
    if tag == _SEQUENCE and isinstance(live, Sequence):
        return _fill_sequence(live, content, is_holder)
    raise Misfit


def _fill_mapping(live: Any, outlines: dict[Any, Any], is_holder: IsHolder) -> Any:
    if holds_any([item for key, item in live.items() if key not in outlines], is_holder):
        raise Misfit
    filled = {key: fill(live.get(key), outline, is_holder) for key, outline in outlines.items()}
    if list(live) == list(filled) and all(live[key] is item for key, item in filled.items()):
        return live
    if not isinstance(live, MutableMapping):
        raise Misfit
    if list(live) != list(filled):
        for key in list(live):
            _base(live).__delitem__(live, key)
    for key, item in filled.items():
        _base(live).__setitem__(live, key, item)
    return live


def _fill_sequence(live: Any, outlines: tuple[Any, ...], is_holder: IsHolder) -> Any:
    items = list(live)
    if holds_any(items[len(outlines) :], is_holder):
        raise Misfit
    padded = items + [None] * len(outlines)
    filled = [fill(item, outline, is_holder) for item, outline in zip(padded, outlines)]
    if len(items) == len(filled) and all(old is new for old, new in zip(items, filled)):
        return live
    if isinstance(live, tuple):
        return live._make(filled) if hasattr(live, "_make") else tuple(filled)
    if not isinstance(live, MutableSequence):
        raise Misfit
    _base(live).__setitem__(live, slice(None), filled)
    return live


def _base(container: Any) -> Any:
    """Past Keras's own methods, which would take the layers out of the model's lists and put them back at the end."""
    return next(cls for cls in type(container).__mro__ if not cls.__module__.startswith("keras."))
