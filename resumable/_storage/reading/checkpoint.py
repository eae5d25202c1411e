"""A checkpoint in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from resumable._arrays import Array
from resumable._errors import MALFORMED, Damaged, ResumeError, WrongType
from resumable._plugins import ask
from resumable._progress import Progress
from resumable._protocols import Adapter
from resumable._records import (
    ObjectRecord,
    RankRecord,
    Record,
    SavedState,
    TableRecord,
    WholeRecord,
    content_of,
    with_content,
)
from resumable._state.base import slots
from resumable._state.codec.tree import Decoder
from resumable._state.snapshot.fit import check_object
from resumable._state.snapshot.references import for_objects
from resumable._state.snapshot.restore import load_object
from resumable._state.snapshot.unpacking import Unpacker
from resumable._storage.reading.merge import Wholes, find_wholes, has_shards, merge_ranks, with_wholes
from resumable._storage.reading.variables import Variables


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise Damaged(f"the checkpoint is malformed: {error!r:.200}") from error


@dataclass
class Checkpoint:
    """The `Progress` of the open loops, outermost first, and the state of the program at that point.

    >>> checkpoint = resumable.load("runs/digits")      # doctest: +SKIP
    >>> checkpoint.restore(model=model)                 # doctest: +SKIP
    """

    progress: list[Progress]
    #: For each rank, its encoded record. See docs/format.md.
    ranks: list[RankRecord] = field(repr=False)
    name: str = ""
    created: float = 0.0
    #: For a resume, which has read only one rank's arrays at first.
    _read_the_rest: Callable[[], None] = field(default=lambda: None, repr=False, compare=False)

    @cached_property
    def _wholes(self) -> Wholes:
        self._read_the_rest()
        return find_wholes(self.ranks) if len(self.ranks) > 1 else {}

    def _records(self, rank: int | None = None) -> dict[str, Record]:
        """One rank's records, or else rank 0's with all ranks' keys. Either have whole tensors in place of shards."""
        if rank is None:
            return merge_ranks([self._records(rank) for rank in range(len(self.ranks))])
        return {record.name: with_wholes(record, self._wholes) for record in self.ranks[rank].now.nodes}

    def with_no_shards(self, record: RankRecord) -> RankRecord:
        """One rank's record, for devices that need other parts of each tensor than they had."""
        return with_wholes(record, self._wholes) if has_shards(record) else record

    def _stages(self) -> list[Checkpoint]:
        """The ends of the earlier top-level loops, and then this. Each has what changed since the one before it."""
        ends = ([RankRecord(loop.end, credentials=rank.credentials) for loop in rank.earlier] for rank in self.ranks)
        return [*(Checkpoint([], list(ranks), self.name) for ranks in zip(*ends)), self]

    def resharded(self, rank: int) -> RankRecord:
        """The record for `rank` in a job of another size: that rank's own or else rank 0's, with whole tensors."""
        own, whole = self.with_no_shards(self.ranks[rank if rank < len(self.ranks) else 0]), self._records()

        def made_whole(record: Record) -> Record:
            merged = whole.get(record.name)
            if merged is None or type(merged) is not type(record):
                return record
            return with_content(record, lambda _: content_of(merged))

        nodes = list(map(made_whole, own.now.nodes))
        # A new rank keeps its own random numbers, or it would repeat rank 0's.
        return replace(
            own, now=SavedState(nodes, own.now.random if rank < len(self.ranks) else None, bars=own.now.bars)
        )

    def _for(self, objects: Mapping[str, Any], trees: list[Any]) -> Checkpoint:
        """A copy with the credentials that these trees need, so that no placeholder goes into a live object."""
        return Checkpoint(self.progress, for_objects(self.ranks, objects, trees), self.name, self.created)

    def _objects(self) -> dict[str, Any]:
        return {record.path: record.state for record in self._records().values() if isinstance(record, ObjectRecord)}

    @property
    def state(self) -> dict[str, Any]:
        """Each object's `state_dict`, by name. Tensors are on the CPU; NumPy's if their framework is not imported."""
        with _well_formed():
            decoded = {name: Decoder(on_host=True).decode(tree) for name, tree in self._objects().items()}
            return {name: state.get("state_dict", state) for name, state in decoded.items()}

    @property
    def variables(self) -> dict[str, Any]:
        """The plain values that the loops had changed, by path, as rank 0 had them."""
        return {path: value for stage in self._stages() for path, value in stage._own_variables().items()}

    def _own_variables(self) -> dict[str, Any]:
        decoder = Decoder(on_host=True)
        with _well_formed():
            tables = self._tables()
            return {path: tables[path] if path in tables else decoder.decode(it) for path, it in self.variable_trees()}

    def _tables(self) -> dict[str, Any]:
        """The large containers of objects, by path. Each object comes as a dictionary of its attributes."""
        decoder = Decoder(on_host=True)
        records = [record for record in self._records(0).values() if isinstance(record, TableRecord)]
        unpacker = Unpacker(decoder, {}, decoder.decode)
        for record in records:
            unpacker.make_members(record.table)
        return {record.path: unpacker.plain(record.table) for record in records}

    def variable_trees(self, rank: int = 0) -> Iterator[tuple[str, Any]]:
        for record in self._records(rank).values():
            if isinstance(record, WholeRecord):
                yield record.path, record.whole
            elif isinstance(record, TableRecord):
                yield record.path, {"table": record.table}
            for (how, key), tree in record.slots:
                # A handler's own note, not a real attribute.
                is_bookkeeping = how == "attr" and str(key).startswith("<")
                if not (is_bookkeeping or (isinstance(tree, dict) and "ref" in tree)):
                    yield slots.join(record.path, (how, Decoder().decode(key))), tree

    def has_object(self, name: str) -> bool:
        return bool(self._matches(name))

    def _matches(self, name: str) -> list[str]:
        objects = self._objects()
        return [name] if name in objects else [it for it in objects if it.endswith((f".{name}", f":{name}"))]

    def object_tree(self, name: str) -> Any:
        """One object's encoded state. `model` also finds `self.model`, if nothing else ends that way."""
        objects, matches = self._objects(), self._matches(name)
        if len(matches) != 1:
            raise ResumeError(
                f"the checkpoint has no single object {name!r}; it has: {', '.join(objects) or 'none'}",
                page="not-found",
            )
        return objects[matches[0]]

    def _variable(self, name: str) -> tuple[Variables, str]:
        variables = Variables(self._records(0))
        if (path := variables.find(name)) is None:
            objects = ", ".join(self._objects()) or "none"
            raise ResumeError(
                f"the checkpoint has no single object {name!r}; it has: {objects}. Nor has it a variable of that name "
                "that the loops have changed; `resumable show` lists those.",
                page="not-found",
            )
        return variables, path

    def _stages_with(self, name: str) -> list[Checkpoint]:
        return [stage for stage in self._stages() if Variables(stage._records(0)).find(name) is not None] or [self]

    def variable_arrays(self, name: str) -> dict[str, Array]:
        found: dict[str, Array] = {}
        with _well_formed():
            for stage in self._stages_with(name):
                variables, path = stage._variable(name)
                found |= variables.arrays(path)
        return found

    def rebuild(self, name: str, like: Any) -> Any:
        """A variable that has no `state_dict`, such as a pytree: a copy of `like` that holds the saved values.

        What the loops never changed is not saved, so it stays as `like` has it. Arrays go to the devices of `like`.
        """
        with _well_formed():
            for stage in self._stages_with(name):
                like = stage._rebuild_own(name, like)
        return like

    def _rebuild_own(self, name: str, like: Any) -> Any:
        variables, path = self._variable(name)
        if any(rank.credentials for rank in self.ranks):
            trees = [tree for it, tree in self.variable_trees() if it.startswith(path)]
            variables, path = self._for({path: like}, trees)._variable(name)
        return variables.rebuild(path, like)

    def restore(self, objects: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Fill the given objects in place. If any does not fit, none is changed."""
        loads, targets, source = [], {**(objects or {}), **named}, self
        if any(rank.credentials for rank in self.ranks):
            source = self._for(targets, list(map(self.object_tree, targets)))
        for name, target in targets.items():
            handler = ask(Adapter.handler, target)
            if handler is None:
                kind = type(target).__name__
                raise WrongType(
                    f"{name} is a {kind}, which has no state_dict; use .rebuild({name!r}, like) or .variables"
                )
            loads.append((handler, source.object_tree(name)))
            check_object(name, *loads[-1])
        for handler, tree in sorted(loads, key=lambda load: load[0].role):
            handler.is_loaded_alone = True
            load_object(handler, tree)
        for handler, _ in loads:
            handler.settle()
