"""Gives everything in reach one verdict at a save, and says why what is lost is lost."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import takewhile
from types import GeneratorType
from typing import Any

import numpy as np

from resumable._consent import Concern, Lasts, Line
from resumable._cpython.looking import is_a, text_of
from resumable._files.hearing.unseen import RECIPE
from resumable._plugins import ask
from resumable._protocols import Adapter, Role
from resumable._state.base import slots
from resumable._state.base.nodes import Inherited, Kind, Node, reachable
from resumable._state.base.scopes import HELD
from resumable._state.builtin import files
from resumable._state.changes.losses import Loss
from resumable._state.changes.traced import stale_reads
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.tree import Encoder, is_atom, tree_digest
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.capture import Captured

_WRAP = "Hold it in an object whose state_dict and load_state_dict look after it"
_FROM_A_CLASS = "Use resumable.cycle(data) in its place"
_INDICES = re.compile(r"\[\d+\]|<\d+>|\{\d+\}")


class Verdict(enum.Enum):
    SAVED = "it will come back"
    UNCHANGED = "its content is what set-up code made"
    DEAD = "the code cannot read it again"
    IGNORED = "the user said so"
    HARMLESS = "no result depends on it"
    LOST = "it will not come back"


class Account:
    """The verdicts of one save.

    `replayed` holds the identities of the iterators that a replay brings back to their positions. `starts` pairs each
    state that a replay starts from with the iterators that need not be saved in it. Its other losses count too.
    """

    def __init__(
        self, scan: Scan, tracker: Tracker, now: Captured, replayed: set[int], starts: list[tuple[Captured, set[int]]]
    ) -> None:
        self._tracker = tracker
        #: What the save itself finds in flight. What was so as an iteration began stays lost until that ends.
        self._in_flight = [loss for loss in now.losses if loss.is_in_flight]
        self._scan, self._now, self._replayed = scan, now, replayed
        self._losses: dict[Node, Loss] = {}
        self._iterators = Inherited[Node](lambda node, outer: outer or (node if node.is_iterator else None))
        self._only_logged = Inherited[bool](lambda node, outer: outer or ask(Adapter.is_only_logged, node.value))
        for captured, fed in [(now, replayed), *starts]:
            if captured.losses:
                self._add_losses(captured, self._readable if captured is now else _readable(scan, fed, captured))

    @cached_property
    def _readable(self) -> set[Node]:
        return _readable(self._scan, self._replayed, self._now)

    def _add_losses(self, captured: Captured, readable: Collection[Node]) -> None:
        """Only what the program may still read is a loss."""
        scopes = {node.value.name: node for node in self._scan.nodes if node.kind is Kind.SCOPE}
        for loss in captured.losses:
            value = loss.value()
            node = scopes.get(value) if type(value) is str else self._scan.node(value)
            if node is None or node not in readable:
                continue
            if not (loss.place and _is_quiet(self._scan, node, loss.place, captured)):
                self._losses.setdefault(node, loss)

    def verdict(self, node: Node) -> Verdict:
        if node in self._losses:
            return Verdict.LOST
        if node.kind is Kind.HARMLESS:
            return Verdict.HARMLESS
        if node.owner is not None or id(node.value) in self._now.names:
            return Verdict.SAVED
        return Verdict.UNCHANGED if node in self._readable else Verdict.DEAD

    def verdicts(self) -> dict[str, Verdict]:
        """The verdict of everything in reach, by path."""
        found = {node.path: self.verdict(node) for node in self._scan.nodes if node.kind is not Kind.SCOPE}
        return found | dict.fromkeys(self._scan.dead, Verdict.DEAD) | dict.fromkeys(self._scan.ignored, Verdict.IGNORED)

    def lost(self) -> list[Concern]:
        """One for each cause. Its `ignore=` covers all that have that cause, such as the items of one list."""
        alike: dict[str, list[tuple[Node, str]]] = {}
        for node in self._losses:
            concern = self._explain(node)
            alike.setdefault(concern.cause, []).append((node, concern.path))
        return [self._explain(found[0][0], _common_path([path for _, path in found])) for found in alike.values()]

    def _explain(self, node: Node, wider_path: str | None = None) -> Concern:
        loss = self._losses[node]
        reason, remedy, page, culprit = loss.reason, loss.remedy or _WRAP, loss.page, node
        iterator = self._iterators.of(node)
        if iterator is not None and node.kind in (Kind.OPAQUE, Kind.SEALED):
            culprit, page, remedy = iterator, "live-iterator", _FROM_A_CLASS
            reason = f"{iterator.path} is a live iterator, whose position cannot be saved"
            if node is not iterator or type(node.value) is GeneratorType:
                reason += f": {loss.reason}"
        if files.is_open_for_writing(culprit.value) and node.kind in (Kind.OPAQUE, Kind.SEALED):
            reason, remedy, page = f"{culprit.path} is a file that is held open for writing", RECIPE, "files"
        path = _ignorable(node, loss.place) if loss.place else _ignorable(culprit)
        if page == "shared-memory" and node.owner is not None:  # its owner's load would still write to that memory
            path = _ignorable(node.owner[0])
        cause, is_exact = _INDICES.sub("", path), wider_path in (None, path)
        what = "it" if is_exact and (path == culprit.path or loss.place) else f"anything in {wider_path or path}"
        path = wider_path or path
        message = (
            f"{reason}. A resume will not bring it back. {remedy}; or, if no result depends on {what}, "
            f"pass ignore=[{path!r}]."
        )
        lasts = Lasts.A_WHILE if any(loss is it for it in self._in_flight) else self._lifetime(culprit)
        touches_results = not self._only_logged.of(node)
        return Concern(cause, message, _line(node), page, path, lasts, touches_results)

    def _lifetime(self, node: Node) -> Lasts:
        return Lasts.FOR_GOOD if self._tracker.is_old(node.value) else Lasts.A_PASS

    def concerns(self) -> Iterator[Concern]:
        """What is lost, and what will come back but not behave the same."""
        yield from self.lost()
        for node in self._scan.nodes:
            if node.owner is None or not (node.handler is None or _is_spoken_for(node, node.owner[0])):
                yield from self._own_concerns(node)
        yield from self._shared_with_threads()

    def _own_concerns(self, node: Node) -> Iterator[Concern]:
        subject = node.handler or (node.array if node.kind is Kind.ARRAY else None)
        reasons = subject.concerns() if subject else []
        if reasons and not node.handler and node not in self._readable:
            return
        if _is_keyed_by_id(node, self._scan) and node in self._readable and node in self._leading_to_saved:
            reasons = ["it is keyed by id(), which differs in every process. Key it by the object or its name."]
        role = node.handler.role if node.handler else None
        page = "data-order" if role is Role.DATA else "will-differ"
        for reason in reasons:
            cause, message = f"{_INDICES.sub('', node.path)}: {reason}", f"{node.path}: {reason}"
            lasts = self._lifetime(node)
            if lasts is Lasts.A_PASS and node.kind is Kind.ARRAY:  # as is a graph that a later step will backpropagate
                lasts = Lasts.A_WHILE
            yield Concern(cause, message, _line(node), page, node.path, lasts, touches_results=role is not Role.LOG)

    @cached_property
    def _leading_to_saved(self) -> set[Node]:
        """What the checkpoint holds, and all through which it names that. Set-up code makes the rest again."""
        saved = (node for node in self._scan.nodes if id(node.value) in self._now.names)
        return reachable(saved, lambda node: filter(None, [node.parent]))

    def _shared_with_threads(self) -> Iterator[Concern]:
        for thread, value in self._scan.reach.held_by_threads():
            shared = self._scan.node(value)
            if shared is not None and shared.handler is None and self.verdict(shared) is Verdict.SAVED:
                message = (
                    f"{shared.path} is shared with the thread {thread!r}, so a save may catch it at any point of that "
                    f"thread's work. Change it in the loop instead; or, if no result depends on it, pass "
                    f"ignore=[{_ignorable(shared)!r}]."
                )
                cause, lasts = f"{shared.path} in a thread", self._lifetime(shared)
                yield Concern(cause, message, _line(shared), "shared-with-thread", _ignorable(shared), lasts)


def _is_spoken_for(node: Node, owner: Node) -> bool:
    """As a layer is by its model."""
    handler = owner.handler
    return handler is not None and handler.answers_for_parts and type(node.handler) is type(handler)


def _common_path(paths: list[str]) -> str:
    """Of paths that differ only in their indices."""
    first, last = min(paths), max(paths)
    common = "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last)))
    return common if common == first else common[: common.rfind("[")]


def _ignorable(node: Node, place: slots.Key | None = None) -> str:
    """The nearest path that `ignore=` can name. What is in a tuple, a set or a table has no place of its own."""
    while place is None or place[0] == "nth":
        if node.parent is None:
            return node.path
        node, place = node.parent, node.place
    return slots.join(node.path, place)


def _readable(scan: Scan, replayed: Collection[int], captured: Captured) -> set[Node]:
    """The nodes that the program can still read, except through what a replay, a handler or `ignore` takes care of."""
    quiet = {*replayed, *map(id, scan.ignored.values())}

    def onward(node: Node) -> Iterator[Node]:
        held = [it for key, it in node.slots.items() if not (is_atom(it) or _is_quiet(scan, node, key, captured))]
        return (child for child in scan.children([*held, *node.links.values()]) if id(child.value) not in quiet)

    return reachable((node for node in scan.nodes if node.kind is Kind.SCOPE and node.value.name != HELD), onward)


def _is_quiet(scan: Scan, node: Node, place: slots.Key, captured: Captured) -> bool:
    if node.kind is Kind.SCOPE:
        return scan.reach.is_idle(node.value, place[1])
    return node.handler is not None and id(node.value) not in captured.by_attributes and node.handler.covers(place[1])


def _line(node: Node) -> Line | None:
    """Where the variable that leads to the node is set."""
    scope, *rest = node.head
    return scope.value.line(rest[0].place[1]) if rest and rest[0].place and scope.kind is Kind.SCOPE else None


def _is_keyed_by_id(node: Node, scan: Scan) -> bool:
    if node.kind not in (Kind.SLOTS, Kind.WHOLE, Kind.TABLE) or not is_a(node.value, dict):
        return False
    key = next(iter(slots.first_pairs(node.value, 1)[0]), None)
    if type(key) is not int or key < 1 << 32:
        return False
    if key < 1 << 63 and scan.members.now.find(np.array([key]))[0]:
        return True
    return any(id(part) == key for _, _, part in scan.parts()) or any(id(it.value) == key for it in scan.nodes)


def stale_traces(scan: Scan, tracker: Tracker) -> Iterator[Concern]:
    for node, path in stale_reads(scan, tracker):
        message = (
            f"{node.path} is compiled, and goes on with the {path} that its first call saw, though the loops have "
            f"changed it. A resume would compile it with the new one. Pass {path} to it as an argument."
        )
        yield Concern(f"{path} in {node.path}", message, _line(node), "compiled-function")


class LateModules:
    """The user's modules that came into reach only inside the loops. A resume cannot restore their globals."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}

    def concerns(self, scan: Scan, tracker: Tracker) -> Iterator[Concern]:
        late = [it for it in scan.nodes if it.kind is Kind.SCOPE and it.value.module and tracker.known(it) is None]
        assigned = scan.reach.assigned_names() if late else set()
        for node in late:
            for key, value in node.slots.items():
                path = slots.join(node.path, key)
                if callable(value) or scan.reach.is_idle(node.value, key[1]) or tracker.is_old(value):
                    continue
                digest = _digest(value)
                if key[1] in assigned or self._first.setdefault(path, digest) != digest:
                    module = node.value.module
                    message = (
                        f"{path} changes, but {module} was first imported inside the loops. A resume will not bring "
                        f"it back. Put `import {module}` at the top of the script; or, if no result depends on it, "
                        f"pass ignore=[{path!r}]."
                    )
                    yield Concern(path, message, None, "made-in-loops", path)


def _digest(value: Any) -> str:
    try:
        return tree_digest(Encoder().encode(value))
    except Exception as error:  # it cannot be encoded, so the error's text serves as its digest
        return text_of(error, str)
