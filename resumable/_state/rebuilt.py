"""Finds the places that an object's `load_state_dict` has the last word on.

Attributes are written again after that call, in case it has replaced shared values by copies. But if one leads to
something that cannot be saved, such as a live generator, then only what the call has built is right.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from resumable._state.graph import Scan
from resumable._state.nodes import Node
from resumable._state.slots import Key
from resumable._state.tree import is_atom


def rebuilt_places(scan: Scan, loaded: Iterable[Node], lost: Collection[Node]) -> dict[Node, list[Key]]:
    """By holder, the places on the way from a `loaded` object to a `lost` value. A table has an entry without any."""
    holders: dict[Node, list[tuple[Node, Key | None]]] = defaultdict(list)
    waiting = list(loaded) if lost else []
    for node in waiting:
        places = [it for it in node.slots.items() if node.handler is None or node.handler.covers(it[0][1])]
        links = [(None, it) for it in node.links.values() if not isinstance(it, type)]
        for key, value in (*places, *links):
            for child in () if is_atom(value) else scan.children([value]):
                if child.handler is None:  # an object with a handler looks after itself
                    waiting += [] if child in holders else [child]
                    holders[child].append((node, key))

    found: dict[Node, list[Key]] = {}
    waiting = [node for node in holders if node in lost]
    for node in waiting:
        for holder, key in holders[node]:
            waiting += [] if holder in found else [holder]
            found.setdefault(holder, []).extend([key] if key else [])
    return found
