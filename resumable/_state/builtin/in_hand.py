"""Whether an iterator keeps something between items that the `state_dict` of its source cannot know of."""

import gc
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from resumable._cpython.frames import read_locals
from resumable._cpython.liveness import variables
from resumable._state.base import slots

_NUMBERS = (int, float, bool, type(None))


def has_something_in_hand(iterator: Any, source: Any) -> bool:
    """As a packer has the rest of a document, in a variable or in an inner `for`. Numbers are taken for positions."""
    if iterator is source:
        return False
    own = {id(source), *map(id, slots.attributes(source).values())}
    kept = [it for it in _kept_by(iterator) if id(it) not in own and type(it) not in _NUMBERS]
    iterators = [it for it in kept if issubclass(type(it), Iterator)]
    return len(iterators) > 1 or len(kept) > len(iterators) or any(_is_nested(it, source) for it in iterators)


def _is_nested(inner: Any, source: Any) -> bool:
    return type(inner) is GeneratorType and has_something_in_hand(inner, source)


def _kept_by(iterator: Any) -> list[Any]:
    if type(iterator) is not GeneratorType:
        return list(slots.attributes(iterator).values())
    if (frame := iterator.gi_frame) is None:
        return []
    values, dead = read_locals(frame), variables(frame.f_code).dead(frame.f_lasti)
    named = set(map(id, values.values()))
    # The iterators of its `for` statements are in no variable.
    looping = [it for it in gc.get_referents(iterator) if issubclass(type(it), Iterator) and id(it) not in named]
    return [*(it for name, it in values.items() if name not in dead), *looping]
