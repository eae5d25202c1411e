"""Takes what `anew=` names out of a checkpoint. Unlike what is ignored, it is saved again from then on."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from resumable._records import LoopRecord, ObjectRecord, RankRecord, Record, SavedState
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.codec.tree import Decoder


def without(record: RankRecord, names: Ignored) -> RankRecord:
    if not names:
        return record

    def state(saved: SavedState) -> SavedState:
        nodes = (node for node in saved.nodes if not names.covers(node.path))
        return replace(saved, nodes=[_without_places(node, names) for node in nodes])

    def loop(saved: LoopRecord) -> LoopRecord:
        finished = [(key, state(past)) for key, past in saved.finished]
        return replace(saved, start=saved.start and state(saved.start), finished=finished)

    def settings(saved: Any) -> Any:
        return {path: setting for path, setting in saved.settings.items() if not names.covers(path)}

    earlier = [replace(it, end=state(it.end), settings=settings(it)) for it in record.earlier]
    loops = list(map(loop, record.loops))
    return replace(record, now=state(record.now), loops=loops, earlier=earlier, settings=settings(record))


def _without_places(node: Record, names: Ignored) -> Any:
    def is_kept(place: Any, tree: Any) -> bool:
        is_named = type(place[1]) in slots.SCALARS and names.matches(slots.join(node.path, place))
        return not is_named and not (type(tree) is dict and names.covers(str(tree.get("ref", ""))))

    return replace(node, slots=[slot for slot in node.slots if is_kept(*slot)])


def counts_of(record: RankRecord, names: Ignored) -> dict[str, dict[str, int]]:
    """By path, the whole numbers that the loops had changed in each object that starts anew, such as its steps."""
    objects = (node for node in record.now.nodes if isinstance(node, ObjectRecord) and names.matches(node.path))
    return {
        node.path: {str(Decoder().decode(key)): tree for (_, key), tree in node.slots if type(tree) is int}
        for node in objects
    }
