"""Tries out, at the first save that holds one, whether a resume could make a value of each type again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resumable._errors import ResumeError, Unstorable
from resumable._records import Record, TableRecord, Tree, whole_of
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.matching import Matcher
from resumable._state.codec.catalog import Catalog
from resumable._state.codec.tree import Decoder
from resumable._state.iterators import live

_REMEDY = "Keep it as plain data, such as a dictionary"


class Proofs:
    def __init__(self) -> None:
        self._proven: set[tuple[Any, ...]] = set()

    def require(self, record: Record, node: Node, catalog: Catalog, named: Mapping[str, Any]) -> None:
        """Raises `Unstorable` if the record would stop a resume. `named` has the values that it refers to."""
        for tree, cls in _recipes(record, node):
            kind = cls, repr(tree) if cls is None else ""
            if kind not in self._proven:
                _make(tree, cls, node, catalog, named)
                self._proven.add(kind)


def _recipes(record: Record, node: Node) -> list[tuple[Tree, type | None]]:
    """The trees from which a resume makes something, each with the class that it must have, if that is known."""
    if isinstance(record, TableRecord):
        return [(group[2], None) for group in record.table[1] if _has_tag(group[2], "instance")]
    if _has_tag(record.shell, "instance"):
        return [(record.shell, type(node.value))]
    if node.kind is Kind.REDUCED and node.content and live.is_data(node.content[1]):  # reading it has proved that
        return []
    # A second copy of a large one might not fit in memory.
    whole = whole_of(record)
    return [(whole, type(node.value))] if _has_tag(whole, "foreign") and not node.is_large else []


def _has_tag(tree: Tree, tag: str) -> bool:
    return type(tree) is dict and tag in tree


def _make(tree: Tree, cls: type | None, node: Node, catalog: Catalog, named: Mapping[str, Any]) -> None:
    try:
        made = Decoder(catalog, resolve=named.__getitem__).decode(tree)
    except Exception as error:  # whatever it is, a resume would meet it too
        said = error.args[0] if isinstance(error, ResumeError) else repr(error)
        raise Unstorable(f"{node.described}, and making it again fails: {said:.200}", _REMEDY) from error
    if _has_tag(tree, "foreign"):
        is_alike = Matcher(catalog, lambda name, value: True).same(tree, made)
    else:
        is_alike = cls is None or type(made) is cls
    if not is_alike:
        raise Unstorable(f"{node.described}, and making it again gives something else", _REMEDY)
