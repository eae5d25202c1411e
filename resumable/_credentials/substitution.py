"""Replaces some texts by others, wherever they occur in a text or in bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import AnyStr


def to_bytes(text: str, encoding: str = "utf-8") -> bytes:
    return text.encode(encoding, "surrogatepass")


class Substitution:
    def __init__(self, table: Mapping[str, str]) -> None:
        #: The longest come first, since one may be part of another.
        self.table = {old: table[old] for old in sorted(table, key=len, reverse=True)}
        #: The replacements that have been made.
        self.used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.table)

    @cached_property
    def _as_bytes(self) -> list[bytes]:
        return list(map(to_bytes, self.table))

    def _found_in(self, text: AnyStr) -> list[AnyStr]:
        """A plain search for each is many times faster than one pattern for all."""
        return [old for old in (self.table if isinstance(text, str) else self._as_bytes) if old in text]

    def occurs_in(self, text: AnyStr) -> bool:
        return bool(self._found_in(text))

    def occurs_in_json(self, text: str) -> bool:
        return any(json.dumps(old)[1:-1] in text for old in self.table)

    def starts(self, text: AnyStr) -> Iterator[int]:
        """Where each occurrence begins."""
        for old in self._found_in(text):
            yield from (match.start() for match in re.finditer(re.escape(old), text))

    def moved(self, text: AnyStr, position: int) -> tuple[int, int]:
        """Where a position in the text ends up. For one inside an occurrence: its start, and the distance from that."""
        olds = list(self.table) if isinstance(text, str) else self._as_bytes
        news = self.table.values() if isinstance(text, str) else map(to_bytes, self.table.values())
        sizes = dict(zip(olds, map(len, news)))
        either = "|" if isinstance(text, str) else b"|"
        growth = 0
        for match in re.finditer(either.join(map(re.escape, self._found_in(text))), text):
            if match.start() >= position:
                break
            if match.end() > position:
                return match.start() + growth, position - match.start()
            growth += sizes[match[0]] - len(match[0])
        return position + growth, 0

    def replacement(self, old: str) -> str:
        self.used.add(self.table[old])
        return self.table[old]

    def apply(self, text: str) -> str:
        if not (self.table and (found := self._found_in(text))):
            return text
        return re.sub("|".join(map(re.escape, found)), lambda match: self.replacement(match[0]), text)
