"""Turns values into JSON data and back, types included.

A scalar or a list stands for itself. Anything else is `{tag: payload}`. Arrays stay `Array` objects,
which the file format replaces by references.
"""

import copy
import datetime
import enum
import gc
import json
import math
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from resumable._arrays import MAX_DIMENSIONS, Array, LiveArray
from resumable._cpython.looking import defines
from resumable._errors import ResumeError, Unstorable
from resumable._plugins import adapter_named, adapters, ask, live_array
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.stopwatches import moved_on
from resumable._state.base.thresholds import MAX_DEPTH, MOST_NAMED_PAIRS, PACKED_LEAST_ROWS
from resumable._state.base.windows import WINDOWS, make_windows
from resumable._state.codec import columns, sets, state_dicts
from resumable._state.codec.catalog import Catalog, address
from resumable._state.codec.state_dicts import child_path
from resumable._state.iterators import live

MAX_PIECES_BYTES = 4 << 30

_Pair = tuple[type, Callable[[Any], Any], Callable[[Any], Any]]
_ATOMS: dict[str, _Pair] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda value: np.frombuffer(value, np.uint8), lambda array: _whole(array).tobytes()),
    "bytearray": (bytearray, lambda value: np.array(value, np.uint8), lambda array: bytearray(_whole(array).data)),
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
_FACTORIES = {
    (cls.__module__, cls.__name__): cls for cls in (list, dict, set, int, float, str, bool, tuple, deque, Counter)
}
_NESTED = (list, dict, Array)
_IMMUTABLE_BASES = (tuple, float, int, str)

#: Types whose values cannot change, so that only the place that holds one can.
IMMUTABLE = (slots.SCALARS | set(_ATOM_TAGS)) - {bytearray}


@slots.per_class
def is_atom_type(cls: type) -> bool:
    return cls in IMMUTABLE or (issubclass(cls, np.generic | enum.Enum) and not issubclass(cls, np.void))


def is_atom(value: Any) -> bool:
    try:
        return is_atom_type(type(value))
    except Exception:  # its metaclass forbids hashing
        return False


def atom_parts(tag: str, values: list[Any]) -> list[Any] | None:
    """The plain data that stands for each of these atoms. None unless all are of the type with that tag."""
    cls, take_apart, _ = _ATOMS[tag]
    return list(map(take_apart, values)) if set(map(type, values)) == {cls} else None


class Encoded:
    """A tree inside a value, to be passed through as it is."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def owned(self) -> "Encoded":
        """A copy that no longer depends on the files it was read from."""
        return Encoded(copy.deepcopy(self.tree))


class Pieces(list[LiveArray]):
    """Stands for the `bytes` of these arrays, one after another."""


_BUILT_IN = frozenset({list, deque, defaultdict, Encoded, Pieces, *_TAGS, *_ATOM_TAGS})


class Encoder:
    """`keep` decides how an array is held, `reference` may name a value instead of storing it."""

    #: Off for a hash, which must be the one that earlier releases gave.
    keeps_order = False

    def __init__(
        self,
        keep: Callable[[LiveArray], Array] = lambda array: array,
        reference: Callable[[Any], Any | None] = lambda value: None,
        catalog: Catalog | None = None,
    ) -> None:
        self.keep, self.reference, self.catalog = keep, reference, catalog or Catalog()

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
        depth += 1
        if type(value) in _BUILT_IN:
            return self._built_in(value, path, depth)
        if (array := live_array(value)) is not None:
            if len(array.shape) >= MAX_DIMENSIONS:  # one is kept free, for stacking rows and for an element's bytes
                raise Unstorable(f"{path} has over {MAX_DIMENSIONS - 1} dimensions", "Drop those of size 1")
            kept = self.keep(array)
            kept.key = path
            return kept
        for adapter in adapters():
            if (data := adapter.reduce(value)) is not None:
                return self.reduced((adapter.name, data), path, depth)
        return self._by_name(value, path, depth)

    def _built_in(self, value: Any, path: str, depth: int) -> Any:
        cls = type(value)
        if cls is list:
            return self._items(value, path, depth)
        if cls is frozenset:
            return self._frozen(value, path, depth)
        if cls in _TAGS:
            encode = self._pairs if issubclass(cls, dict) else self._items
            return {_TAGS[cls]: encode(value, path, depth)}
        if cls is Encoded:
            return {"encoded": value.tree}
        if cls is Pieces:
            return {"pieces": list(map(self.keep, value))}
        if cls is deque:
            return {"deque": [self._items(value, path, depth), value.maxlen]}
        if cls is defaultdict:
            factory = self.encode(value.default_factory, f"{path}.default_factory", depth)
            return {"defaultdict": [self._pairs(value, path, depth), factory]}
        return {_ATOM_TAGS[cls]: self.encode(_ATOMS[_ATOM_TAGS[cls]][1](value), path, depth)}

    def reduced(self, content: tuple[str, Any], path: str, depth: int = 0) -> Any:
        """`content` is an adapter's name, and the data that it gave."""
        return {"foreign": [content[0], self.encode(content[1], path, depth)]}

    def _by_name(self, value: Any, path: str, depth: int) -> Any:
        """A class or a function, or an instance by the name of its class."""
        cls, path = type(value), path or "the value"
        if issubclass(cls, type):
            return {"class": self.catalog.class_address(value, f"{path} is {value.__qualname__}")}
        if issubclass(cls, enum.Enum):
            where = self.catalog.class_address(cls, f"{path} is a {cls.__qualname__}")
            return {"enum": [*where, self.encode(value.value, path, depth)]}
        if (callable(value) or issubclass(cls, types.ModuleType)) and (found := address(value)):
            self.catalog.require_module(*found, f"{path} is {'.'.join(found).rstrip('.')}")
            return {"global": list(found)}
        return self._instance(value, path, depth, filled=True)

    def shell(self, value: Any, path: str) -> Any:
        """Encode an empty container or a bare instance of the type of `value`."""
        cls = type(value)
        if cls in (list, deque, defaultdict) or cls in _TAGS:
            return self.content(_base_content(value, cls, filled=False), path)
        return self._instance(value, path, 0, filled=False)

    def _instance(self, value: Any, path: str, depth: int, filled: bool) -> Any:
        cls = type(value)
        what, base = f"{path} is a {cls.__qualname__}", slots.plain_base(cls)
        if base is None or defines(cls, "__del__"):
            raise Unstorable(f"{what}, which cannot be stored")
        where = self.catalog.class_address(cls, what)
        content = _base_content(value, base, filled or base in _IMMUTABLE_BASES)
        is_own_dict = cls.__dictoffset__ and slots.namespace_of(value) is value
        attributes = None if is_own_dict else self._pairs(slots.attributes(value) if filled else {}, path, depth)
        return {"instance": [*where, None if content is None else self.encode(content, path, depth), attributes]}

    def _items(self, items: Iterable[Any], path: str, depth: int) -> Any:
        values = list(items)
        if len(values) >= PACKED_LEAST_ROWS and not self._has_named(values):
            packed = columns.pack(values, lambda column: self.content(column, path, depth), self.keep)
            if packed is not None:
                return {"columns": packed}
            if (tag := _ATOM_TAGS.get(type(values[0]))) and len(set(map(type, values))) == 1:
                return {"each": [tag, self._items(map(_ATOMS[tag][1], values), path, depth)]}
        return [self.encode(item, child_path(path, place), depth) for place, item in enumerate(values)]

    def _frozen(self, value: frozenset[Any], path: str, depth: int) -> Any:
        """With its hash table, if that is needed to give its order, and if its hashes are the same in every process."""
        items = self._items(value, path, depth)
        if not self.keeps_order or not sets.needs_layout(value):
            return {"frozenset": items}
        return {"laid out": [items, *self.encode(sets.read_layout(value), path, depth)]}

    def _has_named(self, values: list[Any]) -> bool:
        """Packing would make copies of what `reference` has a name for."""
        return not is_atom(values[0]) and any(map(self.reference, values))

    def _pairs(self, mapping: Any, path: str, depth: int) -> Any:
        pairs = slots.pairs(mapping)
        if len(pairs) > MOST_NAMED_PAIRS:
            keys, values = [key for key, _ in pairs], [item for _, item in pairs]
            return [self._items(keys, path, depth), self._items(values, path, depth)]
        encoded = self._at_once(pairs, path, depth) if len(pairs) >= state_dicts.MANY else None
        if encoded is None:
            encoded = [self.encode(item, child_path(path, key), depth) for key, item in pairs]
        return [[key if type(key) is str else self.encode(key, path, depth) for key, _ in pairs], encoded]

    def _at_once(self, pairs: list[tuple[Any, Any]], path: str, depth: int) -> list[Any] | None:
        has_room = depth + 1 <= MAX_DEPTH  # for dictionaries of tensors
        return state_dicts.encode_values(pairs, path, self.keep, self.reference) if has_room else None


def _base_content(value: Any, base: Any, filled: bool) -> Any:
    """`value` as the built-in type that it extends."""
    if base in (object, types.SimpleNamespace):
        return None
    if base in (float, int, str):
        return base.__getnewargs__(value)[0]
    content: Any = (slots.pairs if issubclass(base, dict) else slots.items)(value) if filled else ()
    if base is deque:
        return deque(content, value.maxlen)
    return defaultdict(value.default_factory, content) if base is defaultdict else base(content)


class Decoder:
    """Without a catalog, instances come back as plain data and nothing is looked up."""

    def __init__(
        self,
        catalog: Catalog | None = None,
        borrow: bool = False,
        resolve: Callable[[str], Any] | None = None,
        for_object: bool = False,
        on_host: bool = False,
    ) -> None:
        self._is_on_host, self.is_in_foreign = on_host, False
        self.catalog, self.borrow, self._is_for_object = catalog, borrow, for_object
        self.resolve, self._has_records = resolve or "<{}>".format, resolve is not None
        self._arrays: dict[Array, Any] = {}  # keeps tied arrays tied
        self._makers: dict[str, Adapter] = {}  # by the kind of array
        self._stand_ins = 0  # how often a name has stood for what was not looked up
        self._factories: dict[Callable[[], Any], Any] | None = None
        #: By identity, the instances it has made that have a `load_state_dict`.
        self.made: dict[int, Any] = {}

    @contextmanager
    def disarmed(self) -> Iterator["Decoder"]:
        """Within the block, a decoded `defaultdict` or its copy raises rather than call a factory named by the file."""
        if self._factories is not None:
            yield self
            return
        factories: dict[Callable[[], Any], Any] = {}
        self._factories = factories
        try:
            yield self
        finally:
            self._factories = None
            for holder in gc.get_referrers(*factories) if factories else ():
                if isinstance(holder, defaultdict) and holder.default_factory in factories:
                    holder.default_factory = factories[holder.default_factory]

    def _factory(self, named: Any) -> Any:
        if self._factories is None or any(named is it for it in _FACTORIES.values()):
            return named

        def refuse() -> None:
            raise ResumeError(
                "a defaultdict in the checkpoint lacks a key that the program loads from it", page="program-changed"
            )

        self._factories[refuse] = named
        return refuse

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
        if tag in _ATOMS:  # from plain data only, since a constructor would call the methods of anything else
            return _ATOMS[tag][2](Decoder(borrow=True).decode(payload, depth + 1))
        if tag == "each":
            return list(map(_ATOMS[payload[0]][2], listed(Decoder(borrow=True).decode(payload[1], depth + 2))))
        if tag == "clock":
            clock, value, read_at = Decoder().decode(payload, depth + 1)
            return moved_on(clock, value, read_at) if self._has_records else value
        if tag == "encoded":
            return Encoded(payload)
        if tag == "pieces":
            return _joined(listed(payload))
        if tag == "columns":
            return columns.unpack(payload, lambda column: self.decode(column, depth + 2), self.array)
        if tag == "foreign":
            return self._foreign(payload, depth + 2)
        self._stand_ins += self.catalog is None and tag in ("ref", "class", "global", "enum", "instance")
        return self.resolve(payload) if tag == "ref" else self._tagged(tag, self.decode(payload, depth + 1))

    def array(self, saved: Array) -> Any:
        adapter = self._makers.get(saved.kind) or adapter_named(saved.kind) or adapter_named("numpy")
        assert adapter is not None
        self._makers[saved.kind] = adapter
        if self._is_for_object and saved.meta:
            saved = Array(saved.kind, saved.dtype, saved.shape, saved.meta | {"detached": True}, saved.bytes())
        if self._is_on_host and "device" in saved.meta:
            meta = {key: it for key, it in saved.meta.items() if key != "device"}
            saved = Array(saved.kind, saved.dtype, saved.shape, meta, saved.bytes())
        made = adapter.make_array(saved, self.borrow)
        return make_windows(adapter, made, saved) if WINDOWS in saved.meta else made

    def foreign_data(self, tree: Any, depth: int = 0) -> Any:
        """Decodes what an adapter's `reduce` gave."""
        was_in_foreign, self.is_in_foreign = self.is_in_foreign, True
        try:
            return self.decode(tree, depth)
        finally:
            self.is_in_foreign = was_in_foreign

    def _foreign(self, payload: Any, depth: int) -> Any:
        (name, tree), before = payload, self._stand_ins
        adapter, data = adapter_named(name), self.foreign_data(tree, depth)
        if name == "python" and live.is_data(data) and self.catalog is not None and not self._has_records:
            raise ValueError("an object's state may not hold an iterator that runs code")
        # Python's own values include callables, which nothing may get from a file that is only being read.
        is_plain = self._stand_ins == before and (self.catalog is not None or name != "python")
        return adapter.rebuild(listed(data) if name == "python" else data) if adapter and is_plain else data

    def _tagged(self, tag: str, data: Any) -> Any:
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](listed(data))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](_mapping(data))
        catalog = self.catalog
        match tag, data:
            case "laid out", [items, np.ndarray() as uses, int(finger)]:
                return sets.frozen(listed(items), uses, finger)
            case "deque", [items, limit]:
                return deque(listed(items), limit)
            case "defaultdict", [pairs, factory]:
                return defaultdict(self._factory(factory) if callable(factory) else None, _mapping(pairs))
            case "class", [str(module), str(name)]:
                return catalog.find_class(module, name) if catalog else _FACTORIES.get((module, name), name)
            case "global", [str(module), str(name)]:
                return catalog.find_global(module, name) if catalog else name
            case "enum", [str(module), str(name), value]:
                return _member(catalog.find_class(module, name), value) if catalog else value
            case "instance", [str(module), str(name), content, pairs]:
                if catalog is None:
                    return _mapping(pairs) if content is None else content
                if not catalog.can_make(cls := catalog.find_class(module, name)):
                    raise ResumeError(
                        f"the checkpoint holds a {module}.{name}, but the program defines no such class",
                        page="program-changed",
                    )
                return self._instance(cls, content, None if pairs is None else _mapping(pairs))
        raise ValueError(f"unknown or malformed tag {tag[:40]!r}")

    def _instance(self, cls: type, content: Any, attributes: dict[str, Any] | None) -> Any:
        instance = _instance(cls, content, attributes)
        if defines(cls, "load_state_dict"):
            self.made[id(instance)] = instance
        # An object with hooks has a record of its own, which sets the hooks only after the object's state is loaded.
        handler = ask(Adapter.handler, instance) if attributes and self._has_records else None
        if handler is not None and any(map(handler.runs, attributes or ())):
            raise ValueError(f"a checkpoint may not give a {cls.__name__} its hooks here")
        return instance


def _whole(array: Any) -> Any:
    """Refuses windows, which could exhaust memory from a few bytes."""
    if not array.flags.c_contiguous:
        raise ValueError("bytes are not stored one after another")
    return array


def _joined(pieces: list[Array]) -> bytes:
    if sum(piece.nbytes for piece in pieces) > MAX_PIECES_BYTES:  # a small manifest could list one piece many times
        raise ValueError("the pieces of a file are over the limit")
    return b"".join(piece.bytes().data for piece in pieces)


def _member(cls: Any, value: Any) -> Any:
    if not issubclass(cls, enum.Enum):
        raise ValueError(f"{cls.__name__} is not an enum")
    return enum.EnumType.__call__(cls, value)


def _instance(cls: type, content: Any, attributes: dict[str, Any] | None) -> Any:
    """Builds an instance without `__init__`. If `attributes` is None, it is a dictionary that is its own `__dict__`."""
    instance: Any
    base = slots.plain_base(cls)
    if base in _IMMUTABLE_BASES:
        if type(content) is not base:
            raise ValueError(f"{cls.__name__} is not a {type(content).__name__}")
        instance = base.__new__(cls, content)
    elif (instance := ask(Adapter.blank, cls)) is None:
        instance = slots.bare_instance(cls)
        if type(content) is deque:
            deque.__init__(instance, maxlen=content.maxlen)
        elif type(content) is defaultdict:
            defaultdict.__init__(instance, content.default_factory)
        if content is not None:
            slots.replace_content(instance, content)
    if attributes is None:
        object.__setattr__(instance, "__dict__", instance)
    for key, item in (attributes or {}).items():
        slots.set_attribute(instance, key, item)
    return instance


def shallow_copy(value: Any) -> Any:
    """A shallow copy of a plain object or a container, made without running its code."""
    content = _base_content(value, slots.plain_base(type(value)), filled=True)
    return _instance(type(value), content, slots.attributes(value))


def listed(data: Any) -> list[Any]:
    """Returns `data` if it is a list, and else raises. A `range` in its place could exhaust memory from a few bytes."""
    if type(data) is not list:
        raise ValueError(f"expected a list, found a {type(data).__name__}")
    return data


def _mapping(pairs: Any) -> dict[Any, Any]:
    keys, values = listed(pairs)
    # Names are shared, as those from code are. `pickle` writes a shared text once, so the program's files show that.
    shared = (sys.intern(key) if type(key) is str and key.isidentifier() else key for key in listed(keys))
    return dict(zip(shared, listed(values), strict=True))


def is_plain(tree: Any) -> bool:
    """Whether it holds only numbers, texts and a framework's tensors, in dictionaries, lists and tuples."""
    if isinstance(tree, Array):
        return tree.kind != "numpy" and WINDOWS not in tree.meta
    if isinstance(tree, list):
        return all(map(is_plain, tree))
    if not isinstance(tree, dict):
        return True
    ((tag, payload),) = tree.items()
    if tag == "columns":
        return payload[0] == "numbers" or is_plain(payload)
    return tag in ("dict", "tuple", "float", "int") and is_plain(payload)


def freeze(value: Any) -> Any:
    """Encode `value` with copies of its arrays."""
    return Encoder(lambda array: array.copy()).encode(value)


def thaw(tree: Any) -> Any:
    return Decoder(Catalog()).decode(tree)


def tree_digest(tree: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(tree, default=lambda array: array.digest()).encode())
