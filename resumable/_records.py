"""What a checkpoint says, as types. See docs/format.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct

from resumable._arrays import Array
from resumable._consent import Lost
from resumable._files.journal.entries import Origin
from resumable._files.journal.pasts import Past

#: An encoded value. See `tree.py`.
Tree = Any
#: How a place is reached, and its encoded name, key or index. See `slots.py`.
Place = tuple[str, Tree]
Count = Annotated[int, Meta(ge=0)]
#: By path, the kind of a setting and its value. See `settings.py`.
Settings = dict[str, tuple[str, Any]]

SCOPE = "scope"
_MAX_DEPTH = 300
_BRANCHES = (dict, list, tuple, Struct, Array)


class Record(Struct):
    """One object, container, array or scope. Only what is needed to bring it back is set."""

    name: str
    path: str
    type: str
    #: Set-up code makes it. If not, replayed code may; failing that, it is made from this record.
    old: bool

    # What it holds.
    state: Tree = None  # from its handler
    whole: Tree = None
    table: Tree = None  # the content of a large container, by column
    layout: Tree = None  # of a set's hash table
    slots: list[tuple[Place, Tree]] = []
    cls: Tree = None  # its class, if the loops gave it another

    # Which places it has, where that has changed.
    length: Count | None = None
    keys: list[Place] | None = None
    gone: list[Place] = []
    order: list[Place] = []

    # How to make it.
    shell: Tree = None  # an empty container, a bare instance or a function
    like: str | None = None  # the name of an object to copy
    part: tuple[Tree, str, bool] | None = None  # its owner, its key there, and whether it is that very object
    view: tuple[Tree, Count, list[int], Tree] | None = None  # the array under it, offset, strides and description

    # What the program must have had when the loops began.
    was: str | None = None  # its layout then, if the loops changed it; or the form of the value it replaces
    had: list[str] = []  # attributes
    aliases: list[str] = []

    # Only in formats 1 and 2. See `partial_pasts.py`.
    from_save: str | None = None  # the name of the save's own record that holds it
    early: bool = False  # it is large, so a past has it only if the replayed code reads it

    # See `self_loading.py`.
    turn: Count | None = None  # it belongs to its load. Such objects are loaded in this order
    shared: list[Place] | None = None  # it is one, or inside one: only these places are written, and the rest checked
    position: str | None = None  # it is a generator inside one, which must stand here unless the load makes another


class SavedState(Struct):
    """The state at one point: a record for each thing that needs one, and the global generators."""

    nodes: list[Record]
    random: Tree = None
    #: In a past of format 1 or 2: the names of the large values that it holds, since the replayed code reads them.
    read: list[str] = []
    #: The loops have done nothing yet, so set-up code makes this state again.
    is_first: bool = False
    #: For each bar that the script updates by hand, by path: its count and its elapsed seconds.
    bars: dict[str, tuple[int | float, float]] = {}
    #: The arrays in tables that share memory. See `row_views.py`.
    row_views: Tree = None


class Opening(Struct):
    """How to open a pass's source again."""

    random: Tree
    generators: list[tuple[str, Tree]]
    data_generators: list[tuple[str, Tree]]
    shape: dict[str, Any]
    stop: int | None = None  # of a range


class LoopRecord(Struct):
    """Where an open loop stands. An outer one also has its iteration's start, and the inner loops done in it."""

    key: str
    index: Count
    base: Count
    opening: Opening
    generators: list[tuple[str, Tree]]
    total: Count | None = None
    position: Tree = None
    exhausted: bool = False
    start: SavedState | None = None
    item: str = ""
    finished: list[tuple[str, SavedState]] = []
    counts: dict[str, Count] = {}  # the number of items of each finished inner loop
    tape: Tree = None  # see `_data/tape.py`


class LoopHistory(Struct):
    step: Count = 0  # items done in finished passes
    trains: bool = False
    data: str | None = None  # the name of its iterable
    nested_at: list[Count] = []  # the last two steps in which an inner loop began
    is_opaque: bool = False  # its body has begun a loop by a way that could not be foreseen


class Ending(Struct):
    """How a run left its loop by `break`."""

    after: str = ""  # its last checkpoint
    settings: Settings = {}
    steps: dict[str, Count] | None = None  # by loop


class CarriedFile(Struct):
    """A file's content at the save. See `_files/journal/logs.py`."""

    path: str
    content: Tree = None  # None if there was no file
    origin: Origin | None = None
    is_shared: bool = False
    #: Code in C had it open, so it cannot be put back. It is held so that the output is not lost.
    is_unseen: bool = False


class SavedFiles(Struct):
    """Where the program's files stood. See `_program/files/`."""

    run: str
    location: str
    home: str
    #: For the checkpoints that were kept, this one last: the mark in the journal, and when the oldest past began.
    needs: list[tuple[int, int]]
    has_journal: bool = False
    pasts: list[Past] = []
    carried: list[CarriedFile] = []
    sizes: dict[str, str] = {}  # see `outline.py`
    held: list[str] = []  # the files that were open, and are not carried


class RankRecord(Struct):
    """One process's part of a checkpoint. A snapshot has no loops."""

    now: SavedState
    loops: list[LoopRecord] = []
    history: dict[str, LoopHistory] = {}
    settings: Settings = {}
    objects: list[str] = []  # the paths of the objects with handlers that the run began with
    lost: list[Lost] = []
    ending: Ending | None = None
    next_item: str | None = None
    format: int | None = None  # the older format that this record was migrated from, if any
    #: The run began in format 1, so its names reach into containers that are now read as tables. See `bulk.py`.
    is_itemized: bool = False
    #: For each loop, by adapter: the devices of the weights as it opened. Arrays and generators use the same names.
    devices: list[dict[str, list[str]]] = []
    memos: dict[str, str] = {}  # the state of each service, as JSON
    #: The names loaded from another run at the start. They count as set-up state, so a resume needs the copy too.
    started_with: list[str] = []
    #: By path, the weights in each list of them that set-up code made. See `orders.py`.
    orders: dict[str, list[str]] = {}
    files: SavedFiles | None = None
    #: By the label in its placeholders, where to read each credential again. See `references.py`.
    credentials: dict[str, list[str]] = {}


def set_fields(record: Struct) -> dict[str, Any]:
    """For `json`: the fields that differ from their defaults."""
    names = record.__struct_fields__
    required = len(names) - len(record.__struct_defaults__)
    found = {}
    for place, name in enumerate(names):
        value = getattr(record, name)
        if place < required or not _is_default(value, record.__struct_defaults__[place - required]):
            found[name] = value
    return found


def map_arrays(tree: Any, change: Callable[[Any], Array], depth: int = 0) -> Any:
    """Replaces each array in a record or a tree with what `change` gives for it, in place."""
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deep")
    if isinstance(tree, Array):
        return change(tree)
    if isinstance(tree, tuple):
        return tuple(map_arrays(list(tree), change, depth))
    if isinstance(tree, Struct):
        for name, item in set_fields(tree).items():
            setattr(tree, name, map_arrays(item, change, depth + 1))
    elif isinstance(tree, dict | list):
        for place, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(item, _BRANCHES):
                tree[place] = map_arrays(item, change, depth + 1)
    return tree


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (hasattr(default, "factory") and not value)
