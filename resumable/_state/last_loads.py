"""Loads the rebuilders, as a hand-written resume would, and warns if that does not bring back what was saved.

A value that differs afterwards may be one that the class forgets, or one that it rewinds on purpose. Nothing tells
the two apart. So the load's value stays, and the user is told.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from resumable._errors import Unstorable, warn
from resumable._plugins import ask
from resumable._protocols import Handler, Role
from resumable._state import slots
from resumable._state.files import InputFile
from resumable._state.graph import Scan
from resumable._state.ignoring import Ignored
from resumable._state.python import StatefulHandler, carried_attributes
from resumable._state.records import Record
from resumable._state.tracker import Tracker
from resumable._state.tree import Encoder, is_atom, tree_digest

_MISSING = "\0missing"


def note_first_positions(records: Collection[Record], tracker: Tracker, scan: Scan) -> None:
    """Keeps the set-up state of the random generators and files that a rebuilder may skip through."""
    for record in records:
        known = tracker.find(record.name) if record.old and record.shared is not None else None
        handler = node.handler if known and (node := scan.node(known.value())) else None
        if handler is None or id(handler.target) in tracker.first_positions:
            continue
        if handler.role is Role.GENERATOR or isinstance(handler, InputFile):
            tracker.first_positions[id(handler.target)] = handler, handler.state()


@dataclass
class _Private:
    """A saved value that only a rebuilder leads to. It is found by its way from there, since a load may replace it."""

    path: str
    rebuilder: Any
    way: tuple[slots.Key, ...]

    def read(self) -> Any:
        value = self.rebuilder
        for key in self.way:
            value = slots.read_any(value).get(key, _MISSING)
        return value


class LastLoads:
    """Made once all that was saved is in place. `records` has the record of each restored value, by identity."""

    def __init__(
        self,
        rebuilders: list[tuple[Record, Handler]],
        records: dict[int, Record],
        tracker: Tracker,
        scan: Scan,
        ignore: Ignored,
    ) -> None:
        self._rebuilders = sorted(rebuilders, key=lambda entry: entry[0].turn or 0)
        self._records, self._tracker, self._scan, self._ignore = records, tracker, scan, ignore
        #: Models and optimizers need no check, since they are loaded again.
        self._weights: list[tuple[_Private, Record, Any]] = []
        seen: set[str] = set()
        found = (
            it for record, handler in rebuilders for it in self._find(record, _Private("", handler.target, ()), seen)
        )
        self._saved = [(it, digest) for it in found if (digest := self._digest(it.read())) is not None]

    def _find(self, record: Record, holder: _Private, seen: set[str]) -> Iterator[_Private]:
        seen.add(record.name)
        places = [place for place, _ in record.slots if place not in (record.shared or ())]
        known = self._tracker.find(record.name)
        for key, value in slots.read_any(holder.read()).items():
            found = _Private(slots.join(record.path, key), holder.rebuilder, (*holder.way, key))
            if key not in places or self._ignore.matches(found.path):
                continue
            if (inner := self._records.get(id(value))) is None:
                # Nothing is lost if it is as set up. A load that leaves work pending changes such a value.
                if not (self._tracker.is_old(value) or (is_atom(value) and known and known.had(key, value))):
                    yield found
            elif inner.shared is not None and inner.name not in seen:
                handler = _own_handler(value)
                has_weights = handler is not None and handler.role <= Role.OPTIMIZER and inner.state is not None
                self._weights += [(found, inner, value)] if has_weights else []
                is_whole = not has_weights and (inner.whole, inner.table, handler) != (None, None, None)
                yield from [found] if is_whole else self._find(inner, found, seen)

    def _digest(self, value: Any) -> str | None:
        handler, seen = _own_handler(value), dict[int, tuple[int, Any]]()

        def reference(item: Any) -> Any:
            """Each object is read once, however many hold it."""
            if id(item) in seen:
                return {"ref": seen[id(item)][0]}
            if not (is_atom(item) or isinstance(item, tuple | type)):
                seen[id(item)] = len(seen), item
            return None

        encoder = Encoder(reference=reference, catalog=self._tracker.catalog)
        try:
            return tree_digest(encoder.encode(handler.state() if handler else value))
        except Unstorable:  # as is what the load is there to rebuild
            return None

    def run(self, load: Callable[[Record, Handler], None]) -> None:
        """A load may skip forward from where things stand. So its positions go back first, or it would skip too far."""
        for private, _ in self._saved:
            if (first := self._tracker.first_positions.get(id(private.read()))) is not None:
                first[0].load(first[1])
        for record, handler in self._rebuilders:
            node = self._scan.node(handler.target)
            for (_, name), before in node.slots.items() if node else ():
                if is_atom(before) and name in carried_attributes(type(handler.target)):
                    handler.set_attribute(name, before)
            load(record, handler)

    def new_weights(self) -> list[tuple[Record, Handler]]:
        """The models and optimizers that the loads have made anew, each with the record of the one it replaces."""
        now = ((record, old, private.read()) for private, record, old in self._weights)
        return [(record, ask("handler", new)) for record, old, new in now if new is not old and type(new) is type(old)]

    def check(self) -> None:
        if [record for record, handler in self._rebuilders if not self._mirrors(record, handler)]:
            return
        changed = [it.path for it, digest in self._saved if self._digest(it.read()) not in (digest, None)]
        if changed:
            warn(
                f"after load_state_dict, {', '.join(changed)} is not as it was saved. That call has the last word, as "
                "it rebuilds something that cannot be saved. Put the value in the state_dict; or, if the load changes "
                f"it on purpose, pass ignore={changed!r}.",
                page="cannot-save",
            )

    def _mirrors(self, record: Record, handler: Handler) -> bool:
        """Whether the object gives back the state that it was given. Warns if not."""
        try:
            if tree_digest(Encoder(catalog=self._tracker.catalog).encode(handler.state())) == tree_digest(record.state):
                return True
            fault = "differs from the saved one"
        except Exception as error:
            fault = f"raises {error!r:.200}"
        warn(
            f"{record.path} holds something that only its load_state_dict brings back, but after that call its "
            f"state_dict {fault}. Make the two methods mirror each other.",
            page="cannot-save",
        )
        return False


def _own_handler(value: Any) -> Handler | None:
    """An adapter's handler. An object with no more than a `state_dict` is compared by its attributes."""
    handler = None if is_atom(value) else ask("handler", value)
    return None if type(handler) is StatefulHandler else handler
