"""Brings the record of an older format to the present one."""

from typing import Any

from resumable._state.tree import Decoder


def migrate(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 1 wrote the history and the settings as trees, and a snapshot's ending as free notes.

    Its nodes are a subset of today's. Their names may be longer paths than today's scan gives, and
    `Tracker.find` follows those.
    """
    if version > 1:
        return record
    trees = {key: Decoder().decode(record[key]) for key in ("history", "settings") if key in record}
    notes = record.get("notes", {})
    return record | trees | {"format": version, "is_itemized": True, "ending": notes if "settings" in notes else None}
