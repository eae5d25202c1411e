"""Refuses a program that a checkpoint does not fit, before anything is changed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from resumable._arrays import Array
from resumable._cpython.looking import defines
from resumable._errors import Mismatch, ResumeError
from resumable._protocols import Handler, Role
from resumable._records import ObjectRecord, RankRecord, Record, ScopeRecord, Tree, whole_of
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.base.nodes import Node
from resumable._state.base.scopes import Scope
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.catalog import Catalog
from resumable._state.codec.tree import Decoder
from resumable._state.scan import digests
from resumable._state.scan.graph import Scan


def counterpart(tracker: Tracker, record: Record) -> Any:
    """The live value that corresponds to a record, found by its name or by an alias. None if there is none."""
    known = tracker.find(record.name)
    if known is None and isinstance(record, ObjectRecord):
        others = (other for other, aliases in tracker.aliases.items() if set(record.aliases) & set(aliases))
        known = tracker.find(next(others, record.name))
    return known.value() if known else None


def refusal(path: str, difference: str, name: str, may_be_renamed: bool = False) -> ResumeError:
    renaming = f" If it has another name now, pass renamed={{{path.rpartition(':')[2]!r}: 'NEW'}}." * may_be_renamed
    return ResumeError(
        f"cannot restore {path}: {difference}. Undo the change to the program, "
        f"leave it out with ignore=[{name!r}], or use a new directory.{renaming}"
        + f" To have it start afresh here and be saved from now on, pass anew=[{name!r}]."
        * (not may_be_renamed),
        page="program-changed",
    )


def check_object(name: str, handler: Handler, tree: Tree, catalog: Catalog | None = None) -> None:
    try:
        with Decoder(catalog or Catalog(), borrow=True).disarmed() as decoder:
            handler.check(decoder.decode(tree))
    except Mismatch as mismatch:
        raise refusal(f"{name}.{mismatch.where}".rstrip("."), str(mismatch), name) from None


def check_scope(scope: Scope | None, record: Record, ignore: Ignored) -> None:
    for (_, variable), _ in record.slots:
        path = slots.join(record.path, ("name", variable))
        if not ignore.matches(path) and not (scope and scope.has(variable)):
            missing = "none of that name" if scope else f"no {record.path} around the loop"
            raise refusal(path, f"the checkpoint has this variable, the program has {missing}", path, True)


def check_program(
    saved: RankRecord,
    tracker: Tracker,
    scan: Scan,
    ignore: Ignored,
    may_be_new: Callable[[Node], bool] = lambda node: False,
) -> None:
    """Raises `ResumeError` unless the program fits the checkpoint. `scan` is from the start of the top-level loop."""
    scopes = scan.scopes()
    for record in saved.now.nodes:
        if record.old and isinstance(record, ScopeRecord):
            check_scope(scopes.get(record.name), record, ignore)
        elif record.old and not ignore.covers(record.path):
            _check_node(record, tracker, scan, ignore)
        elif record.was and not ignore.covers(record.path):
            _check_replaced(record, tracker)
    _refuse_new_objects(saved, scan, may_be_new)


def _refuse_new_objects(saved: RankRecord, scan: Scan, may_be_new: Callable[[Node], bool]) -> None:
    first_objects = set(saved.objects)
    for node, handler in scan.objects():
        # Format 1 was written without looking into libraries' objects.
        was_in_reach = not node.is_bystander and (saved.format != 1 or len(node.head) == 2)
        was_in_reach &= saved.format is None or not _is_under_an_iterator(node)
        was_in_reach &= not may_be_new(node)
        if was_in_reach and first_objects.isdisjoint(node.aliases) and handler.role <= Role.PLAIN and handler.state():
            raise refusal(node.path, f"the checkpoint has nothing, the program has a {node.type_name}", node.path)


def _is_under_an_iterator(node: Node | None) -> bool:
    """Formats 1 and 2 did not look into those."""
    while node is not None and not defines(type(node.value), "__next__"):
        node = node.parent
    return node is not None


def _check_replaced(record: Record, tracker: Tracker) -> None:
    first = tracker.replaced_by(record.path)
    if first is None or first.form != record.was:
        difference = (
            f"the saved run set it up as {record.was}, the program has {first.form if first else 'no such array'}"
        )
        raise refusal(record.path, difference, re.split(r"[.\[]", record.path)[0])


def _check_node(record: Record, tracker: Tracker, scan: Scan, ignore: Ignored) -> None:
    path, node = record.path, scan.node(counterpart(tracker, record))
    if node is None:
        raise refusal(path, f"the checkpoint has a {record.type}, the program has nothing", path, True)
    # A model's class may differ, since its state is checked key by key.
    is_like = node.handler is not None and node.handler.role is Role.WEIGHTS
    if node.type_name != record.type and not is_like:
        raise refusal(path, f"the checkpoint has a {record.type}, the program has a {node.type_name}", path)
    if record.was is None:
        _check_state(record, node, tracker.catalog)
    elif record.was and record.was != digests.layout(node):
        _check_state(record, node, tracker.catalog)  # this often raises a more precise error than the one below
        raise refusal(path, "the program sets it up with another structure than it did", path)
    for attribute in record.had:
        place = f"{path}.{attribute}"
        if not _has(node, attribute, scan) and not ignore.matches(place):
            raise refusal(place, "the checkpoint has this attribute, the program has none", place, True)


def _check_state(record: Record, node: Node, catalog: Catalog) -> None:
    if isinstance(record, ObjectRecord) and node.handler is not None:
        check_object(record.path, node.handler, record.state, catalog)
    saved = whole_of(record)
    if isinstance(saved, Array) and node.array and not node.array.fits(saved):
        raise refusal(record.path, f"the checkpoint has {saved}, the program has {node.array}", record.path)


def _has(node: Node | None, attribute: str, scan: Scan) -> bool:
    """Format 1 has the attributes of a module's children on the module, under dotted names."""
    if node is None or ("attr", attribute) in node.slots:
        return node is not None
    child, dot, rest = attribute.partition(".")
    return bool(dot) and _has(scan.node(node.slots.get(("attr", child))), rest, scan)
