"""Where a scan starts: named variables. The discovery layer supplies those of frames and modules."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from types import CellType, CodeType, ModuleType
from typing import Any, NamedTuple

from resumable._consent import Line
from resumable._cpython.user_code import Followed

#: The scope of what `state=` names.
GIVEN = "<state>"
#: The scope of values that a save must hold for a replay, though no variable may have them any more.
HELD = "<held>"
#: The scope of the open loops' own iterators, by their keys.
PASSES = "<passes>"


class Scope:
    """Named variables. `label` prefixes their paths, and `name` identifies the scope between processes."""

    #: Variables that the code cannot read again, and those that only a later notebook cell could.
    dead: frozenset[str] = frozenset()
    idle: frozenset[str] = frozenset()
    #: Variables that set the run up: arguments, and the targets of enclosing `for` statements.
    arguments: frozenset[str] = frozenset()
    targets: frozenset[str] = frozenset()
    #: Set if these are the globals of a module.
    module: str | None = None
    #: Whether its values are the user's choices, to be compared on resume.
    holds_settings = True
    #: Set if these are the variables of a library's function.
    library: Followed | None = None

    def __init__(self, name: str, label: str, namespace: MutableMapping[str, Any]) -> None:
        self.name, self.label, self.namespace = name, label, namespace

    def read(self) -> dict[str, Any]:
        return dict(self.namespace)

    def write(self, name: str, value: Any) -> None:
        self.namespace[name] = value

    def has(self, name: str) -> bool:
        """Whether the code has such a variable, bound or not."""
        return name in self.namespace

    def line(self, name: str) -> Line | None:
        """Where the variable is set."""
        return None

    def shares(self, name: str, cell: CellType) -> bool:
        """Whether a closure's cell is this very variable."""
        return False

    def cell(self, name: str) -> CellType | None:
        """The cell through which a closure would share the variable."""
        return None


class LoopIterators(Scope):
    """The iterators that the open loops draw from, as far as a checkpoint is to hold them."""

    def is_read_again(self, iterator: Any) -> bool:
        """Whether a resume brings it to its place by reading it from the start."""
        return False


class Variable(NamedTuple):
    scope: Scope
    name: str
    value: Any


class Reach:
    """What a scan can see of the program's code. This base class sees none of it, as with `discover=False`."""

    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        #: Pairs of code and its globals: `running` for the frames, and `code` for all that the scan has followed.
        self.running: list[tuple[CodeType, dict[str, Any]]] = []
        self.code: list[tuple[CodeType, dict[str, Any]]] = []
        #: The globals and attributes that this code names.
        self.names: set[str] = set()

    def follow(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Variable]:
        """The globals that one of the user's functions brings into reach."""
        return iter(())

    def open(self, module: ModuleType) -> Iterator[Variable]:
        """The globals that holding one of the user's modules brings into reach."""
        return iter(())

    def callers(self) -> list[Scope]:
        """The variables of the user's functions and modules further out than the run."""
        return []

    def is_idle(self, scope: Scope, name: str) -> bool:
        """Whether none of the code in reach will read the variable."""
        return name in scope.dead or name in scope.idle

    def assigned_names(self) -> set[str]:
        """The globals and attributes that the code assigns to."""
        return set()

    def held_by_threads(self) -> Iterator[tuple[str, Any]]:
        """The variables of the user's code that runs in other threads, each with its thread's name."""
        return iter(())
