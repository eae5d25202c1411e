"""Hashes that prove a thing unchanged."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import xxhash

from resumable._arrays import SAMPLES
from resumable._cpython.looking import is_a
from resumable._credentials.known import hide, hiding, to_hash
from resumable._errors import Unstorable
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.codec import sets
from resumable._state.codec.catalog import Catalog
from resumable._state.codec.rewriting import steady_digest
from resumable._state.codec.tree import Encoder, tree_digest
from resumable._state.scan import reading
from resumable._state.scan.graph import Scan

HASHED = (Kind.ARRAY, Kind.WHOLE, Kind.TABLE, Kind.REDUCED, Kind.SEALED)
#: Large values up to this size in all are worth hashing at the start of an iteration.
CHEAP_BYTES = 16 << 20
_BYTES_PER_ITEM = 800  # hashing one item of a container takes as long as hashing this many bytes of an array


class Digest(NamedTuple):
    exact: str | None
    #: If the value holds a credential: a hash that does not depend on that, for another launch to compare with.
    steady: str | None = None


def content(node: Node, scan: Scan, name: Callable[[Node], str | None], catalog: Catalog, steady: bool) -> Digest:
    """A hash of what a node holds outside its places. It raises if that cannot be read, or is in part new."""
    if node.is_deferred or node.kind not in HASHED:
        return Digest(None)
    if node.array is not None and not node.array.mutable:
        return Digest("")
    if node.array is not None:
        return Digest(node.array.digest(), steady_digest(node.array) if steady else None)
    if node.kind is Kind.SEALED:
        return Digest(reading.seal(node.value))
    if node.kind is Kind.WHOLE and not node.links and (data := _flat(node)) is not None:
        return Digest(xxhash.xxh3_64_hexdigest(data), _steady_flat(node, data) if steady else None)
    tree = _tree_of(node, scan, name, catalog)
    return Digest(tree_digest(tree), steady_digest(tree) if steady else None)


def _tree_of(node: Node, scan: Scan, name: Callable[[Node], str | None], catalog: Catalog) -> Any:
    inside = {node}

    def reference(value: Any) -> Any:
        if is_a(value, type):
            return value.__qualname__
        other = scan.node(value)
        if other is None:
            return None
        if other.kind is Kind.REDUCED and other.content and other not in inside:
            inside.add(other)  # if `other` must be rebuilt, so must whatever holds it in C
            return [name(other), encoder.reduced(other.content, "")]
        if (found := name(other)) is None:
            raise Unstorable("it holds something new")
        return {"ref": found}

    encoder = Encoder(reference=reference, catalog=catalog)
    try:
        if node.kind is Kind.TABLE:
            return node.content.encode(encoder, with_shells=False)
        return encoder.reduced(node.content, "") if node.content else encoder.content(_as_list(node.value))
    finally:
        del encoder.reference  # which refers to the encoder, and the cycle would keep the scan alive


def _flat(node: Node) -> bytes | None:
    items = node.value if type(node.value) in (list, dict, tuple) else _as_list(node.value)
    if node.is_large and type(items) is list and type(items[0]) is str:
        with suppress(TypeError):  # raised unless all items are text, which is the usual and fastest case
            return "\0".join(items).encode("utf-8", "surrogatepass")
    try:
        return marshal.dumps(items, 2)  # version 2 ignores which items are shared
    except ValueError:  # an item is not of a built-in type
        return None


def _steady_flat(node: Node, data: bytes) -> str | None:
    if not hiding().occurs_in(data):
        return None
    items = _as_list(node.value)
    if isinstance(node.value, set | frozenset):
        items = sorted(hide(repr(item)) for item in items)
    return xxhash.xxh3_64_hexdigest(to_hash(items))


def _as_list(container: Any) -> list[Any]:
    if is_a(container, bytearray):
        return [bytes(container)]
    items = slots.pairs(container) if is_a(container, dict) else slots.items(container)
    is_text = is_a(container, set | frozenset) and all(type(item) is str for item in items)
    return sorted(items) if is_text else items  # the order of a set of strings differs between processes


def layout(node: Node) -> str | None:
    """The shape of an array, the hash table of a set, or what an object's state has to fit."""
    if node.kind is Kind.ARRAY:
        return str(node.array)
    if node.kind is Kind.WHOLE and is_a(node.value, set) and not node.is_deferred:
        uses, finger = sets.read_layout(node.value)
        return f"{xxhash.xxh3_64_hexdigest(uses.data)} {finger}"
    found = node.handler.layout() if node.handler is not None and node.owner is None else None
    return None if found is None else xxhash.xxh3_64_hexdigest(to_hash(found))


def cost(node: Node) -> int:
    """The cost of hashing a large value that has been read, as the size in bytes of an equally costly array."""
    if node.array is not None:
        return node.array.nbytes
    if node.kind is Kind.TABLE:
        return int(node.content.size * _BYTES_PER_ITEM + node.content.nbytes)
    return reading.count_leaves(node.value) * _BYTES_PER_ITEM if node.kind is Kind.WHOLE else CHEAP_BYTES + 1


def is_mutable(node: Node) -> bool:
    if node.array is not None:
        return node.array.mutable
    return node.kind is not Kind.REDUCED and not is_a(node.value, tuple | frozenset)


def sample(node: Node) -> Hashable:
    """A cheap sample of a large value, enough to notice a shuffle."""
    if node.array is not None:
        return node.array.sample()
    items = node.value
    if isinstance(items, list):
        return len(items), *map(id, items[:: len(items) // SAMPLES + 1])
    return len(items), *map(
        id, list(islice(chain.from_iterable([items]), SAMPLES))
    )  # read in one call, since another thread may be adding to it
