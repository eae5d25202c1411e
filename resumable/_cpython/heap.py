"""Finds objects by their class among all that the collector knows."""

import gc
from collections.abc import Iterable
from itertools import chain, compress, repeat, tee
from typing import Any

#: More than `tee` holds on to at its end.
_PADDING = [None] * 128


def instances_of(classes: Iterable[type], generation: int | None = None) -> list[Any]:
    """The objects of these classes and of their subclasses.

    A thread that is building a tuple fails with a `SystemError` if anything else refers to that. So the collector's
    list is made, searched and dropped within one call into C, during which no other thread runs. That rules out
    `id`, which calls audit hooks, and hashing a class, which may run its metaclass's code.
    """
    wanted = repeat(tuple(classes))
    objects, again = tee(chain(chain.from_iterable(map(gc.get_objects, [generation])), _PADDING))
    return list(compress(objects, map(issubclass, map(type, again), wanted)))
