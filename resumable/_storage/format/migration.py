"""Brings the record of an older format to the present one."""

import re
from typing import Any

from resumable._state.codec.tree import Decoder

#: How formats 1 and 2 end the warning of a lost value.
_IGNORE = re.compile(r"""pass ignore=\[('[^'\\\n]*'|"[^"\\\n]*")\]\.$""")


def migrate(record: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        record = _from_format_1(record)
    if version < 3:
        record = record | {"format": version, "lost": [_lost(message) for message in record.get("lost", ())]}
    return record


def _lost(message: str) -> dict[str, str]:
    """Before format 3 a loss was only its warning."""
    found = _IGNORE.search(message)
    return {"message": message, "path": found[1][1:-1] if found else ""}


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 wrote the history and the settings as trees, and a snapshot's ending as free notes.

    Its nodes are a subset of today's. Their names may be longer paths than today's scan gives, and
    `Tracker.find` follows those.
    """
    _mark_self_loading(record["now"])
    for loop in record.get("loops", ()):
        for state in filter(None, (loop.get("start"), *(state for _, state in loop.get("finished", ())))):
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
