"""Finds objects by their class among all that the collector knows."""

import gc
import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress, repeat
from typing import Any


def instances_of(classes: Iterable[type], generation: int | None = None) -> list[Any]:
    """The objects of these classes and of their subclasses.

    A thread that is building a tuple fails with a `SystemError` if anything else refers to that. So the collector's
    list is made, searched and dropped within one call into C, during which no other thread runs. That rules out
    `id`, which calls audit hooks, and hashing a class, which may run its metaclass's code.
    """
    everything: list[Any] = []
    found: list[Any] = []
    is_wanted = map(issubclass, map(type, everything), repeat(tuple(classes)))
    steps: list[Callable[[], None]] = [
        partial(everything.extend, chain.from_iterable(map(gc.get_objects, [generation]))),
        partial(found.extend, compress(everything, is_wanted)),
        everything.clear,
    ]
    deque(map(operator.call, steps), maxlen=0)
    return found
