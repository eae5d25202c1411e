"""What a run was set up with, and how a rerun differs from it."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import xxhash

from resumable._errors import ResumeError
from resumable._protocols import Role
from resumable._state import slots
from resumable._state.discovery import Kind, Node, Scan, is_atom
from resumable._state.tracker import Tracker

_CONFIG = re.compile(r"(.*_)?(cfg|conf|config|args|opts?|options|hp|hparams|params|settings|flags)", re.I)
_LIMIT = re.compile(r"epoch|step|iter|patience|limit|max|budget|until|stop|target", re.I)

#: By path: `[kind, value]`. The kinds are `setting`; `turn`, the variable of a `for` around the run;
#: `object`, what a saved object was made with; `shape`, the same for a data source; and `data`, the hash
#: of an array or a long container (`argument data` if it was passed in).
Settings = dict[str, list[Any]]


def _shown(value: Any) -> Any:
    """Numbers as they are; text only as a hash, since it may be a secret."""
    if isinstance(value, tuple | list):
        return [_shown(item) for item in value]
    if value is None or type(value) in (bool, int):
        return value if value is None or abs(value) < 2**63 else hex(value)
    if isinstance(value, str | bytes | PurePath):
        return f"text #{xxhash.xxh3_64_hexdigest(ascii(value).encode())[:8]}"
    return str(value) if is_atom(value) else type(value).__name__


def read_settings(scan: Scan, tracker: Tracker) -> Settings:
    found: Settings = {}
    visited: set[Node] = set()
    waiting = list(_roots(scan))
    for path, value, kind in waiting:
        node = scan.node(value)
        if node is None or (node.kind is Kind.BULK and not node.large and type(value) is list):
            found[path] = [kind, _shown(value)]
        elif node.kind in (Kind.BULK, Kind.ARRAY) and (known := tracker.known(node)) and known.digest:
            found[node.path] = ["argument data", known.digest]
        elif node.kind is Kind.SLOTS and node not in visited:
            visited.add(node)
            # In any other object, such as a trainer, texts and floats are often run names and times.
            is_config = isinstance(value, dict | list) or _is_config(path, value)
            for key, item in node.slots.items():
                if not callable(item) and (is_config or type(item) in (int, bool) or scan.node(item)):
                    waiting.append((slots.join(path, key), item, kind))
    for node in scan.nodes:
        known = tracker.known(node)
        if known is not None and known.digest is not None and (node.array or node.large):
            found.setdefault(node.path, ["data", known.digest])
        found |= object_settings(node)
    return found


def _roots(scan: Scan) -> Iterator[tuple[str, Any, str]]:
    for node in scan.nodes:
        for key, value in node.slots.items() if node.kind is Kind.SCOPE else ():
            scope, name, path = node.value, key[1], slots.join(node.path, key)
            if name in scope.targets:
                yield path, value, "turn"
            elif (name in scope.arguments or name.isupper() or _is_config(name, value)) and not callable(value):
                yield path, value, "setting"


def object_settings(node: Node) -> Settings:
    settings = node.handler.settings() if node.handler else {}
    kind = "shape" if node.handler and node.handler.role is Role.DATA else "object"
    return {f"{node.path}.{name}": [kind, _shown(value)] for name, value in settings.items()}


def _is_config(path: str, value: Any) -> bool:
    is_named = _CONFIG.fullmatch(path.rpartition(".")[2]) is not None
    return is_named or isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value))


@dataclass
class Difference:
    path: str
    kind: str
    saved: Any
    found: Any
    saved_wins: bool

    @property
    def is_data(self) -> bool:
        return self.kind.endswith("data")

    @property
    def is_limit(self) -> bool:
        """Whether this looks like a limit that was raised, rather than the next job of a sweep."""
        return self.kind == "setting" and _LIMIT.search(self.path.rpartition(".")[2]) is not None

    def plainly(self) -> str:
        if self.is_data:
            return f"the data in {self.path} differs from the first run's"
        return f"{self.path} was {self.saved} and is {self.found}"

    def __str__(self) -> str:
        if self.is_data:
            return f"{self.plainly()}; seed whatever builds or splits it"
        winner = f"the saved {self.saved} replaces" if self.saved_wins else "the run goes on with"
        return f"{self.path} was {self.saved}; {winner} the program's {self.found}"


def compare_settings(saved: Settings, found: Settings, restored: set[str]) -> list[Difference]:
    """`restored` holds the paths that the checkpoint overwrites anyway."""
    return [
        Difference(path, kind, saved[path][1], value, kind == "object" or path in restored)
        for path, (kind, value) in found.items()
        if path in saved and saved[path][1] != value and not (kind.endswith("data") and path in restored)
    ]


def refuse_reuse(directory: str, changes: list[Difference]) -> None:
    """For a run that has ended: these changes mean that another job has come to its directory."""
    if listed := "; ".join(change.plainly() for change in changes if change.kind != "data"):
        raise ResumeError(
            f"{directory} holds a finished run with other settings ({listed}). Give each job of a sweep or a "
            "k-fold its own directory, or list a setting that does not matter in ignore=."
        )
