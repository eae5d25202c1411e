"""What a worker has changed in its own copy of a dataset, and how a new worker gets the same.

A new worker first loads the old one's first batch again, with the same random draws. That opens whatever is opened on
first use, and sets the flags that go with it. Small values that have changed since then go with each batch.

A larger change is taken for a cache, which fills again. Its flags and indexes must not come back without it, so then
only numbers and accumulators are carried, and the last batch is loaded again too, for a cache of the current shard.
"""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from resumable_adapters.torch.data import places
from resumable_adapters.torch.data.accumulators import accumulators
from resumable_adapters.torch.data.places import Place, Sight

#: By path: a small value, and whether to write it into the object that the place has. Empty for none at all.
Values = dict[str, list[Any]]


class Changes:
    """Lives in a worker."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._at_start = places.look(roots)
        self._after_first: dict[str, Sight] | None = None
        #: The indices of the first batch, in a list of one if that batch changed anything.
        self._first: list[Any] = []
        #: The large values that have changed since the first batch.
        self._large: set[str] = set()

    def after(self, index: Any) -> dict[str, Any]:
        """What a new worker needs in order to go on after this batch. Empty if nothing has changed."""
        now = places.look(self._roots, closed=self._large)
        if self._after_first is None:
            self._after_first = now
            self._first = [index] if _changed(self._at_start, now) else []
        changed = _changed(self._after_first, now)
        self._large.update(path for path in changed if not now[path].is_small)
        values = {
            path: [places.packed(now[path].value), self._is_same_object(path, now[path])]
            for path in changed
            if self._is_carried(path, now[path])
        }
        found = {
            "first": self._first,
            "last": [index] if self._large else [],
            "values": values,
            "large": sorted(self._large),
            "lost": [path for path in sorted(self._large) if path in now and self._is_lost(path, now)],
        }
        return found if any(found.values()) else {}

    def redo_first(self, saved: dict[str, Any], fetch: Callable[[Any], Any]) -> None:
        """In a new worker, whose generators must be as it was started."""
        self._first = saved.get("first", [])
        for index in self._first:
            fetch(index)
        self._after_first = places.look(self._roots)
        self._large = set(saved.get("large", ()))

    def _is_same_object(self, path: str, sight: Sight) -> bool:
        before = (self._after_first or {}).get(path)
        return before is not None and before.value is sight.value

    def _is_carried(self, path: str, sight: Sight) -> bool:
        if not sight.is_small or any(path.startswith((f"{it}.", f"{it}[")) for it in self._large):
            return False
        holder = path.rpartition(".")[0]
        if not any(it.startswith(f"{holder}.") for it in self._large):
            return True
        is_number = isinstance(sight.value, int | float | np.number) and not isinstance(sight.value, bool)
        return is_number or _accumulates(sight.place)

    def _is_lost(self, path: str, now: dict[str, Sight]) -> bool:
        """Whether a large value that changes is not plainly a cache."""
        sight = now[path]
        if _accumulates(sight.place):
            return True
        if not isinstance(sight.value, list | deque) or not self._is_same_object(path, sight):
            return False
        # A sequence that is appended to has no key to look things up by, unless its holder keeps an index too.
        before = self._after_first or {}
        siblings = (now[it] for it in _changed(before, now) if now[it].place.holder is sight.place.holder)
        return not any(isinstance(it.value, dict) for it in siblings) and self._has_grown(path, sight)

    def _has_grown(self, path: str, sight: Sight) -> bool:
        return path not in self._at_start or len(sight.value) > self._at_start[path].length


class Outdated:
    """Lives in the trainer. Workers keep the dataset as it was when they started, whatever is set since."""

    def __init__(self, roots: dict[str, Any], saved: Values) -> None:
        self._roots, self._saved = roots, saved
        self._at_start = places.look(roots)
        self._holders = {id(it.place.holder) for it in self._at_start.values()} | set(map(id, roots.values()))
        small = ((path, it.value) for path, it in self._at_start.items() if it.is_small)
        self._copies = {path: deepcopy(places.packed(value)) for path, value in small}

    def values(self) -> Values:
        """What the workers have in the places that the trainer has changed."""
        now, found = places.look(self._roots), Values()
        for path in _changed(self._at_start, now):
            if path in self._copies:
                found[path] = [self._copies[path], False]
            elif path not in self._at_start and self._is_new_attribute(now[path].place):
                found[path] = []
        return dict(sorted((found | self._saved).items()))

    def _is_new_attribute(self, place: Place) -> bool:
        return id(place.holder) in self._holders and place.home is not None and place.home is not place.holder


def put_back(roots: dict[str, Any], values: Values) -> None:
    now = places.look(roots) if values else {}
    for path, saved in values.items():
        parent, _, name = path.rpartition(".")
        if path in now and saved:
            places.write(now[path].place, *saved)
        elif path in now:
            del now[path].place.home[name]
        elif saved:  # an attribute that a later batch added
            holder = now[parent].value if parent in now else roots[parent]
            places.write(Place(holder, None, name), *saved)


def _changed(before: dict[str, Sight], now: dict[str, Sight]) -> list[str]:
    return [path for path, sight in now.items() if path not in before or before[path].mark != sight.mark]


def _accumulates(place: Place) -> bool:
    cls: Any = type(place.holder)
    return place.key in accumulators(cls)
