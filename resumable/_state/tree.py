"""Turns values into JSON data and back, types included.

A scalar or a list stands for itself. Anything else is `{tag: payload}`. Arrays stay `Array` objects,
which the file format replaces by references.
"""

import copy
import datetime
import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from resumable._errors import ResumeError, Unstorable
from resumable._plugins import adapter_named, adapters, ask
from resumable._state import columns, slots
from resumable._state.arrays import Array, LiveArray
from resumable._state.classes import find_class, is_rebuildable
from resumable._state.python import PythonAdapter

MAX_DEPTH = 64
#: A longer mapping is a table rather than a `state_dict`: it is packed, and its arrays lose their names.
_MAX_NAMED_PAIRS = 100_000

_Pair = tuple[type, Callable[[Any], Any], Callable[[Any], Any]]
_ATOMS: dict[str, _Pair] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda value: np.frombuffer(value, np.uint8), lambda array: array.tobytes()),
    "bytearray": (bytearray, lambda value: np.array(value, np.uint8), lambda array: bytearray(array.data)),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    "slice": (slice, lambda value: [value.start, value.stop, value.step], lambda parts: slice(*parts)),
    "path": (type(Path()), str, Path),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, lambda value: list(value.as_integer_ratio()), lambda parts: Fraction(*parts)),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}
_ATOM_TAGS = {cls: tag for tag, (cls, _, _) in _ATOMS.items()}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_TAGS = {cls: tag for tag, cls in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, tuple, deque, Counter)}
_NESTED = (list, dict, Array)
_BASES = (OrderedDict, Counter, dict, list, set, tuple, float, int, str)

#: Types whose values cannot change, so that only the place that holds one can.
IMMUTABLE = (slots.SCALARS | set(_ATOM_TAGS) | {frozenset}) - {bytearray}


class Encoded:
    """A tree inside a value, to be passed through as it is."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def owned(self) -> "Encoded":
        """A copy that no longer depends on the files it was read from."""
        return Encoded(copy.deepcopy(self.tree))


class Encoder:
    """`keep` decides how an array is held, `reference` may name a value instead of storing it."""

    def __init__(
        self,
        keep: Callable[[LiveArray], Array] = lambda array: array,
        reference: Callable[[Any], Any | None] = lambda value: None,
        classes: Collection[type] = (),
    ) -> None:
        self.keep, self.reference, self.classes = keep, reference, classes

    def encode(self, value: Any, path: str = "", depth: int = 0) -> Any:
        cls = type(value)
        if cls in (str, bool) or value is None:
            return value
        if (cls is int and abs(value) < 2**63) or (cls is float and math.isfinite(value)):
            return value
        return self.reference(value) or self.content(value, path, depth)

    def content(self, value: Any, path: str = "", depth: int = 0) -> Any:
        """Encode `value` itself, even if `reference` has a name for it."""
        if depth > MAX_DEPTH:
            raise Unstorable(f"{path[:80]} is nested more than {MAX_DEPTH} deep, or holds itself")
        cls, depth = type(value), depth + 1
        if cls is list:
            return self._items(value, path, depth)
        if cls is Encoded:
            return {"encoded": value.tree}
        if cls in _ATOM_TAGS:
            return {_ATOM_TAGS[cls]: self.encode(_ATOMS[_ATOM_TAGS[cls]][1](value), path, depth)}
        if cls in _TAGS:
            encode = self._pairs if issubclass(cls, dict) else self._items
            return {_TAGS[cls]: encode(value, path, depth)}
        if cls is deque:
            return {"deque": [self._items(value, path, depth), value.maxlen]}
        if cls is defaultdict:
            factory = self.encode(value.default_factory, f"{path}.default_factory", depth)
            return {"defaultdict": [self._pairs(value, path, depth), factory]}
        if (array := ask("array", value)) is not None:
            return self._array(array, path)
        for adapter in adapters():
            if (data := adapter.reduce(value)) is not None:
                return {"foreign": [adapter.name, self.encode(data, path, depth)]}
        if isinstance(value, type) and (value in _FACTORIES.values() or is_rebuildable(value)):
            return {"class": [value.__module__, value.__qualname__]}
        if isinstance(value, enum.Enum):
            return {"enum": [cls.__module__, cls.__qualname__, self.encode(value.value, path, depth)]}
        return self._instance(value, path, depth, filled=True)

    def shell(self, value: Any, path: str) -> Any:
        """Encode an empty container or a bare instance of the type of `value`."""
        cls = type(value)
        if cls is deque:
            return self.content(deque(maxlen=value.maxlen))
        if cls is defaultdict:
            return self.content(defaultdict(value.default_factory), path)
        return self.content(cls()) if cls is list or cls in _TAGS else self._instance(value, path, 0, False)

    def _array(self, array: LiveArray, path: str) -> Array:
        kept = self.keep(array)
        kept.key = path
        return kept

    def _instance(self, value: Any, path: str, depth: int, filled: bool) -> Any:
        cls = type(value)
        base = _base(cls)
        if not (cls in self.classes or is_rebuildable(cls)) or not _can_make(cls, base):
            raise Unstorable(f"{path or 'the value'} is a {cls.__qualname__}, which cannot be stored")
        content = self.encode(base(value) if filled else base(), path, depth) if base in _BASES else None
        attributes = self._pairs(slots.attributes(value) if filled else {}, path, depth)
        return {"instance": [cls.__module__, cls.__qualname__, content, attributes]}

    def _items(self, items: Iterable[Any], path: str, depth: int) -> Any:
        values = list(items)
        packed = columns.pack(values, lambda column: self.content(column, path, depth))
        if packed is not None:
            return {"columns": packed}
        return [self.encode(item, _child(path, place), depth) for place, item in enumerate(values)]

    def _pairs(self, mapping: Any, path: str, depth: int) -> Any:
        keys, values = list(mapping), list(mapping.values())
        if len(keys) > _MAX_NAMED_PAIRS:
            return [self._items(keys, path, depth), self._items(values, path, depth)]
        encoded = [self.encode(item, _child(path, key), depth) for key, item in zip(keys, values)]
        return [[self.encode(key, path, depth) for key in keys], encoded]


def _child(path: str, key: Any) -> str:
    name = key if type(key) in (str, int) else type(key).__name__
    return f"{path}.{name}" if path else str(name)


def _can_make(cls: type, base: Any) -> bool:
    """False for a class with state of its own in C, such as a subclass of a file or an exception."""
    try:
        base.__new__(cls)
    except TypeError:
        return False
    return True


class Decoder:
    """With `classes=None`, instances come back as plain data and no class is looked up."""

    def __init__(
        self,
        borrow: bool = False,
        resolve: Callable[[str], Any] = lambda name: f"<{name}>",
        classes: Collection[type] | None = (),
    ) -> None:
        self.borrow, self.resolve, self.classes = borrow, resolve, classes
        self._arrays: dict[Array, Any] = {}  # keeps tied arrays tied
        self._found: dict[tuple[str, str], type] = {}

    def decode(self, tree: Any, depth: int = 0) -> Any:
        if depth > 4 * MAX_DEPTH:  # a level of values takes up to four of JSON
            raise ValueError(f"a tree is nested more than {MAX_DEPTH} deep")
        if isinstance(tree, list):
            return [self.decode(item, depth + 1) if isinstance(item, _NESTED) else item for item in tree]
        if isinstance(tree, Array):
            if tree not in self._arrays:
                self._arrays[tree] = self.array(tree)
            return self._arrays[tree]
        if not isinstance(tree, dict):
            return tree
        ((tag, payload),) = tree.items()
        if tag == "ref":
            return self.resolve(payload)
        if tag == "encoded":
            return Encoded(payload)
        if tag == "columns":
            return columns.unpack(payload, lambda column: self.decode(column, depth + 2), self.array)
        return self._tagged(tag, self.decode(payload, depth + 1))

    def array(self, saved: Array) -> Any:
        return (adapter_named(saved.kind) or PythonAdapter()).make_array(saved, self.borrow)

    def _tagged(self, tag: str, data: Any) -> Any:
        if tag in _ATOMS:
            return _ATOMS[tag][2](data)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](_listed(data))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](_mapping(data))
        match tag, data:
            case "deque", [items, limit]:
                return deque(_listed(items), limit)
            case "defaultdict", [pairs, factory]:
                return defaultdict(factory if callable(factory) else None, _mapping(pairs))
            case "foreign", [str(name), content]:
                adapter = adapter_named(name)
                return adapter.rebuild(content) if adapter else content
            case "class", [str(module), str(name)]:
                if name in _FACTORIES and _FACTORIES[name].__module__ == module:
                    return _FACTORIES[name]
                return name if self.classes is None else self._class(module, name)
            case "enum", [str(module), str(name), value]:
                return value if self.classes is None else enum.EnumType.__call__(self._enum(module, name), value)
            case "instance", [str(module), str(name), content, pairs]:
                return self._instance(module, name, content, _mapping(pairs))
        raise ValueError(f"unknown or malformed tag {tag[:40]!r}")

    def _class(self, module: str, name: str) -> Any:
        cls = self._found.get((module, name)) or find_class(module, name, self.classes or ())
        if cls is None:
            raise ResumeError(f"the checkpoint holds a {module}.{name}, but the program defines no such class")
        self._found[module, name] = cls
        return cls

    def _enum(self, module: str, name: str) -> Any:
        cls = self._class(module, name)
        if not issubclass(cls, enum.Enum):
            raise ValueError(f"{name} is not an enum")
        return cls

    def _instance(self, module: str, name: str, content: Any, attributes: dict[str, Any]) -> Any:
        if self.classes is None:
            return attributes if content is None else content
        cls = self._class(module, name)
        base = _base(cls)
        if base in _BASES and type(content) is not base:
            raise ValueError(f"{name} is not a {type(content).__name__}")
        if base in (tuple, float, int, str):
            instance = base.__new__(cls, content)
        else:
            instance = base.__new__(cls)
            if content:
                slots.replace_content(instance, content)
        for key, item in attributes.items():
            slots.set_attribute(instance, key, item)
        return instance


def _base(cls: type) -> Any:
    return next(base for base in (*_BASES, SimpleNamespace, object) if issubclass(cls, base))


def _listed(data: Any) -> list[Any]:
    """Refuse a `range` where items belong: a few bytes of it could fill the memory."""
    if not isinstance(data, list):
        raise ValueError(f"expected a list, found a {type(data).__name__}")
    return data


def _mapping(pairs: Any) -> dict[Any, Any]:
    keys, values = _listed(pairs)
    return dict(zip(_listed(keys), _listed(values), strict=True))
