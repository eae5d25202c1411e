"""What a save tells the user about itself."""

import inspect
import io
import types
from collections.abc import Collection, Iterator

from resumable._state import slots
from resumable._state.capture import NEW, Moment, type_name
from resumable._state.discovery import Kind, Node, Scan, is_atom

_MOST_LISTED = 12


def contents(scan: Scan, moment: Moment) -> str:
    """Which objects and variables a save holds, and what it had to skip."""
    objects = [record["path"] for record in moment.records if "state" in record]
    variables = [record["path"] for record in moment.records if "whole" in record]
    for record in moment.records:
        variables += [slots.join(record["path"], (how, key)) for (how, key), _ in record.get("slots", ())]
    stored = {record["path"] for record in moment.records}
    skipped = [
        f"{node.path} ({type_name(node.value)})"
        for node in scan.nodes
        if node.kind is Kind.OPAQUE and node.path not in stored and not _is_code(node.value)
    ]
    variables = [path for path in dict.fromkeys(variables) if path not in objects]
    groups = {"objects": objects, "variables": variables, "skipped, as they cannot be stored": skipped}
    return "; ".join(f"{title}: {_listed(names)}" for title, names in groups.items() if names) or "the position"


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _is_code(value: object) -> bool:
    is_ours = type(value).__module__.startswith("resumable")
    return (
        is_ours
        or callable(value)
        or isinstance(value, types.ModuleType | classmethod | property)
        or (inspect.isdatadescriptor(value))
    )


def concerns(scan: Scan, moments: list[Moment], replayed: Collection[int]) -> Iterator[str]:
    """Why a resume from this save would not be exact. `replayed` holds the iterators that loops make again."""
    in_reach = {id(node.value) for node in scan.nodes}
    for moment in moments:
        for identity, reason in moment.lost.items():
            if identity in in_reach:
                yield (
                    f"{reason}. It was made inside the loops, so a resume will not bring it back. Make it "
                    "before the loops and change it in place, or list it in ignore= if it does not matter."
                )
    yield from _split_aliases(scan, moments[0])
    for node in scan.nodes:
        if node.kind is Kind.OPAQUE and _is_live_iterator(node.value) and id(node.value) not in replayed:
            yield (
                f"{node.path} is a live iterator, whose position cannot be saved. Use resumable.cycle(data) "
                "in its place, or list it in ignore= if it does not matter."
            )
        if _is_keyed_by_id(node, scan):
            yield f"{node.path} is keyed by id(), which differs in every process. Key it by the object or its name."
        subject = node.handler or node.array
        for reason in subject.concerns() if subject else ():
            yield f"{node.path}: {reason}"


def _split_aliases(scan: Scan, moment: Moment) -> Iterator[str]:
    """What shares memory now, and would come back as separate copies."""
    saved = {record["path"]: record["name"].rstrip("'").endswith(NEW) for record in moment.records if "whole" in record}
    nodes = [node for node in scan.nodes if node.path in saved]
    bases = {node.array.storage: node.path for node in nodes if node.array and not saved[node.path]}
    for node in nodes:
        if node.array and saved[node.path] and node.array.storage is not None and node.array.storage in bases:
            yield (
                f"{node.path} is a view of {bases[node.array.storage]} that was made inside the loops, and will come "
                "back as a copy. Take the view where it is used, or copy it."
            )
    holders: dict[int, str] = {}
    for node in (node for node in nodes if node.kind is Kind.BULK and node.large):
        items = node.value.values() if isinstance(node.value, dict) else node.value
        first = next(iter(items))
        if isinstance(first, dict | list) or (slots.attributes(first) and not is_atom(first)):
            if other := next((holders[id(item)] for item in items if id(item) in holders), None):
                yield f"{other} and {node.path} hold the same objects, and will come back with copies. Index one."
            holders.update(dict.fromkeys(map(id, items), node.path))


def _is_keyed_by_id(node: Node, scan: Scan) -> bool:
    key = next(iter(node.value), None) if issubclass(type(node.value), dict) else None
    if type(key) is not int or key < 1 << 32:
        return False
    parts = (part for _, handler in scan.objects() for part in handler.parts().values())
    return any(id(value) == key for value in (*parts, *(other.value for other in scan.nodes)))


def _is_live_iterator(value: object) -> bool:
    if type(value) is enumerate:
        return _is_live_iterator(value.__reduce__()[1][0])
    if inspect.isgenerator(value):
        return value.gi_frame is not None and not value.gi_frame.f_globals["__name__"].startswith("resumable.")
    is_ours = type(value).__module__.startswith("resumable.")
    return issubclass(type(value), Iterator) and not isinstance(value, io.IOBase) and not is_ours
