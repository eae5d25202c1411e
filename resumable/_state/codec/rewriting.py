"""Applies a substitution to every text in a record or a tree: also in its paths, its bytes and its packed columns."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from resumable._arrays import Array
from resumable._credentials.known import hiding
from resumable._credentials.substitution import Substitution, to_bytes
from resumable._records import Tree, set_fields
from resumable._state.codec.tree import tree_digest

#: Searching a copy of this size at a time stays within the CPU's cache.
_WINDOW = 1 << 18
#: Bytes with one of these are in some binary format, whose lengths and offsets a substitution would break.
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_WIDE = "utf-32-le"


def is_text_array(array: Array) -> bool:
    return array.kind == "numpy" and array.dtype.startswith(("str", "bytes"))


def encodings(array: Array) -> tuple[str, ...]:
    """Those in which an array may hold text. Arrays of numbers have none, and so are never searched."""
    if array.kind != "numpy":
        return ()
    if array.dtype.startswith("bytes") or (array.dtype == "uint8" and len(array.shape) == 1):
        return ("utf-8",)
    return ("utf-8", _WIDE) if array.dtype.startswith(("str", "void")) else ()


def is_in_array(substitution: Substitution, array: Array) -> bool:
    wanted = [to_bytes(old, encoding) for encoding in encodings(array) for old in substitution.table]
    if not wanted:
        return False
    data, overlap = array.bytes(), max(map(len, wanted))
    windows = (data[start : start + _WINDOW + overlap].tobytes() for start in range(0, len(data), _WINDOW))
    return any(old in window for window in windows for old in wanted)


def may_be_in(substitution: Substitution, text: str, arrays: Iterable[Array]) -> bool:
    """A quick test on a tree as JSON, and its arrays, for whether a rewrite is needed."""
    searched = (array for array in arrays if array.kind == "numpy")
    return substitution.occurs_in_json(text) or any(is_in_array(substitution, array) for array in searched)


def with_bytes(array: Array, data: bytes | bytearray, meta: dict[str, Any], shape: tuple[int, ...]) -> Array:
    made = Array(array.kind, array.dtype, shape, meta, np.frombuffer(data, np.uint8))
    made.key = array.key
    return made


class Rewriter:
    """Makes a copy, which shares the arrays that need no change. The trees in `verbatim` are left as they are."""

    def __init__(self, substitution: Substitution, verbatim: Collection[Tree] = ()) -> None:
        self.substitution, self._verbatim = substitution, set(map(id, verbatim))
        self._arrays: dict[Array, Any] = {}  # keeps tied arrays tied

    def fixed(self, array: Array) -> Any:
        """Rewrites an array in which nothing may move."""
        raise NotImplementedError

    def rewrite(self, tree: Any) -> Any:
        if isinstance(tree, str):
            return self.substitution.apply(tree)
        if id(tree) in self._verbatim:
            return tree
        if isinstance(tree, list):
            return list(map(self.rewrite, tree))
        if isinstance(tree, tuple):
            return tuple(map(self.rewrite, tree))
        if isinstance(tree, Struct):
            return replace(tree, **{name: self.rewrite(it) for name, it in set_fields(tree).items()})
        if isinstance(tree, Array):
            if tree not in self._arrays:
                self._arrays[tree] = self.fixed(tree)
            return self._arrays[tree]
        return self._mapping(tree) if isinstance(tree, dict) else tree

    def _mapping(self, tree: dict[Any, Any]) -> Any:
        match tree:
            case {"pieces": [Array(), *_]}:  # the content of one of the user's files
                return tree
            case {"columns": ["strings" | "paths" | "bytes" as how, {"bytes": Array() as joined}, Array() as ends]}:
                joined, ends = self._column(joined, ends, is_text=how != "bytes")
                return {"columns": [how, {"bytes": self.rewrite(joined)}, ends]}
            case {"foreign": ["python", ["buffer", name, {"tuple": [content, *rest, int(position)]}, *beyond]]}:
                content, position, inside = self._buffer(content, position)
                state = {"tuple": [content, *rest, position + sum(beyond)]}
                return {"foreign": ["python", ["buffer", name, state, *([inside] if inside else [])]]}
            case {"bytes": Array() as array}:
                return {"bytes": self.rewrite(self._bytes(array))}
            case {"bytearray": Array() as array}:
                return {"bytearray": self.rewrite(self._bytes(array))}
        return {self.rewrite(key): self.rewrite(item) for key, item in tree.items()}

    def _buffer(self, content: Tree, position: int) -> tuple[Tree, int, int]:
        """The position of a `StringIO` or a `BytesIO` moves with its text. See `Substitution.moved`."""
        made = self.rewrite(content)
        old, new = _plain(content), _plain(made)
        is_replaced = old != new and (isinstance(old, str) or self._if_text(old) != old)
        return (made, *self.substitution.moved(old, position)) if is_replaced else (made, position, 0)

    def _bytes(self, array: Array) -> Array:
        if not is_in_array(self.substitution, array):
            return array
        data = self._if_text(array.bytes().tobytes())
        return with_bytes(array, data, array.meta, (len(data),))

    def _if_text(self, data: bytes) -> bytes:
        if _CONTROL.search(data):
            return data
        try:
            return to_bytes(self.substitution.apply(data.decode("utf-8", "surrogatepass")))
        except UnicodeDecodeError:  # it is binary, and `fixed` sees to that
            return data

    def _column(self, joined: Array, ends: Array, is_text: bool) -> tuple[Array, Array]:
        """See `columns.py`. Only the items that change are looked at one by one."""
        if not is_in_array(self.substitution, joined):
            return joined, ends
        data, cuts = joined.bytes().tobytes(), ends.bytes().view(np.int64)
        whole: Any = data.decode("utf-8", "surrogatepass") if is_text else data
        change: Any = self.substitution.apply if is_text else self._if_text
        starts = np.fromiter(self.substitution.starts(whole), np.int64)
        growth, pieces, done = np.zeros_like(cuts), [], 0
        for after in np.unique(np.searchsorted(cuts, starts, "right")).tolist():
            start, end = int(cuts[after - 1]), int(cuts[after])
            pieces += [whole[done:start], change(whole[start:end])]
            growth[after], done = len(pieces[-1]) - (end - start), end
        whole = whole[:0].join([*pieces, whole[done:]])
        data = to_bytes(whole) if is_text else whole
        moved = with_bytes(ends, (cuts + growth.cumsum()).tobytes(), ends.meta, ends.shape)
        return with_bytes(joined, data, joined.meta, (len(data),)), moved


def _plain(content: Tree) -> Any:
    array = content["bytes"] if isinstance(content, dict) else content
    return array.bytes().tobytes() if isinstance(array, Array) else array


class _ForHashing(Rewriter):
    def fixed(self, array: Array) -> Any:
        if not is_in_array(self.substitution, array):
            return array
        if not is_text_array(array):
            return self.substitution.apply(array.bytes().tobytes().decode("latin-1"))
        # The width of such an array is that of its longest text, which may be the one with the credential.
        texts = array.bytes().view(array.meta["descr"]).tolist()
        return [array.shape, self.substitution.apply(repr(texts))]


def steady_digest(tree: Tree) -> str | None:
    """A hash that stays the same when a credential in the tree is replaced. None if it holds none."""
    if not (substitution := hiding()):
        return None
    arrays: list[Array] = []
    if not may_be_in(substitution, json.dumps(tree, default=arrays.append), arrays):
        return None
    return tree_digest(_ForHashing(substitution).rewrite(tree))
