"""What a checkpoint says, as types. See docs/format.md."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from msgspec import NODEFAULT, Meta, Struct
from msgspec.structs import fields, replace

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

_MAX_DEPTH = 300
_BRANCHES = (dict, list, tuple, Struct, Array)


class Record(Struct, tag_field="kind", tag="plain"):
    """A container or an instance, by the places that have changed in it. Each other kind has such places too."""

    name: str
    path: str
    type: str
    #: Set-up code makes it. If not, replayed code may; failing that, it is made from this record.
    old: bool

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

    # What the program must have had when the loops began.
    was: str | None = None  # its layout then, if the loops changed it; or the form of the value it replaces
    had: list[str] = []  # attributes

    # If only an object's `load_state_dict` can bring it back. See `self_loading.py`.
    shared: list[Place] | None = None  # only these places are written, and the rest are checked
    position: str | None = None  # of a generator, which must stand here unless the load makes another


class ScopeRecord(Record, tag="scope"):
    """The variables of a frame or a module."""


class ObjectRecord(Record, tag="object", kw_only=True):
    """An object whose handler gives its state, such as a model."""

    state: Tree
    aliases: list[str] = []
    turn: Count | None = None  # if only its load can bring it back: such objects are loaded in this order


class WholeRecord(Record, tag="whole", kw_only=True):
    """An array, or another value that is stored in one piece."""

    whole: Tree
    layout: Tree = None  # of a set's hash table


class TableRecord(Record, tag="table", kw_only=True):
    """A large container of objects, by column."""

    table: Tree


class ViewRecord(Record, tag="view", kw_only=True):
    """An array over the memory of another."""

    view: tuple[Tree, Count, list[int], Tree]  # the array under it, offset, strides and description


class PartRecord(Record, tag="part", kw_only=True):
    """An array that comes back with its owner's state, such as a moment of an optimizer."""

    part: tuple[Tree, str, bool]  # its owner, its key there, and whether it is that very object


class PartialPast(Struct):
    """What formats 1 and 2 say in place of a whole past. See `_migration/pasts.py`."""

    #: In a past: the large values that it holds, since the replayed code reads them.
    read: list[str] = []
    #: In a past: by name, the save's own record that holds a value.
    from_save: dict[str, str] = {}
    #: In a save: the large values, which a past has only if it reads them.
    early: list[str] = []


class SavedState(Struct):
    """The state at one point: a record for each thing that needs one, and the global generators."""

    nodes: list[Record | ScopeRecord | ObjectRecord | WholeRecord | TableRecord | ViewRecord | PartRecord]
    random: Tree = None
    #: The loops have done nothing yet, so set-up code makes this state again.
    is_first: bool = False
    #: For each bar that the script updates by hand, by path: its count and its elapsed seconds.
    bars: dict[str, tuple[int | float, float]] = {}
    #: The arrays in tables that share memory. See `row_views.py`.
    row_views: Tree = None
    partial: PartialPast | None = None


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
    is_stored: bool = False  # its iterator is in the state, so its source is not read again


class EarlierLoop(Struct):
    """A top-level loop that had ended before the present one began. Each such loop has a baseline of its own."""

    key: str
    count: Count
    end: SavedState
    # As in `RankRecord`.
    settings: Settings = {}
    objects: list[str] = []
    orders: dict[str, list[str]] = {}


class LoopHistory(Struct):
    step: Count = 0  # items done in finished passes
    trains: bool = False
    data: str | None = None  # the name of its iterable
    nested_at: list[Count] = []  # the last two steps in which an inner loop began
    has_hidden_loop: bool = False  # its body has begun a loop by a way that could not be foreseen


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
    earlier: list[EarlierLoop] = []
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
    #: A hash of the program's code and arguments; the names that this code adds up; and `renamed=` and `anew=`.
    program: str = ""
    accumulators: list[str] = []
    renamed: list[tuple[str, str]] = []
    anew: list[str] = []


def set_fields(record: Struct) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    found = {}
    for name, default in _defaults(type(record)):
        value = getattr(record, name)
        if not _is_default(value, default):
            found[name] = value
    return found


def as_written(record: Struct) -> dict[str, Any]:
    """For `json`."""
    kind = record.__struct_config__.tag
    return set_fields(record) if kind is None else {"kind": kind} | set_fields(record)


def content_of(record: Record) -> Tree:
    """What a record holds besides its places, if anything."""
    if isinstance(record, ObjectRecord):
        return record.state
    if isinstance(record, TableRecord):
        return record.table
    return whole_of(record)


def whole_of(record: Record) -> Tree:
    return record.whole if isinstance(record, WholeRecord) else None


def with_content(record: Record, change: Callable[[Tree], Tree]) -> Record:
    """A copy in which an object's state or a whole value is changed."""
    if isinstance(record, ObjectRecord):
        return replace(record, state=change(record.state))
    if isinstance(record, WholeRecord):
        return replace(record, whole=change(record.whole))
    return record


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


@cache
def _defaults(kind: type[Struct]) -> list[tuple[str, Any]]:
    """Each field's name and default. That of a list or a dictionary is given as its class."""
    return [(it.name, it.default if it.default_factory is NODEFAULT else it.default_factory) for it in fields(kind)]


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (default in (list, dict) and not value)
