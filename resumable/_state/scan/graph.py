"""Walks from a program's variables to everything they reach."""

from __future__ import annotations

import io
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import xxhash

from resumable._arrays import LiveArray
from resumable._cpython.looking import is_a, is_orderly
from resumable._cpython.user_code import is_user_module
from resumable._credentials.known import hide, to_hash
from resumable._plugins import ask, live_array
from resumable._protocols import Adapter, Handler, Role
from resumable._state.base import maps, slots
from resumable._state.base.batches import identities
from resumable._state.base.ignoring import Ignored, ends_in
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.scopes import GIVEN, LoopIterators, Reach, Scope, Variable
from resumable._state.base.slots import Key
from resumable._state.base.thresholds import LONGEST_PATH, MAX_DEPTH
from resumable._state.codec import state_dicts
from resumable._state.codec.tree import IMMUTABLE, is_atom
from resumable._state.iterators import bars, live
from resumable._state.scan import reading
from resumable._state.scan.bulk import is_bulky
from resumable._state.scan.members import Members, Numbering
from resumable._state.scan.reading import Defers
from resumable._state.scan.resizing import resized_arrays
from resumable._state.scan.tables import Table

#: A path, the value there, and the node and the place that hold it.
_Visit = tuple[str, Any, Node | None, Key | None]
#: An object, the key of a part in its state, and that part.
_Claim = tuple[Node, str, Any]
_SETS = (set, frozenset)
_CONTAINERS = frozenset(reading.CONTAINERS)
_PROXIES = frozenset(weakref.ProxyTypes)
_NEVER_HANDLED = _CONTAINERS | _PROXIES


class EarlierScans:
    """What earlier scans have learnt. This base class knows nothing, which suits the first scan."""

    def __init__(self) -> None:
        #: By identity: the values that have names, and the numbers of the table members from before the loops.
        self.named: dict[int, Any] = {}
        self.members: Numbering | None = None
        #: The identities of values that turned out to be large only once they had been read.
        self.large: set[int] = set()

    def is_old(self, value: Any) -> bool:
        """Whether `value` is from before the loops."""
        return True


class Scan:
    """The nodes that some scopes reach, each under its shortest path.

    A variable that cannot be read again is left out, unless its value is from before the loops: that may be
    held elsewhere too. A large value is left unread if `defers` says so. A `full` scan is one for a save.
    An `itemized` scan counts only long containers as large, and not bulky ones, as format 1 did. `last` gives one
    more scope once all else has been found, so that nothing which the others reach is named after it. The same
    holds for the iterators of the `loops`.
    """

    def __init__(
        self,
        given: list[Scope],
        reach: Reach | None = None,
        ignore: Ignored | None = None,
        earlier: EarlierScans | None = None,
        defers: Defers = lambda node: True,
        full: bool = False,
        itemized: bool = False,
        last: Callable[[Scan], Scope] | None = None,
        loops: LoopIterators | None = None,
    ) -> None:
        maps.look_anew()
        self.is_full, self._is_itemized = full, itemized
        self.nodes: list[Node] = []
        self.reach = reach or Reach()
        #: Every path that the scan took, the longer ways to a node too.
        self.paths: dict[str, Node] = {}
        self.ignored: dict[str, Any] = {}
        self.dead: list[str] = []
        self.ignore, self._earlier, self._defers = ignore or Ignored(), earlier or EarlierScans(), defers
        self._by_id: dict[int, Node] = {}
        self._objects: list[Node] = []
        self._scopes: dict[Scope, Node] = {}
        self._parts: dict[int, _Claim] = {}
        #: By identity, the tensors of large models. Nearly all will be visited, and are quicker to look at together.
        self._arrays: dict[int, LiveArray] = {}
        self._waiting: deque[_Visit] = deque()
        self._in_sets: list[_Visit] = []
        self._tables: list[Node] = []
        self._stand_ins: dict[int, reading.ValueWithAnOddMetaclass] = {}
        self._asked: set[Node] = set()
        self._loops = loops
        self._is_users = cache(is_user_module)
        self.members = Members(self._earlier.members, self._by_id, self._earlier.named)
        self._ignored_variables = self.ignore.pin([*given, *self.reach.scopes])
        for scope in given:
            self._scope(scope)
            self._drain()
        for scope in self.reach.scopes:
            self._scope(scope)
        for code, namespace in self.reach.running:
            self._take(self.reach.follow(code, namespace))
        self._drain()
        self._finish()
        if loops is not None:
            self._scope(loops)
            self._finish()
        if last is not None and self.reach.running:
            count = len(self.nodes)
            self._scope(last(self))
            self._finish()
            for node in self.nodes[count:]:
                node.is_bystander = True
        for scope in self.reach.scopes:  # a scope needs a node even if it has no variable yet
            self._scope(scope)
        for node in self.nodes:
            if type(node.value) is types.GeneratorType and node.content:
                bars.forget_unreached_loop(node.content[1], self.node)
        for node in resized_arrays(self.nodes, (code for code, _ in self.reach.code)):
            self._swap_for_a_copy(node)

    def node(self, value: Any) -> Node | None:
        return self._by_id.get(id(value))

    def array(self, value: Any) -> LiveArray | None:
        node = self._by_id.get(identity := id(value))
        return (self._arrays.get(identity) or live_array(value)) if node is None else node.array

    def scopes(self) -> dict[str, Scope]:
        return {node.value.name: node.value for node in self.nodes if node.kind is Kind.SCOPE}

    def objects(self) -> Iterator[tuple[Node, Handler]]:
        """The nodes that have a handler, except those that another object's state covers."""
        return ((node, node.handler) for node in self._objects if node.owner is None and node.handler is not None)

    def parts(self) -> Iterable[_Claim]:
        """What the objects' states cover: the owner, the key and the value."""
        return self._parts.values()

    def children(self, values: Iterable[Any], depth: int = 0) -> Iterator[Node]:
        """The nodes among `values`, and inside those that are tuples."""
        for value in values:
            if (node := self._by_id.get(id(value))) is not None:
                yield node
            elif depth < MAX_DEPTH and reading.is_inline(value):
                yield from self.children(slots.items(value), depth + 1)

    def _scope(self, scope: Scope) -> Node:
        if scope not in self._scopes:
            node = self._scopes[scope] = Node(scope.label, scope, Kind.SCOPE, is_given=scope.name == GIVEN)
            self.nodes.append(node)
            self._take(Variable(scope, name, value) for name, value in scope.read().items())
        return self._scopes[scope]

    def _take(self, variables: Iterable[Variable]) -> None:
        """Adds variables to their scopes, but for new ones that the code cannot read again."""
        for scope, name, value in variables:
            value = self._or_stand_in(value)
            node, key = self._scope(scope), ("name", name)
            if name in scope.dead and not self._earlier.is_old(value):
                # A script's last `loss` is dead, but the user expects to find it in the checkpoint.
                is_result = scope.module is not None and type(value) in (int, float, bool)
                # Another object, such as a CSV writer, may still use it.
                is_open_file = _is_open_file(value)
                if not (is_result or is_open_file):
                    self.dead.append(slots.join(node.path, key))
                    continue
            if key not in node.slots:
                self._add_slots(node, {key: value})

    def _add_slots(self, node: Node, found: dict[Key, Any]) -> None:
        may_be_ignored = self.ignore.may_match if self.ignore else None
        for key, value in found.items():
            value = self._or_stand_in(value)
            is_plain = type(value) in IMMUTABLE
            if is_plain and may_be_ignored is None:
                node.slots[key] = value
                continue
            if not is_plain and _is_dead_proxy(value):
                value = slots.DEAD_PROXY
            path = slots.join(node.path, key)
            if may_be_ignored and may_be_ignored(path) and not self._admits(path, value, key[0] == "cell"):
                continue
            node.slots[key] = value
            if not is_plain:
                self._waiting.append((path, value, node, key))

    def _or_stand_in(self, value: Any) -> Any:
        """Nothing after the scan need then take care of a value whose very class cannot be looked up in a table."""
        if is_orderly(value):
            return value
        return self._stand_ins.setdefault(id(value), reading.ValueWithAnOddMetaclass())

    def _admits(self, path: str, value: Any, is_cell: bool = False) -> bool:
        if self.ignore and (self.ignore.matches(path) or self._is_handed_on(path, value, is_cell)):
            self.ignored[path] = value
            return False
        return True

    def _is_handed_on(self, path: str, value: Any, is_cell: bool) -> bool:
        """Whether this is an ignored variable in a closure, or its very object elsewhere under the same name."""
        if is_atom(value) and not is_cell:
            return False
        return any(value is ignored and ends_in(path, name) for name, ignored in self._ignored_variables.items())

    def _drain(self) -> None:
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _visit(self, path: str, value: Any, parent: Node | None, place: Key | None, depth: int = 0) -> None:
        identity = id(value)
        node = self._by_id.get(identity)
        if node is None and identity not in self._arrays:
            if not is_orderly(value):
                self._visit(path, self._or_stand_in(value), parent, place, depth)
                return
            if is_atom(value) or _is_dead_proxy(value):
                return
            if depth < MAX_DEPTH and reading.is_inline(value):
                for position, item in enumerate(slots.items(value)):
                    self._visit(f"{path}[{position}]", item, parent, place, depth + 1)
                return
        if len(path) > LONGEST_PATH and len(hidden := hide(path)) > LONGEST_PATH:
            path = f"{hidden[:60]}...{xxhash.xxh3_64_hexdigest(to_hash(path))}"
        if node is None:
            node = self._add(Node(path, value, parent=parent, place=place), identity)
        else:
            node.holders += 1
        self.paths.setdefault(path, node)
        if node.handler is None:
            return
        is_inside_owner = parent is not None and parent.handler is not None and node.identity in self._parts
        if not is_inside_owner:
            if not node.aliases:
                node.owner = None
                self._claim_parts(node, node.handler)
            node.aliases.append(path)

    def _add(self, node: Node, identity: int) -> Node:
        value, parent = node.value, node.parent
        if parent is not None:
            node.is_given = parent.is_given and parent.kind is not Kind.OBJECT and node.place is not None
            node.is_unnamed = parent.is_unnamed or (is_a(parent.value, _SETS) and not callable(value))
        node.is_large, claim = identity in self._earlier.large, self._parts.get(identity)
        try:
            array = self._arrays.get(identity)
            handler = None if array or type(value) in _NEVER_HANDLED else ask(Adapter.handler, value)
            if handler is not None:
                return self._add_object(node, handler)
            if claim is not None:
                self._make_part(node, claim, array or live_array(value))
            elif self._is_read_again(value):
                node.reason = "which a resume reads again"
            else:
                node.is_bulky = self._is_bulky(node)
                reading.read(node, self._defers)
        except Exception as error:
            node.give_up_after(error)
        self._enter(node, identity)
        return node

    def _is_read_again(self, value: Any) -> bool:
        if self._loops is None or not live.is_live(value) or not self._loops.is_read_again(value):
            return False
        return ask(Adapter.reduce, value) is None

    def _is_bulky(self, node: Node) -> bool:
        if self._is_itemized or not is_bulky(node.value, self.ignore.names):
            return False
        return not any(name.startswith(f"{node.path}[") for name in self.ignore.names)

    def _add_object(self, node: Node, handler: Handler) -> Node:
        value, identity = node.value, id(handler.target)
        if (seen := self._by_id.get(identity)) is not None:
            node = seen
        else:
            node.slots = {("attr", name): item for name, item in handler.attributes().items()}
            node.value, node.kind, node.handler = handler.target, Kind.OBJECT, handler
            if (claim := self._parts.get(identity)) is not None:
                node.owner = claim[:2]
            self._objects.append(node)
            self._enter(node, identity)
        if value is not handler.target:
            node.wrapper, node.handler, self._by_id[id(value)] = value, handler, node
        return node

    def _enter(self, node: Node, identity: int) -> None:
        """Go on to what the node holds."""
        self.nodes.append(node)
        node.identity, self._by_id[identity] = identity, node
        if identity in self._arrays and not node.slots:
            return
        try:
            self._follow(node)
        except Exception as error:
            node.give_up_after(error)

    def _follow_code(self, node: Node) -> None:
        """One of the user's functions or modules brings the globals that it names into reach."""
        value = node.value
        if type(value) is types.FunctionType and node.kind is Kind.SLOTS:
            if is_user_module(value.__globals__.get("__name__")):
                self._take(self.reach.follow(value.__code__, value.__globals__))
        elif node.kind is Kind.CODE and is_a(value, types.ModuleType) and is_user_module(value.__name__):
            self._take(self.reach.open(value))

    def _follow(self, node: Node) -> None:
        value, found = node.value, node.slots
        if found:
            node.slots = {}
            self._add_slots(node, found)
        if node.keys or node.links:
            self._follow_links(node)
        if node.kind is Kind.TABLE:
            self._tables.append(node)
        self._follow_code(node)
        if node.kind is Kind.SLOTS and is_a(value, type):
            for base in value.__bases__:
                self._link_class(node, base)
        elif type(value) not in _CONTAINERS:
            self._link_class(node, type(value))

    def _follow_links(self, node: Node) -> None:
        node.links |= {f"{node.path}.keys()[{position}]": key for position, key in node.keys.items()}
        node.links = {path: item for path, item in node.links.items() if self._admits(path, item)}
        queue = self._in_sets if is_a(node.value, _SETS) else self._waiting
        queue.extend((path, item, node, None) for path, item in node.links.items())

    def _link_class(self, node: Node, cls: type) -> None:
        if self.reach.scopes and self._is_users(str(cls.__module__)) and self._admits(cls.__qualname__, cls):
            node.links[cls.__qualname__] = cls
            self._waiting.append((cls.__qualname__, cls, node, None))

    def _claim_parts(self, owner: Node, handler: Handler) -> None:
        parts = handler.parts()
        if handler.role is Role.WEIGHTS:
            self._arrays |= state_dicts.arrays_among(parts.values())
        for identity, (key, part) in zip(identities(list(parts.values())).tolist(), parts.items()):
            claim = self._parts.setdefault(identity, (owner, key, part))
            if identity in self._by_id and (node := self._by_id[identity]).handler is None:
                self._make_part(node, claim, live_array(part))

    def _make_part(self, node: Node, claim: _Claim, array: LiveArray | None) -> None:
        node.kind, node.owner, node.array = Kind.PART, claim[:2], array
        structure = array.structure() if array else {}
        if structure or node.slots:
            is_new = not node.identity
            places = ((("attr", name), it) for name, it in structure.items())
            node.slots = {key: it for key, it in places if is_new or key in node.slots}
        node.keys, node.is_large, node.is_deferred = {}, False, False

    def _finish(self) -> None:
        """Follows optimizers' parameters, tables and sets last, so that a value gets a plain path if it has one."""
        asked = self._asked
        while True:
            for node, handler in [pair for pair in self.objects() if pair[0] not in asked]:
                asked.add(node)
                for place, tensor in enumerate(handler.trained()):
                    self._waiting.append((f"{node.path}.params[{place}]", tensor, node, None))
            if not self._waiting and self._tables:
                # An old container first: a new one that holds the same objects then only refers to them.
                self._read_table(next((it for it in self._tables if self._earlier.is_old(it.value)), self._tables[0]))
            elif not self._waiting:
                self._waiting, self._in_sets = deque(self._in_sets), []
                if not self._waiting:
                    return
            self._drain()

    def _swap_for_a_copy(self, node: Node) -> None:
        """See `resizing.py`."""
        array, copy = node.value, node.value.copy("K")
        holders = self.nodes if node.holders > 1 or node.parent is None else [node.parent]
        places = [(holder, key) for holder in holders for key, it in holder.slots.items() if it is array]
        is_shared = len(places) < node.holders or any(_overlap(node, other) for other in self.nodes)
        for holder, key in places:
            holder.slots[key] = copy
        node.value, node.array, node.is_deferred = copy, live_array(copy), False
        node.identity, self._by_id[id(copy)] = id(copy), self._by_id.pop(id(array))
        if is_shared:
            node.give_up("which the code resizes in place, though a view or a tuple holds it too")

    def _read_table(self, node: Node) -> None:
        self._tables.remove(node)
        if node.kind is Kind.TABLE:
            try:
                node.content = Table(node, self.members)
            except Exception as error:
                node.give_up_after(error)
                return
            links = {path: item for path, item in node.content.loose.items() if self._admits(path, item)}
            node.links |= links
            self._waiting.extend((path, item, node, None) for path, item in links.items())


def _is_open_file(value: Any) -> bool:
    try:
        return is_a(value, io.IOBase) and not value.closed
    except Exception:  # as for a wrapper that has been detached, which nothing can write through
        return False


def _is_dead_proxy(value: Any) -> bool:
    return type(value) in _PROXIES and slots.proxied(value) is None


def _overlap(one: Node, other: Node) -> bool:
    if one is other or one.array is None or other.array is None:
        return False
    first, second = one.array.span(), other.array.span()
    return first is not None and second is not None and first.start < second.end and second.start < first.end
