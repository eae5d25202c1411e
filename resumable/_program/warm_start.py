"""`start_from` with `only`: a new run that takes some objects from another one's checkpoint.

A checkpoint holds only what differs from set-up. So these objects count as part of set-up, and every launch loads
them. The run keeps a copy of that checkpoint, since the other run may go on or be deleted.
"""

from __future__ import annotations

import json
import re

import msgspec

from resumable._engine.shared.context import Context
from resumable._errors import Damaged, ResumeError, notify
from resumable._plugins import array_of, ask, live_array
from resumable._program.program import Program
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.ignoring import ends_in
from resumable._state.base.nodes import Node
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.restore import write_place
from resumable._storage.directory.load import copy_whole
from resumable._storage.directory.store import ONLY, Store
from resumable._storage.reading.checkpoint import Checkpoint

_CHECKPOINT = re.compile(r"[/\\]ckpt-\d+$")
_MOST_BYTES = 1 << 20


def keep_a_copy(context: Context) -> None:
    """Copies into the run the checkpoint that `only` reads. Once the run has a checkpoint, the copy is left alone."""
    store, options = context.store, context.options
    if store.names():
        return
    earlier_copy = store.start_from()
    for file in sorted(store.listing(earlier_copy), key=lambda file: file != ONLY):
        store.volume.remove(f"{earlier_copy}/{file}")
    if options.start_from is None:
        return
    if options.only:
        source, names = options.start_from, json.dumps(options.only).encode()
    else:  # a fork of a run that began that way needs the same objects
        origin = Store(re.sub(_CHECKPOINT, "", str(Store(options.start_from))))
        earlier = Store(f"{origin}/{origin.start_from()}")
        if ONLY not in earlier.listing(""):
            return
        source, names = str(earlier), earlier.file("", ONLY, _MOST_BYTES).tobytes()
    folder = store.start_from()
    copy_whole(source, f"{store}/{folder}")
    store.put(f"{folder}/{ONLY}", names)


def take_objects(context: Context, program: Program, resumed: Checkpoint | None) -> None:
    """Loads the objects that `only` named from the run's copy of that checkpoint, as the first loop begins."""
    store = context.store
    folder = store.start_from()
    if not store.listing(folder):
        if needed := resumed and resumed.ranks[0].started_with:
            raise ResumeError(
                f"the saved run began with {', '.join(needed)} from another one, and its folder {folder}/ is "
                f"missing. Put that folder back, as {store}/{folder}.",
                page="start-from",
            )
        return
    # A checkpoint has the names too, and there they are safe from damage.
    names = (resumed and resumed.ranks[0].started_with) or _read_names(store, folder)
    checkpoint, scan = Store(f"{store}/{folder}").read(""), program.scan_set_up()
    program.started_with = names
    places = {name: _find(scan, name) for name in names}
    values = {name: holder.slots[key] for name, (holder, key) in places.items()}
    objects = {name: value for name, value in values.items() if ask(Adapter.handler, value) is not None}
    rebuilt = {name: _rebuilt(checkpoint, name, value) for name, value in values.items() if name not in objects}
    checkpoint.restore(objects)
    for name, value in rebuilt.items():
        holder, key = places[name]
        write_place(holder.value, holder.handler, key, value)
    if not context.is_resumed and context.ranks.rank == 0:
        notify(f"starting at step 0, with {', '.join(names)} from {context.options.start_from}")


def _read_names(store: Store, folder: str) -> list[str]:
    try:
        return msgspec.json.decode(store.file(folder, ONLY, _MOST_BYTES).tobytes(), type=list[str])
    except msgspec.DecodeError as error:
        raise Damaged(f"{store}/{folder}/{ONLY} is malformed: {error}") from error


def _rebuilt(checkpoint: Checkpoint, name: str, like: object) -> object:
    """Returns the saved value of `name`. A mutable array is filled in place, since an optimizer may hold it."""
    value, array = checkpoint.rebuild(name, like), live_array(like)
    return like if array is not None and array.mutable and array.fill(array_of(value)) else value


def _find(scan: Scan, name: str) -> tuple[Node, slots.Key]:
    """Returns the holder and key of the first value in the scan with this name. `model` also finds `self.model`."""
    for node in scan.nodes:
        for key in node.slots:
            if type(key[1]) in slots.SCALARS and ends_in(slots.join(node.path, key), name):
                return node, key
    raise ResumeError(
        f"only= names {name!r}, but the program has no such object as its first loop begins. Make it before that loop.",
        page="start-from",
    )
