"""Brings the record of an older format to the present one."""

import re
from collections.abc import Iterator
from typing import Any

from resumable._state.codec.tree import Decoder

#: How formats 1 and 2 end the warning of a lost value.
_IGNORE = re.compile(r"""pass ignore=\[('[^'\\\n]*'|"[^"\\\n]*")\]\.$""")


#: By the key that a node of format 1 or 2 has, its kind.
_KINDS = {"state": "object", "whole": "whole", "table": "table", "view": "view", "part": "part"}


def migrate(record: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        record = _from_format_1(record)
    if version < 3:
        for state in _states(record):
            state.update(migrate_state(state))
        for history in record.get("history", {}).values():
            history["has_hidden_loop"] = history.get("is_opaque", False)
        record = record | {"format": version, "lost": [_lost(message) for message in record.get("lost", ())]}
    return record


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Before format 3 all nodes were of one kind. A `cycle` holds such states too, with no word of their format."""
    nodes = state["nodes"]
    if nodes and "kind" in nodes[0]:
        return state
    partial = {
        "read": state.get("read", []),
        "from_save": {node["name"]: node["from_save"] for node in nodes if node.get("from_save") is not None},
        "early": [node["name"] for node in nodes if node.get("early")],
    }
    return state | {"nodes": [node | {"kind": _kind(node)} for node in nodes], "partial": partial}


def _kind(node: dict[str, Any]) -> str:
    if node["type"] == "scope":
        return "scope"
    return next((kind for key, kind in _KINDS.items() if node.get(key) is not None), "plain")


def _states(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield record["now"]
    for loop in record.get("loops", ()):
        if loop.get("start"):
            yield loop["start"]
        yield from (state for _, state in loop.get("finished", ()))


def _lost(message: str) -> dict[str, str]:
    """Before format 3 a loss was only its warning."""
    found = _IGNORE.search(message)
    return {"message": message, "path": found[1][1:-1] if found else ""}


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 wrote the history and the settings as trees, and a snapshot's ending as free notes.

    Its nodes are a subset of today's. Their names may be longer paths than today's scan gives, and
    `Tracker.find` follows those.
    """
    for state in _states(record):
        _mark_self_loading(state)
    trees = {key: Decoder().decode(record[key]) for key in ("history", "settings") if key in record}
    notes = record.get("notes", {})
    return record | trees | {"is_itemized": True, "ending": notes if "settings" in notes else None}


def _mark_self_loading(state: dict[str, Any]) -> None:
    """Format 1 does not say what belongs to its load. But a lost thing that the loops made is a name with no node."""
    names = {node["name"] for node in state["nodes"]}
    for node in (it for it in state["nodes"] if it.get("state")):
        references = [(place, tree.get("ref", "")) for place, tree in node.get("slots", ()) if isinstance(tree, dict)]
        lost = [place for place, name in references if re.search(r"<\d+>$", name) and name not in names]
        if lost:
            node["turn"], node["shared"] = 1, [place for place, _ in node["slots"] if place not in lost]
