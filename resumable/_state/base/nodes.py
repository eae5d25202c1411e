"""One thing that a program holds, and the ways in which such a thing is read."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

from msgspec import Struct, field

from resumable._arrays import LiveArray
from resumable._cpython.looking import defines, text_of
from resumable._protocols import Handler
from resumable._state.base.slots import Key

T = TypeVar("T")
#: The length of a `Node.head`.
_HEAD = 4


class Kind(enum.Enum):
    SCOPE = enum.auto()
    OBJECT = enum.auto()  # through its handler
    PART = enum.auto()  # an array or a container that an object's handler saves
    ARRAY = enum.auto()
    SLOTS = enum.auto()  # place by place: a container, a plain object, a closure, one of the user's classes
    WHOLE = enum.auto()  # all at once: a container of plain values, or a set
    TABLE = enum.auto()  # column by column: a large container of objects
    REDUCED = enum.auto()  # as the data from which an adapter makes another
    SEALED = enum.auto()  # only hashed: it can be proved unchanged, but not brought back
    OPAQUE = enum.auto()  # not at all
    CODE = enum.auto()  # not read, since it is a module or a library's function or class
    HARMLESS = enum.auto()  # not read, since nothing depends on it


class Node(Struct, eq=False):
    """A value that a scan has found and follows by its identity: a scope, an object, a container or an array."""

    path: str
    value: Any
    kind: Kind = Kind.OPAQUE
    #: `id(value)`, for a node that a scan has entered. Each call of `id` runs the audit hook that hears files.
    identity: int = 0
    #: The node through which the scan came to it, and the place there.
    parent: Node | None = None
    place: Key | None = None
    holders: int = 1
    #: `state=` names it, so it is saved even if unchanged, and an error if it cannot be.
    is_given: bool = False
    #: Only a set leads to it, so it has no path that holds in another process.
    is_unnamed: bool = False
    #: None of the loops' code leads to it. See `bystanders.py`.
    is_bystander: bool = False
    is_large: bool = False
    is_bulky: bool = False  # a short container that counts as large because its items hold so much
    #: Large, and so left unread by this scan.
    is_deferred: bool = False

    slots: dict[Key, Any] = field(default_factory=dict)
    # By position, the dictionary keys that are objects (the `nth` places).
    keys: dict[int, Any] = field(default_factory=dict)
    #: What it holds outside its places, by path: a method's object, a function's defaults.
    links: dict[str, Any] = field(default_factory=dict)
    content: Any = None  # a `Table`; or for a reduced value, its adapter's name and its data
    array: LiveArray | None = None
    reason: str = ""  # why it is opaque

    handler: Handler | None = None
    wrapper: Any = None  # what wraps the object, such as its compiled form
    aliases: list[str] = field(default_factory=list)
    owner: tuple[Node, str] | None = None  # the object whose state covers it, and its key there

    #: The first few of the nodes above it, from its scope down. None until `head` is asked for.
    _above: tuple[Node, ...] | None = None

    @property
    def head(self) -> tuple[Node, ...]:
        """The start of its `lineage`, at a cost that does not grow with the depth."""
        unknown, node = [], cast(Node | None, self)
        while node is not None and node._above is None:
            unknown.append(node)
            node = node.parent
        for node in reversed(unknown):
            node._above = node.parent.head if node.parent else ()
        above = self._above or ()
        return above if len(above) == _HEAD else (*above, self)

    def __repr__(self) -> str:
        return f"<{self.kind.name} {self.path}>"

    @property
    def type_name(self) -> str:
        return type(self.value).__qualname__

    @property
    def described(self) -> str:
        name = type(self.value).__name__
        return f"{self.path} is {'an' if name[:1] in 'AEIOUaeiou' else 'a'} {name}"

    @property
    def is_iterator(self) -> bool:
        """Whether it is an iterator that neither a handler nor its attributes account for."""
        return defines(type(self.value), "__next__") and self.handler is None and self.kind is not Kind.SLOTS

    def give_up_after(self, error: Exception) -> None:
        self.give_up(f"and reading it raised {text_of(error):.200}")

    def give_up(self, reason: str) -> None:
        """Makes it opaque. A warning will say why, if the program can still read the value."""
        self.kind, self.reason = Kind.OPAQUE, reason
        self.handler = self.array = self.content = None
        self.slots, self.keys, self.links = {}, {}, {}
        self.is_large = self.is_deferred = False

    def has_lost(self, key: Key) -> bool:
        """Whether a place is no more. A scope's slots also lack the variables that are merely dead."""
        if self.kind is Kind.SCOPE:
            return self.value.module is not None and key[1] not in self.value.namespace
        return key not in self.slots

    def lineage(self) -> list[Node]:
        """The nodes on the path from this node's scope down to this node."""
        found = [self]
        while (parent := found[-1].parent) is not None:
            found.append(parent)
        return found[::-1]


class Inherited(Generic[T]):
    """Something that each node has from its parent, worked out once. Walking each lineage would take quadratic time.

    `step` is given a node and its parent's value, which is None for a scope.
    """

    def __init__(self, step: Callable[[Node, T | None], T | None]) -> None:
        self._step = step
        self._found: dict[Node | None, T | None] = {None: None}

    def of(self, node: Node) -> T | None:
        unknown, above = [], cast(Node | None, node)
        while above is not None and above not in self._found:
            unknown.append(above)
            above = above.parent
        for below in reversed(unknown):
            self._found[below] = self._step(below, self._found[below.parent])
        return self._found[node]


def reachable(first: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The `first` nodes, and all that `onward` leads to from them."""
    found = set(first)
    waiting = list(found)
    for node in waiting:
        for child in onward(node):
            if child not in found:
                found.add(child)
                waiting.append(child)
    return found
