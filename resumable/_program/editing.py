"""What a resume makes of the user's edits, and what it says of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from resumable._consent import refuse_inexact
from resumable._cpython.looking import is_a
from resumable._errors import listed, warn
from resumable._program.program import Program
from resumable._records import RankRecord, ScopeRecord, Settings
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.merging import Merger
from resumable._state.changes.settings import ATTRIBUTE, OBJECT, VALUE, Difference
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.fit import refusal
from resumable._state.snapshot.renaming import with_names
from resumable._state.snapshot.restore import write_place

_MOST_TOLD = 12
_CONFLICT = "Undo that change, or pass anew={} to go on from the new value. Consent keeps the saved one."


class Editing:
    """For one top-level loop. It is made as that begins, and finished once its state has been restored."""

    def __init__(
        self,
        program: Program,
        scan: Scan,
        saved: Settings,
        differences: list[Difference],
        is_edited: bool,
        anew: dict[Node, dict[str, int]],
    ) -> None:
        self._program, self._saved = program, saved
        self._merger = Merger(scan, differences, is_edited, program.ignore, anew)

    def finish(self, stretch: Callable[[int], int], tells: bool) -> list[str]:
        """Returns what to say has changed."""
        if not self._merger:
            return []
        merged = self._merger.apply(self._program.scan(), _write, stretch)
        if merged.conflicts:
            conflicts = "; ".join(change.plainly() for change in merged.conflicts[:_MOST_TOLD])
            cause = f"{conflicts}, but the checkpoint has a value of its own for that"
            refuse_inexact(
                cause, _CONFLICT.format([it.path for it in merged.conflicts[:_MOST_TOLD]]), page="setting-changed"
            )
        for change in merged.conflicts + merged.kept:
            self._program.settings[change.path] = self._saved[change.path]
        kept = [change for change in merged.kept if tells and change.kind != ATTRIBUTE]
        for change in [change for change in kept if change.kind != VALUE][:_MOST_TOLD]:
            warn(f"{change.plainly()} as the program sets it up, but the saved value holds", page="setting-changed")
        taken = sorted(merged.taken, key=lambda it: (not it[1], it[0].kind in (VALUE, OBJECT, ATTRIBUTE)))
        said = [outcome or change.plainly() for change, outcome in taken]
        said += [f"{change.plainly()} at set-up, but goes on as saved" for change in kept if change.kind == VALUE]
        return list(dict.fromkeys(said))


def _write(holder: Node, key: slots.Key, value: Any) -> None:
    write_place(holder.value, holder.handler, key, value)


def refuse_missing_keys(saved: RankRecord, program: Program, scan: Scan) -> None:
    """Of dictionaries from set-up. A restore would add the old key beside the one that it has become."""
    for record in saved.now.nodes:
        node = scan.paths.get(record.path) if record.old else None
        if node is None or not is_a(node.value, dict) or node.kind is not Kind.SLOTS:
            continue
        for place, _ in record.slots:
            path = slots.join(record.path, place) if type(place[1]) is str else ""
            if path in saved.settings and place not in node.slots and not program.ignore.matches(path):
                raise refusal(path, "the checkpoint has this key, the program has none", path, may_be_renamed=True)


def with_new_accumulators(saved: RankRecord, program: Program, scan: Scan) -> RankRecord:
    """Finds those that have only moved to another function, and points out the rest. `scan` is from the save point."""
    now = program.accumulators()
    new, gone = (_bare(names) for names in (now - set(saved.accumulators), set(saved.accumulators) - now))
    records = {record.path: record for record in saved.now.nodes}
    moves, paths = [], []
    for node, key in _places_named(new, scan):
        record, path = records.get(node.path), slots.join(node.path, key)
        is_saved = path in records or (record is not None and any(place == key for place, _ in record.slots))
        if is_saved or program.ignore.matches(path):
            continue
        if node.kind is Kind.SCOPE and key[1] in gone and len(namesakes := _variables_named(key, saved)) == 1:
            moves.append((namesakes[0], path))
            continue
        paths.append(path)
        if record is not None and record.keys is not None:  # or the restore would remove it
            record.keys = [*record.keys, key]
    if paths:
        warn(
            f"the program now adds up {listed(paths)}, which the checkpoint does not have. So that leaves out the "
            f"steps before the save, though saved sums include them. If it is an old value under a new name, pass "
            f"renamed={{'OLD': {paths[0]!r}}}.",
            page="program-changed",
        )
    return with_names(saved, moves)


def _bare(names: set[str]) -> set[str]:
    return {name.rpartition(":")[2] for name in names}


def _variables_named(key: slots.Key, saved: RankRecord) -> list[str]:
    scopes = (record for record in saved.now.nodes if isinstance(record, ScopeRecord))
    return [slots.join(scope.path, key) for scope in scopes if any(place == key for place, _ in scope.slots)]


def _places_named(names: set[str], scan: Scan) -> Iterator[tuple[Node, slots.Key]]:
    holders = (node for node in scan.nodes if names and node.handler is None and not node.is_bystander)
    return ((node, key) for node in holders for key in node.slots if type(key[1]) is str and key[1] in names)
