"""A resume with another number of ranks or workers, or another batch size: whether it may go on, and with what."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from resumable._consent import refuse_inexact
from resumable._cpython.looking import defines
from resumable._engine.resuming.replay import SAME_SIZE, refuse_change
from resumable._errors import listed
from resumable._protocols import Role
from resumable._records import ObjectRecord, RankRecord, Record, SavedState, ScopeRecord, Settings, Tree
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.changes.settings import SHAPE, TRAINER, Difference
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.tree import Decoder, tree_digest
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.fit import counterpart
from resumable._storage.reading.merge import has_shards

#: The settings of a data source by which a position can move. See `Handler.settings`.
WORKERS, BATCH_SIZE, RANKS, ACCUMULATED = "workers", "batch_size", "ranks", "accumulated"
_SAME_BATCH = "Keep the global batch, which is a loader's batch size times the ranks that share it, or undo the change."


def check_sizes(saved: RankRecord, found: Settings, changes: list[Difference], ranks: tuple[int, int]) -> bool:
    """Refuses what would change the samples of a step. Returns whether any rank gets other batches now."""
    by_source: defaultdict[str, dict[str, Difference]] = defaultdict(dict)
    for change in (change for change in changes if change.kind == SHAPE):
        source, _, name = change.path.rpartition(".")
        by_source[source][name] = change
    loops = [loop for loop in saved.history.values() if loop.data is not None]
    training = tuple(f"{loop.data}." for loop in [it for it in loops if it.trains] or loops)
    training = (f"{TRAINER}.",) if f"{TRAINER}.{RANKS}" in found else training
    kept = {source for source in by_source if _keeps_its_steps(source, saved.settings, found, ranks)}
    fed = [source for source in by_source if f"{source}.".startswith(training)]
    if ranks[0] != ranks[1] and not kept.intersection(fed if training else kept):
        cause = f"the checkpoint's world size is {ranks[0]}, and now it is {ranks[1]}"
        refuse_inexact(cause, _SAME_BATCH, page="size-changed")
        return True
    for source in fed:
        free = (WORKERS, BATCH_SIZE, RANKS, ACCUMULATED) if source in kept else (WORKERS,)
        for change in (change for name, change in by_source[source].items() if name not in free):
            refuse_change(change.path, change.saved, change.found)
    return ranks[0] != ranks[1] or any(by_source[source].keys() - {WORKERS} for source in fed)


def _keeps_its_steps(source: str, saved: Settings, found: Settings, ranks: tuple[int, int]) -> bool:
    sizes, shares = (
        [it.get(f"{source}.{name}", (SHAPE, None))[1] for it in (saved, found)] for name in (BATCH_SIZE, RANKS)
    )
    return tuple(shares) == ranks and None not in sizes and sizes[0] * shares[0] == sizes[1] * shares[1]


def without_what_differs(saved: SavedState, sources: list[str], tracker: Tracker) -> SavedState:
    """On other ranks a loader may have other samplers. Set-up code and the replay give those all that they need."""
    if not sources:
        return saved
    inside = tuple(f"{source}." for source in sources)

    def is_gone(record: Record) -> bool:
        is_inside = record.old and record.path.startswith(inside)
        return is_inside and type(counterpart(tracker, record)).__qualname__ != record.type

    gone = {record.name for record in saved.nodes if is_gone(record)}
    recorded = {record.name for record in saved.nodes}

    def leads_nowhere(tree: Tree) -> bool:
        name = tree.get("ref", "") if type(tree) is dict else ""
        return name in gone or (name.startswith(inside) and name not in recorded and tracker.find(name) is None)

    kept = (record for record in saved.nodes if record.name not in gone)
    nodes = [replace(it, slots=[slot for slot in it.slots if not leads_nowhere(slot[1])]) for it in kept]
    return replace(saved, nodes=nodes)


def shared_anew(saved: SavedState, scan: Scan, done: int) -> SavedState:
    """Lets a library bring its data to the save point. The state then lacks the variables that it has set."""
    scope = next((scope for scope in reversed(scan.reach.scopes) if scope.library), None)
    values = scope.library.share_anew(scope.read(), done) if scope and scope.library else None
    if scope is None or not values:
        return saved
    for name, value in values.items():
        scope.write(name, value)
    paths = Ignored(slots.join(scope.label, ("name", name)) for name in values)

    def without_them(record: Record) -> Record:
        is_theirs = isinstance(record, ScopeRecord) and record.name == scope.name
        return (
            replace(record, slots=[slot for slot in record.slots if slot[0][1] not in values]) if is_theirs else record
        )

    return replace(saved, nodes=[without_them(record) for record in saved.nodes if not paths.covers(record.path)])


def refuse_held_iterators(saved: SavedState, scan: Scan) -> None:
    """One that the program holds goes on with the saved rank's samples, in batches of the saved size."""
    paths = {record.path for record in saved.nodes}
    iterators = (node for node in scan.nodes if defines(type(node.value), "__next__") and node.path in paths)
    if held := [node.path for node in iterators if node.handler is None or node.handler.role is Role.DATA]:
        cause = f"the iterator {listed(held[:1])} cannot be shared out in another way than it was at the save"
        refuse_inexact(cause, SAME_SIZE, page="size-changed")


def join_ranks(ranks: list[RankRecord], scan: Scan) -> None:
    """Each new rank has got one old rank's state. Where those differed in what matters, that is combined or refused."""
    by_rank = [{it.path: it.state for it in rank.now.nodes if isinstance(it, ObjectRecord)} for rank in ranks]
    for node, handler in scan.objects():
        for key in handler.joint_keys():
            trees = [_entry(states[node.path], key) for states in by_rank if node.path in states]
            if len(set(map(tree_digest, trees))) < 2 or any(map(has_shards, trees)):
                continue
            if not handler.join(key, [Decoder(on_host=True).decode(tree) for tree in trees]):
                cause = f"the saved ranks each had their own {key} in {node.path}, which other ranks cannot take over"
                refuse_inexact(cause, SAME_SIZE, page="size-changed")


def _entry(state: Tree, key: str) -> Tree:
    return dict(zip(*state["dict"])).get(key)


def own_values(ranks: list[RankRecord]) -> list[str]:
    """The paths of the plain variables that differed from rank to rank, such as a sum of losses."""
    seen: defaultdict[str, set[Any]] = defaultdict(set)
    for record in (record for rank in ranks for record in rank.now.nodes if isinstance(record, ScopeRecord)):
        for place, tree in record.slots:
            if type(tree) in (int, float):
                seen[slots.join(record.path, place)].add(tree)
    return [path for path, values in seen.items() if len(values) > 1]
