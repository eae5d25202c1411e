"""A large container of objects, read column by column.

Its members are the containers, plain objects and arrays that it leads to. Each has a number, so aliases stay
aliases and a member that set-up code made is filled in place. Anything else is left to the scan.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import chain, compress, count, islice, repeat
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from resumable._arrays import Array, Bytes, LiveArray
from resumable._errors import Unstorable
from resumable._plugins import ask
from resumable._state import reading, slots
from resumable._state.nodes import Kind, Node
from resumable._state.tree import MAX_DEPTH, Decoder, Encoder, is_atom_type, listed
from resumable._user_code import is_user_module

_MAPPINGS = (dict, OrderedDict, defaultdict)
_SEQUENCES = (list, deque)


def member_name(number: int) -> str:
    return f"<member {number}>"


def member_number(name: str) -> int | None:
    return int(name[8:-1]) if name.startswith("<member ") else None


class Members:
    """The members of one scan's tables. Those from before the loops have positive numbers."""

    def __init__(self, old: Mapping[int, int] | None, nodes: Mapping[int, Node], named: Mapping[int, Any]) -> None:
        self.old, self.nodes, self.named = old, nodes, named
        #: By identity.
        self.numbers: dict[int, int] = {}
        self.values: list[Any] = []
        self.classes: set[type] = set()

    def number(self, value: Any) -> int | None:
        return self.numbers.get(id(value)) or (self.old or {}).get(id(value))


class _Stack(Array):
    """Like arrays as the rows of one. They are joined only if they are written."""

    def __init__(self, rows: list[LiveArray]) -> None:
        super().__init__(rows[0].kind, rows[0].dtype, (len(rows), *rows[0].shape), rows[0].meta)
        self._rows = rows

    @property
    def nbytes(self) -> int:
        return len(self._rows) * self._rows[0].nbytes

    def bytes(self) -> Bytes:
        return np.concatenate([row.bytes() for row in self._rows])

    def copy(self, spare: Array | None = None) -> Array:
        return Array(self.kind, self.dtype, self.shape, self.meta, self.bytes())

    def digest(self) -> str:
        hasher = xxhash.xxh3_64(str(self).encode())
        for row in self._rows:
            hasher.update(row.bytes().data)
        return hasher.hexdigest()


class _Values:
    """To be encoded one by one, or packed."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values


class _Shell:
    """How to make an empty member like `sample`."""

    def __init__(self, sample: Any, is_needed: bool) -> None:
        self.sample, self.is_needed = sample, is_needed


def _integers(values: Iterable[int]) -> Any:
    return np.fromiter(values, np.int64)


class Table:
    def __init__(self, container: Any, path: str, members: Members) -> None:
        self._path, self._members = path, members
        first = ((xxhash.xxh32_intdigest(ascii(path).encode()) >> 1) << 32) + 1
        self._numbers = count(first) if members.old is None else count(-first, -1)
        self._forms: dict[type, str] = {}
        self._waiting: deque[list[Any]] = deque()
        self._arrays: dict[int, Any] = {}
        self._loose_ids: set[int] = set()
        self._storages = {node.array.storage for node in members.nodes.values() if node.array} - {None}
        #: What is no member, by path.
        self.loose: dict[str, Any] = {}
        self._groups: list[Any] = []
        self._root = self._contents([container], "mapping" if isinstance(container, dict) else "sequence")
        while self._waiting:
            self._add_groups(self._waiting.popleft())
        del self._members, self._arrays

    def _form(self, sample: Any) -> str:
        cls = type(sample)
        if cls not in self._forms:
            self._forms[cls] = _form_of(sample)
            if is_user_module(cls.__module__):
                self._loosen([cls])  # its methods lead to globals
        return self._forms[cls]

    def _loosen(self, values: list[Any]) -> None:
        for value in values:
            if id(value) not in self._loose_ids:
                self._loose_ids.add(id(value))
                self.loose[f"{self._path}[...]<{len(self.loose)}>"] = value

    def _column(self, values: list[Any], depth: int = 0) -> list[Any]:
        kinds: list[Any] = list(map(type, values))
        samples = dict(zip(kinds, values))
        if not all(map(is_atom_type, samples)):
            kinds = self._set_apart(values, kinds, samples)
        distinct = list(dict.fromkeys(kinds))
        if len(distinct) == 1:
            return self._like(values, distinct[0], depth)
        tags = _integers(map({kind: tag for tag, kind in enumerate(distinct)}.__getitem__, kinds))
        parts = [self._like(list(compress(values, map(is_, kinds, repeat(kind)))), kind, depth) for kind in distinct]
        return ["mixed", tags.astype(np.min_scalar_type(len(distinct))), parts]

    def _set_apart(self, values: list[Any], kinds: list[Any], samples: dict[type, Any]) -> list[Any]:
        """None in place of the type of each value that has, or needs, a name of its own."""
        members, ids = self._members, set(map(id, values))
        apart = (members.nodes.keys() & ids) | (members.named.keys() & ids)
        if arrays := {cls for cls, sample in samples.items() if self._form(sample) == "array"}:
            apart.update(id(value) for value in values if type(value) in arrays and not self._is_row(value))
        apart = {it for it in apart if it not in members.numbers and it not in (members.old or ())}
        return [None if id(value) in apart else kind for value, kind in zip(values, kinds)] if apart else kinds

    def _is_row(self, value: Any) -> bool:
        """Not if it has a gradient, or is a new view of an array that is saved by itself."""
        array = self._arrays[id(value)] = self._arrays.get(id(value)) or ask("array", value)
        if array is None or array.attributes() or array.structure():
            return False
        return self._members.old is None or array.storage not in self._storages

    def _like(self, values: list[Any], kind: type | None, depth: int) -> list[Any]:
        form = "loose" if kind is None or depth > MAX_DEPTH else self._form(values[0])
        if form == "atom":
            return ["values", _Values(values)]
        if form == "tuple":
            inner = self._column(list(chain.from_iterable(values)), depth + 1)
            return ["tuples", _Values([kind]), _integers(map(len, values)), inner]
        if form in ("text", "loose"):
            keys = values if form == "text" else list(map(id, values))
            distinct = dict(zip(keys, values))
            if form == "loose":
                self._loosen(list(distinct.values()))
            return [
                "indexed",
                _integers(map(dict(zip(distinct, count())).__getitem__, keys)),
                _Values(list(distinct.values())),
            ]
        return ["members", self._number(values)]

    def _number(self, values: list[Any]) -> Any:
        members, ids = self._members, list(map(id, values))
        fresh = {identity: value for identity, value in zip(ids, values) if identity not in members.numbers}
        old = members.old or {}
        members.numbers.update({identity: old.get(identity) or next(self._numbers) for identity in fresh})
        members.values += fresh.values()
        if fresh:
            self._waiting.append(list(fresh.values()))
        return _integers(map(members.numbers.__getitem__, ids))

    def _add_groups(self, values: list[Any]) -> None:
        """`values` are new to this scan, and all of one type."""
        form, cls = self._forms[type(values[0])], type(values[0])
        self._members.classes.add(cls)
        arrays = self._arrays if form == "array" else {}
        groups: dict[Hashable, list[Any]] = defaultdict(list)
        for value in values if arrays or cls in (deque, defaultdict) else ():
            groups[_likeness(arrays.get(id(value), value))].append(value)
        for group in groups.values() or [values]:
            numbers = _integers(map(self._members.numbers.__getitem__, map(id, group)))
            if arrays:
                self._groups.append([form, numbers, _Stack([arrays[id(value)] for value in group])])
                continue
            if cls is defaultdict:
                self._loosen([group[0].default_factory])
            shell = _Shell(group[0], is_needed=bool(numbers.min() < 0))
            self._groups.append([form, numbers, shell, self._contents(group, form)])

    def _contents(self, holders: list[Any], form: str) -> list[Any]:
        """The length of each, their keys if they have any, and their items."""
        if form == "sequence":
            rows = [slots.items(holders[0])] if len(holders) == 1 else list(map(list, holders))
            return [_integers(map(len, rows)), None, self._column(list(chain.from_iterable(rows)))]
        if form == "instance":
            mappings = list(map(slots.attributes, holders))
        else:
            mappings = [dict(slots.pairs(holders[0]))] if len(holders) == 1 else list(map(dict, holders))
        keys, values = list(chain.from_iterable(mappings)), list(chain.from_iterable(map(dict.values, mappings)))
        return [_integers(map(len, mappings)), self._column(keys), self._column(values)]

    def encode(self, encoder: Encoder, with_shells: bool = True) -> list[Any]:
        def encode(part: Any) -> Any:
            if type(part) is list:
                return list(map(encode, part))
            if isinstance(part, _Stack):
                return encoder.keep(part)  # type: ignore[arg-type]
            if isinstance(part, _Shell):
                return _encode_shell(part, encoder, f"{self._path}[...]") if with_shells else type(part.sample).__name__
            return encoder.content(part.values, self._path) if isinstance(part, _Values) else encoder.encode(part)

        return [encode(self._root), encode(self._groups)]


def _encode_shell(shell: _Shell, encoder: Encoder, path: str) -> Any:
    try:
        return encoder.shell(shell.sample, path)
    except Unstorable:
        if shell.is_needed:
            raise
        return None


def _form_of(sample: Any) -> str:
    cls = type(sample)
    if cls in (str, type(None)):
        return "text"
    if is_atom_type(cls):
        return "atom"
    if issubclass(cls, tuple) and slots.plain_base(cls) and not slots.attributes(sample):
        return "tuple"
    if cls in _MAPPINGS + _SEQUENCES:
        return "mapping" if cls in _MAPPINGS else "sequence"
    if ask("handler", sample) is not None:
        return "loose"
    if ask("array", sample) is not None:
        return "array"
    if slots.plain_base(cls) not in (object, SimpleNamespace) or hasattr(cls, "__del__"):
        return "loose"
    reading.read(node := Node("", sample), lambda node: True)
    return "instance" if node.kind is Kind.SLOTS else "loose"


def _likeness(value: Any) -> Hashable:
    if isinstance(value, Array):
        return value.kind, value.dtype, value.shape, repr(value.meta)
    return value.maxlen if type(value) is deque else id(value.default_factory)


class Unpacker:
    """Brings tables back. `members` holds, by number, those that exist already; it gains those that are made."""

    def __init__(self, decoder: Decoder, members: dict[int, Any], decode_each: Callable[[Any], list[Any]]) -> None:
        self._decoder, self._members, self._decode_each = decoder, members, decode_each

    def make_members(self, table: Any) -> None:
        """Arrays get their content here. Other members are still empty, since they may refer to each other."""
        members = self._members
        for form, tree, made_from, *_ in listed(table[1]):
            numbers = self._integers(tree)
            if form == "array":
                self._make_rows(numbers, made_from)
            elif made_from is not None:
                cls = type(self._decoder.decode(made_from))
                for number in numbers:
                    if type(members.get(number)) is not cls:
                        members[number] = self._decoder.decode(made_from)

    def _make_rows(self, numbers: list[int], stack: Array) -> None:
        for number, data in zip(numbers, stack.bytes().reshape(len(numbers), stack.nbytes // len(numbers))):
            row = Array(stack.kind, stack.dtype, stack.shape[1:], stack.meta, data)
            live = ask("array", self._members[number]) if number in self._members else None
            if live is None or not (live.fill(row) or (not live.mutable and live.digest() == row.digest())):
                self._members[number] = self._decoder.array(row)

    def fill(self, table: Any) -> list[Any]:
        """Fill the members. Returns the container's own items, or its pairs."""
        root, groups = table
        for form, numbers, _, contents in sorted((it for it in groups if it[0] != "array"), key=_is_keyed):
            for number, content in zip(self._integers(numbers), self._contents(contents), strict=True):
                if number in self._members:
                    _fill_member(self._members[number], form, content)
        (content,) = self._contents(root)
        return content

    def plain(self, table: Any) -> Any:
        """The container, as a list or a dictionary. A key that is an object comes as its position."""
        content = self.fill(table)
        if table[0][1] is None:
            return content
        return {key if slots.is_plain_key(key) else place: item for place, (key, item) in enumerate(content)}

    def _integers(self, tree: Any) -> list[int]:
        return listed(self._decoder.array(tree).tolist())

    def _contents(self, contents: Any) -> list[list[Any]]:
        lengths, keys, values = contents
        items = self._column(values) if keys is None else zip(self._column(keys), self._column(values), strict=True)
        return self._split(items, lengths)

    def _split(self, items: Iterable[Any], lengths: Any) -> list[list[Any]]:
        rest = iter(items)
        return [list(islice(rest, length)) for length in self._integers(lengths)]

    def _column(self, column: Any) -> list[Any]:
        match column:
            case ["values", tree]:
                return self._decode_each(tree)
            case ["indexed", places, tree]:
                return list(map(self._decode_each(tree).__getitem__, self._integers(places)))
            case ["members", numbers]:
                return [self._member(number) for number in self._integers(numbers)]
            case ["tuples", kind, lengths, inner]:
                (cls,) = self._decode_each(kind)
                cls = cls if isinstance(cls, type) else tuple
                return [tuple.__new__(cls, row) for row in self._split(self._column(inner), lengths)]
            case ["mixed", tags, list(parts)]:
                columns = [self._column(part)[::-1] for part in parts]
                return [columns[tag].pop() for tag in self._integers(tags)]
        raise ValueError("malformed table")

    def _member(self, number: int) -> Any:
        return self._members[number] if number in self._members else self._decoder.resolve(member_name(number))


def _is_keyed(group: list[Any]) -> bool:
    """A key is hashed as it goes in, which may need its attributes."""
    return bool(group[0] == "mapping")


def _fill_member(member: Any, form: str, content: list[Any]) -> None:
    if isinstance(member, dict):  # also an instance that is read as plain data
        slots.replace_pairs(member, content)
    elif form == "sequence":
        slots.replace_content(member, content)
    else:
        for name in slots.attributes(member).keys() - dict(content).keys():
            slots.drop(member, ("attr", name))
        for name, item in content:
            slots.set_attribute(member, name, item)
