"""Gives a checkpoint the names that the user says the program now has: of variables, keys, functions and loops."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, TypeVar

from msgspec.structs import replace

from resumable._cpython.bytecode import nested_code
from resumable._records import (
    EarlierLoop,
    LoopRecord,
    ObjectRecord,
    Place,
    RankRecord,
    Record,
    SavedState,
    ScopeRecord,
    Tree,
    set_fields,
)
from resumable._state.base import slots

SetUp = TypeVar("SetUp", RankRecord, EarlierLoop)
_LAST_STEP = re.compile(r"""(.*?)(?:\[('[^']*'|"[^"]*"|-?\d+)\]|([.:]?)([^.:\[\]]+))""")
_ITERATOR = "the iterator of "


def with_names(record: RankRecord, renamed: Iterable[tuple[str, str]]) -> RankRecord:
    """A renaming that was in effect at the save has been done, so it may stay in the script."""
    for old, new in renamed:
        if (old, new) not in record.renamed:
            record = _Renaming(old, new).record(record)
    return record


def in_each_function(
    record: RankRecord, renamed: Iterable[tuple[str, str]], code: Iterable[CodeType]
) -> list[tuple[str, str]]:
    """A name without a function means that variable in each function that no longer has it."""
    variables: defaultdict[str, set[str]] = defaultdict(set)
    for inner in (inner for outer in code for inner in nested_code(outer)):
        variables[inner.co_name] |= {*inner.co_varnames, *inner.co_cellvars}
    labels = {node.path.partition(":")[0] for node in record.now.nodes if ":" in node.path}
    labels |= {node.path for node in record.now.nodes if isinstance(node, ScopeRecord) and node.path}
    found = []
    for old, new in (pair for pair in renamed if pair not in record.renamed and ":" not in pair[0]):
        variable, stays = (re.split(r"[.\[]", path)[0] for path in (old, new))
        lacking = (label for label in sorted(labels) if variable == stays or variable not in variables[label])
        found += [(f"{label}:{old}", new if ":" in new else f"{label}:{new}") for label in lacking]
    return found


def _split(path: str) -> tuple[str, Any]:
    """The path of a place's holder, and its name or key there."""
    found = _LAST_STEP.fullmatch(path)
    if found is None:
        return path, None
    return found[1], found[4] if found[2] is None else ast.literal_eval(found[2])


class _Renaming:
    def __init__(self, old: str, new: str) -> None:
        label, colon, _ = old.rpartition(":")
        new = new if ":" in new else label + colon + new
        self._old, self._new = old, new
        (self._old_holder, self._old_key), (self._new_holder, self._new_key) = _split(old), _split(new)

    def path(self, text: str) -> str:
        if text == f"<locals of {self._old}>":
            return f"<locals of {self._new}>"
        if text.startswith(_ITERATOR):
            key, rest = re.split(r"(?=[.\[<])|$", text.removeprefix(_ITERATOR), maxsplit=1)
            return _ITERATOR + self._loop(key) + rest
        return _with_start(text, self._old, self._new)

    def _loop(self, key: str) -> str:
        old, new = (name.rpartition("/")[2] for name in (self._old, self._new))
        return "/".join(new if name == old else name for name in key.split("/"))

    def record(self, record: RankRecord) -> RankRecord:
        files = record.files
        if files is not None:
            files = replace(files, pasts=[replace(past, key=self._loop(past.key)) for past in files.pasts])
        return replace(
            self._set_up(record),
            now=self._state(record.now, is_past=False),
            loops=list(map(self._open_loop, record.loops)),
            history={
                self._loop(key): replace(loop, data=loop.data and self.path(loop.data))
                for key, loop in record.history.items()
            },
            earlier=list(map(self._earlier, record.earlier)),
            started_with=list(map(self.path, record.started_with)),
            accumulators=list(map(self.path, record.accumulators)),
            files=files,
        )

    def _set_up(self, record: SetUp) -> SetUp:
        return replace(
            record,
            settings={self.path(path): setting for path, setting in record.settings.items()},
            objects=list(map(self.path, record.objects)),
            orders={self.path(path): list(map(self.path, names)) for path, names in record.orders.items()},
        )

    def _earlier(self, loop: EarlierLoop) -> EarlierLoop:
        return replace(self._set_up(loop), key=self._loop(loop.key), end=self._state(loop.end, is_past=False))

    def _open_loop(self, loop: LoopRecord) -> LoopRecord:
        generators = [(self.path(path), state) for path, state in loop.opening.generators]
        return replace(
            loop,
            key=self._loop(loop.key),
            opening=replace(loop.opening, generators=generators),
            start=loop.start and self._state(loop.start, is_past=True),
            finished=[(self._loop(key), self._state(past, is_past=True)) for key, past in loop.finished],
            counts={self._loop(key): count for key, count in loop.counts.items()},
        )

    def _state(self, state: SavedState, is_past: bool) -> SavedState:
        moved: list[Tree] = []
        nodes = [self._node(node, moved) for node in state.nodes]
        if moved and not is_past:  # as the past begins, the function that has it now has not been called
            nodes = self._with_variable(nodes, moved[0])
        return replace(state, nodes=nodes, bars={self.path(path): bar for path, bar in state.bars.items()})

    def _with_variable(self, nodes: list[Any], value: Tree) -> list[Any]:
        label = self._new_holder
        name = f"<locals of {label}>" if label else "<locals>"
        scopes = (it for it in nodes if isinstance(it, ScopeRecord) and it.name == name)
        scope = next(scopes, ScopeRecord(name, label, "Locals", old=False))
        filled = replace(scope, slots=[*scope.slots, (("name", self._new_key), value)])
        return [*(it for it in nodes if it is not scope), filled]

    def _node(self, node: Record, moved: list[Tree]) -> Any:
        node = replace(node, **{name: self._references(tree) for name, tree in set_fields(node).items()})
        if isinstance(node, ScopeRecord) and self._old_holder != self._new_holder:
            moved += [tree for place, tree in node.slots if self._is_it(node, place)]
            node.slots = [(place, tree) for place, tree in node.slots if not self._is_it(node, place)]
        node.slots = [(self._place(node, place), tree) for place, tree in node.slots]
        node.keys = node.keys and [self._place(node, place) for place in node.keys]
        node.gone = [self._place(node, place) for place in node.gone]
        node.order = [self._place(node, place) for place in node.order]
        node.had = [self._place(node, ("attr", name))[1] for name in node.had]
        if isinstance(node, ObjectRecord):
            node.aliases = list(map(self.path, node.aliases))
            node.state = self._members(node)
        return replace(
            node, name=self.path(node.name), path=self.path(node.path), like=node.like and self.path(node.like)
        )

    def _is_it(self, holder: Record, place: Place) -> bool:
        return type(place[1]) in slots.SCALARS and slots.join(holder.path, place) == self._old

    def _place(self, holder: Record, place: Place) -> Place:
        if self._is_it(holder, place):
            return place[0], self._new_key
        is_an_iterator = type(place[1]) is str and place[1].startswith(_ITERATOR)
        return (place[0], self.path(place[1])) if is_an_iterator else place

    def _references(self, tree: Tree) -> Tree:
        if type(tree) is dict and type(tree.get("ref")) is str:
            return tree | {"ref": self.path(tree["ref"])}
        return _each(tree, self._references)

    def _members(self, node: ObjectRecord) -> Tree:
        """A model's state names each layer's weights by their paths inside it."""
        prefix = f"{node.path}."
        if not (self._old.startswith(prefix) and self._new.startswith(prefix)):
            return node.state
        old, new = self._old.removeprefix(prefix), self._new.removeprefix(prefix)

        def rename(tree: Tree) -> Tree:
            return _with_start(tree, old, new) if type(tree) is str else _each(tree, rename)

        return rename(node.state)


def _with_start(path: str, old: str, new: str) -> str:
    is_below = path.startswith(old) and path[len(old) : len(old) + 1] in ("", *".[:<'")
    return new + path[len(old) :] if is_below else path


def _each(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    if type(tree) is dict:
        return {key: change(item) for key, item in tree.items()}
    return type(tree)(map(change, tree)) if type(tree) in (list, tuple) else tree
