"""Brings back what `tables.py` wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain, cycle, islice
from typing import Any

from resumable._arrays import Array
from resumable._cpython.looking import is_a
from resumable._plugins import live_array
from resumable._state.base import slots
from resumable._state.base.batches import interleave
from resumable._state.codec.tree import Decoder, listed
from resumable._state.scan.members import member_name
from resumable._state.snapshot.row_views import RowViews
from resumable._system.collector import collector_paused


class Unpacker:
    """Brings tables back. `members` holds, by number, those that exist already; it gains those that are made."""

    def __init__(self, decoder: Decoder, members: dict[int, Any], decode_each: Callable[[Any], list[Any]]) -> None:
        self._decoder, self._members, self._decode_each = decoder, members, decode_each

    @collector_paused()
    def make_members(self, table: Any, views: RowViews | None = None) -> None:
        """Arrays get their content here. Other members are still empty, since they may refer to each other."""
        members = self._members
        for form, tree, made_from, *_ in listed(table[1]):
            numbers = self._integers(tree)
            if made_from is not None and form == "array":
                self._make_rows(numbers, made_from, views)
            elif made_from is not None:
                cls = type(self._decoder.decode(made_from))
                for number in numbers:
                    if type(members.get(number)) is not cls:
                        members[number] = self._decoder.decode(made_from)

    def _make_rows(self, numbers: list[int], stack: Array, views: RowViews | None) -> None:
        for number, data in zip(numbers, stack.bytes().reshape(len(numbers), stack.nbytes // len(numbers))):
            row = Array(stack.kind, stack.dtype, stack.shape[1:], stack.meta, data)
            if views is not None and number in views:
                self._members[number] = views.make(number, row)
            live = live_array(self._members[number]) if number in self._members else None
            if live is None or not (live.fill(row) or (not live.mutable and live.digest() == row.digest())):
                self._members[number] = self._decoder.array(row)

    @collector_paused()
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
        items: Iterable[Any] = self._column(values)
        if keys is not None and keys[0] == "repeated":
            items = zip(cycle(self._decode_each(keys[1])), items)
        elif keys is not None:
            items = zip(self._column(keys), items, strict=True)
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
                return interleave(self._integers(tags), list(map(self._column, parts)))
            case ["fields", list(parts)]:
                return list(chain.from_iterable(zip(*map(self._column, parts), strict=True)))
        raise ValueError("malformed table")

    def _member(self, number: int) -> Any:
        return self._members[number] if number in self._members else self._decoder.resolve(member_name(number))


def _is_keyed(group: list[Any]) -> bool:
    """Whether a group holds mappings. They are filled last, since hashing a key may need the key's attributes."""
    return bool(group[0] == "mapping")


def _fill_member(member: Any, form: str, content: list[Any]) -> None:
    if is_a(member, dict):  # also an instance that is read as plain data
        slots.replace_pairs(member, content)
    elif form == "sequence":
        slots.replace_content(member, content)
    else:
        for name in slots.attributes(member).keys() - dict(content).keys():
            slots.drop(member, ("attr", name))
        for name, item in content:
            slots.set_attribute(member, name, item)
