"""A quick look at the attributes of a worker's dataset and transforms, cheap enough to repeat for every batch."""

import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container
from copy import copy, deepcopy
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_MOST_ITEMS = 1000  # in a container that is carried
_MOST_BYTES = 1 << 20  # in an array that is carried
_MOST_CHILDREN = 64  # in a container whose objects are looked into
_MOST_PLACES = 1000
#: What one look may read, in bytes. An item of a container takes as long as this many. Past it, nothing is small.
_BUDGET, _ITEM_COST = 4 << 20, 1024
_SAMPLES = 1024
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NESTED = (list, tuple, set, dict)
_CONTAINERS = (*_NESTED, deque, Counter, OrderedDict, defaultdict)
#: Of Python's own classes, only these hold the program's values. The rest are files, locks and the like.
_HOLDERS = (SimpleNamespace, partial, FunctionType, MethodType)


class Place(NamedTuple):
    """An attribute of an object, an item of a container, or a variable of a closure."""

    holder: Any
    #: A dictionary or a list that has the value under `key`. None if it is an attribute outside `__dict__`.
    home: Any
    key: Any

    def read(self) -> Any:
        return getattr(self.holder, self.key, None) if self.home is None else self.home[self.key]


class Sight(NamedTuple):
    """What a place held at one time."""

    place: Place
    value: Any
    #: Whether the value is small and plain, so that it can go with a batch.
    is_small: bool
    #: Changes if the value does. For a value that is not small, it may miss a change.
    mark: Any
    #: How many items it had, if it is a container.
    length: int = 0


def look(roots: dict[str, Any], closed: Container[str] = ()) -> dict[str, Sight]:
    """All places under the roots, the nearest first, by path. It does not look inside those that are `closed`."""
    found: dict[str, Sight] = {}
    budget = _BUDGET
    waiting, seen = list(roots.items()), set(map(id, roots.values()))
    for path, holder in waiting:
        for step, place in _places_in(holder):
            found[path + step] = sight = _sight(place, can_afford=budget > 0)
            budget -= _cost(sight)
            if not sight.is_small and id(sight.value) not in seen and path + step not in closed:
                seen.add(id(sight.value))
                waiting.append((path + step, sight.value))
        if len(found) > _MOST_PLACES:
            break
    return found


def _places_in(holder: Any) -> list[tuple[str, Place]]:
    cls = type(holder)
    if cls in _CONTAINERS:
        return _items_in(holder)
    if cls is FunctionType:
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or ())
        return [(f".{name}", Place(cell, None, "cell_contents")) for name, cell in cells if not _is_empty(cell)]
    if cls in (MethodType, partial):
        names = ("__self__",) if cls is MethodType else ("func", "args", "keywords")
        return [(f".{name}", Place(holder, None, name)) for name in names]
    return [] if _is_foreign(cls) else _attributes_of(holder)


def _items_in(holder: Any) -> list[tuple[str, Place]]:
    if len(holder) > _MOST_CHILDREN or type(holder) is set:
        return []
    keys = [key for key in holder if type(key) in _SCALARS] if isinstance(holder, dict) else range(len(holder))
    return [(f"[{key!r}]", Place(holder, holder, key)) for key in keys]


def _attributes_of(holder: Any) -> list[tuple[str, Place]]:
    cls = type(holder)
    own = object.__getattribute__(holder, "__dict__") if cls.__dictoffset__ else {}
    found = [(f".{name}", Place(holder, own, name)) for name in list(own) if not _is_bookkeeping(holder, name)]
    slots = (name for base in cls.__mro__ if "__slots__" in vars(base) for name in vars(base))
    return found + [(f".{name}", Place(holder, None, name)) for name in slots if _is_slot(cls, name)]


def _is_slot(cls: type, name: str) -> bool:
    return type(getattr(cls, name, None)).__name__ == "member_descriptor"


def _is_empty(cell: Any) -> bool:
    return bool(cell == type(cell)())


def _is_foreign(cls: type) -> bool:
    is_pythons = cls.__module__.partition(".")[0] in sys.stdlib_module_names and cls not in _HOLDERS
    return is_pythons or issubclass(cls, type | torch.Tensor | np.ndarray)


def _is_bookkeeping(holder: Any, name: str) -> bool:
    """Transforms are often modules, each with a dozen empty dictionaries."""
    return "hook" in name and name.startswith("_") and isinstance(holder, torch.nn.Module)


def _cost(sight: Sight) -> int:
    if sight.is_small and isinstance(sight.value, np.ndarray | torch.Tensor):
        return sight.value.nbytes
    return sight.length * _ITEM_COST if sight.length <= _MOST_ITEMS else 0


def _sight(place: Place, can_afford: bool) -> Sight:
    value = place.read()
    cls = type(value)
    if cls in _SCALARS or issubclass(cls, np.generic):
        is_small = cls not in (str, bytes) or len(value) <= _MOST_ITEMS
        return Sight(place, value, is_small, (cls, repr(value) if is_small else id(value)))
    if cls in _CONTAINERS:
        is_small = can_afford and _room_after(value, _MOST_ITEMS) >= 0
        return Sight(place, value, is_small, _content_mark(value) if is_small else _outline(value), len(value))
    if (array := _own_array(value)) is not None:
        is_small = can_afford and array.nbytes <= _MOST_BYTES
        # Evenly spread elements of a large one, without a copy of the rest.
        part = array if is_small else array.flat[:: array.size // _SAMPLES + 1]
        return Sight(place, value, is_small, (array.shape, array.dtype, xxhash.xxh3_64_intdigest(part.tobytes())))
    return Sight(place, value, False, id(value))


def _content_mark(container: Any) -> Any:
    return type(container), pickle.dumps(_content(container))


def _outline(container: Any) -> Any:
    """A full queue keeps its length, but not its last item."""
    last = container[-1] if isinstance(container, list | deque) and container else None
    return id(container), len(container), id(last)


def _content(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container)
    return list(container) if isinstance(container, deque) else container


def _room_after(container: Any, room: int) -> int:
    """Negative if the container has more than `room` items in all, or any that is not plain."""
    room -= len(container) + 1
    if room < 0:
        return room
    items = [*container, *container.values()] if isinstance(container, dict) else container
    if _SCALARS.issuperset(map(type, items)):
        return room
    for item in items:
        if type(item) in _NESTED:
            room = _room_after(item, room)
        elif type(item) not in _SCALARS and not isinstance(item, np.number | np.bool_):
            return -1
        if room < 0:
            break
    return room


def _own_array(value: Any) -> Any:
    """The numbers of an array or a tensor in this process's own memory. What other processes share is theirs."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        is_plain = value.is_cpu and value.layout is torch.strided and not (value.is_quantized or value.is_nested)
        if not is_plain or value.is_shared():
            return None
        value = value.detach().resolve_conj().resolve_neg()
        as_integers = {1: torch.uint8, 2: torch.int16}.get(value.itemsize)  # NumPy lacks some narrow floats
        return np.from_dlpack(value if as_integers is None else value.view(as_integers))
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
        return None
    owner = value
    while type(owner) is np.ndarray and owner.base is not None:
        owner = owner.base
    return value if type(owner) is np.ndarray else None


def packed(value: Any) -> Any:
    """A small value as data that a checkpoint can hold."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()  # a view would take all of its storage along
    return _content(value)


def write(place: Place, saved: Any, in_place: bool) -> None:
    """The way back from `packed`. Only if `in_place` may the value be changed that the place has now."""
    is_there = place.home is None or not isinstance(place.home, dict) or place.key in place.home
    live: Any = place.read() if is_there else None
    value = deepcopy(saved)
    if type(live) in _CONTAINERS and type(live) is not tuple and type(_content(live)) is type(value):
        content, value = value, live if in_place else copy(live)
        value.clear()
        _refill(value, content)
    elif in_place and _is_like(live, value):
        target = live.detach() if isinstance(live, torch.Tensor) else live
        target[...] = value
        value = live
    if value is live and is_there:
        return
    if place.home is None:
        object.__setattr__(place.holder, place.key, value)
    else:
        place.home[place.key] = value


def _is_like(live: Any, value: Any) -> bool:
    is_array = _own_array(live) is not None and _own_array(value) is not None
    return is_array and (live.shape, live.dtype) == (value.shape, value.dtype)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        for key, item in content.items():  # not `update`, which means something else to a `Counter`
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)
