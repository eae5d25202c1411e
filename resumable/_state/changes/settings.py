"""What a run was set up with, and how a rerun differs. Settings are recognized by type and value, not by name."""

from __future__ import annotations

import os
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

import xxhash

from resumable._consent import refuse_inexact
from resumable._cpython.looking import defines, is_a, text_of
from resumable._credentials.known import HIDDEN, hide
from resumable._errors import ResumeError, warn
from resumable._plugins import ask, live_array
from resumable._progress import to_metric
from resumable._protocols import Adapter, Role
from resumable._records import Settings
from resumable._state.base import slots
from resumable._state.base.clock import is_clock_reading, is_stamped_output
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.tree import is_atom
from resumable._state.iterators import live
from resumable._state.scan import reading
from resumable._state.scan.graph import Scan

#: An argument of the function that holds the run, or a value in a config.
SETTING = "setting"
#: The variable of a `for` around the run.
TURN = "turn"
#: A setting that a saved object was made with (`OBJECT`), or that a data source was (`SHAPE`).
OBJECT, SHAPE = "object", "shape"
#: Any other plain value that the loops read.
VALUE = "value"
#: A number inside an object, a closure or a pytree. Only an edit makes it matter that it differs.
ATTRIBUTE = "attribute"
#: The hash of an array or a long container (`DATA`), or of one that is an argument or in a config (`GIVEN_DATA`).
DATA, GIVEN_DATA = "data", "argument data"
_UNREAD = ""
#: The source whose settings are the sizes of a library's steps.
TRAINER = "the trainer"

_READABLE, _LONGEST_PATH = " is ", 1000
MAX_SETTINGS = 10_000
_BEHAVIOUR = ("__iter__", "__next__", "__getitem__", "__len__", "__enter__")


def shown(value: Any, depth: int = 0) -> Any:
    """The form in which a setting is stored: numbers as they are, and text as a hash, since it may be a secret."""
    if is_a(value, tuple | list) and depth < 8:
        return [shown(item, depth + 1) for item in slots.items(value)]
    if value is None or type(value) is bool or type(value) is int:
        return value if value is None or abs(value) < 2**63 else hex(value)
    if is_a(value, str | bytes | PurePath):
        text = hide(text_of(value, repr)).encode("ascii", "backslashreplace")
        hashed = f"text #{xxhash.xxh3_64_hexdigest(text)[:8]}" + f" with a {HIDDEN}" * (HIDDEN.encode() in text)
        return hashed + _READABLE + hide(repr(str(value))) if _is_a_path(value) else hashed
    return text_of(value, str) if is_atom(value) else type(value).__name__


def _is_a_path(value: Any) -> bool:
    """Of something that is there, or in a folder that is. That is no secret."""
    if type(value) is not str and not is_a(value, PurePath):
        return False
    text = os.path.expanduser(value) if 0 < len(str(value)) < _LONGEST_PATH and "\0" not in str(value) else ""
    return os.path.exists(text) or os.path.isdir(os.path.dirname(text).rstrip(os.sep))


def without_paths(setting: Any) -> Any:
    """Whether a text is a path may differ from launch to launch. Its hash does not."""
    if type(setting) is list:
        return list(map(without_paths, setting))
    return setting.partition(_READABLE)[0] if type(setting) is str and setting.startswith("text #") else setting


def is_same(first: Any, second: Any) -> bool:
    return bool(without_paths(first) == without_paths(second))


def as_a_value(setting: Any) -> Any:
    """The way back from `shown`, for numbers and tuples of them."""
    if type(setting) is list:
        return tuple(map(as_a_value, setting))
    with suppress(ValueError):
        if type(setting) is str:
            return int(setting, 16) if "0x" in setting else float(setting)
    return setting


def _readable(setting: Any) -> Any:
    if type(setting) is list:
        return f"[{', '.join(str(_readable(item)) for item in setting)}]"
    return setting.partition(_READABLE)[2] or setting if type(setting) is str else setting


def _is_config(value: Any) -> bool:
    """Whether `value` is a config: it only holds named values, or is a proxy that answers to any key and attribute."""
    cls = value if is_a(value, type) else type(value)
    if is_a(value, dict):
        return all(type(key) is str for key, _ in slots.pairs(value))
    if issubclass(cls, Mapping | Namespace | types.SimpleNamespace) or defines(cls, "__dataclass_fields__"):
        return True
    own = (it for base in cls.__mro__ for name, it in vars(base).items() if name[:2] != "__" or name in _BEHAVIOUR)
    has_methods = (callable(value) and cls is not value) or any(type(it) is types.FunctionType for it in own)
    is_proxy = defines(cls, "__getattr__") and defines(cls, "__getitem__")
    return not issubclass(cls, reading.CONTAINERS) and (is_proxy or not has_methods)


class _Reader:
    def __init__(self, scan: Scan, tracker: Tracker) -> None:
        self._scan, self._tracker = scan, tracker
        self._visited: set[tuple[Node, bool]] = set()
        self.found: Settings = {}
        self.stamped: dict[str, str] = {}

    def read(self) -> Settings:
        waiting = deque(self._variables())
        while waiting and len(self.found) < MAX_SETTINGS:
            waiting += self._visit(*waiting.popleft())
        for node in self._scan.nodes:
            self.found |= object_settings(node)
        for scope in self._scan.reach.scopes:
            sizes = scope.library.sizes(scope.read()) if scope.library else {}
            self.found |= {f"{TRAINER}.{name}": (SHAPE, size) for name, size in sizes.items()}
        attributes = islice((found for node in self._scan.nodes for found in _attributes(node)), MAX_SETTINGS)
        return self.found | {path: setting for path, setting in attributes if path not in self.found}

    def _variables(self) -> Iterator[tuple[str, Any, str]]:
        for node in self._scan.nodes:
            for key, value in node.slots.items() if node.kind is Kind.SCOPE and node.value.holds_settings else ():
                scope, name = node.value, key[1]
                is_read = not self._scan.reach.is_idle(scope, name)
                kind = TURN if name in scope.targets else SETTING if name in scope.arguments else VALUE * is_read
                yield slots.join(node.path, key), value, kind

    def _note(self, path: str, kind: str, setting: Any) -> None:
        if kind != _UNREAD and self.found.get(path, (VALUE,))[0] in (VALUE, DATA):
            self.found[path] = kind, setting

    def _visit(self, path: str, value: Any, kind: str) -> Iterable[tuple[str, Any, str]]:
        """Notes a value, or returns what is inside it."""
        node, is_given = self._scan.node(value), kind in (SETTING, TURN)
        if node is None or (node.kind is Kind.WHOLE and not node.is_large and type(value) is list):
            self._note_plain(path, value, kind)
            return ()
        if (node, is_given) in self._visited:
            return ()
        self._visited.add((node, is_given))
        if self._note_if_data(node, kind):
            return ()
        if node.kind is Kind.REDUCED and node.content and live.is_data(node.content[1]):
            return self._held_by_iterator(node, kind)
        if (config := ask(Adapter.settings, value)) is not None:
            for name, item in config.items():
                self._note(f"{node.path}.{name}", SETTING, shown(item))
            return ()
        return self._places(node, kind) if type(value) is not types.FunctionType else ()

    def _held_by_iterator(self, node: Node, kind: str) -> Iterator[tuple[str, Any, str]]:
        """A resume gives a generator its saved arguments. So with `batches(data, size=64)` for 32, the data differs."""
        if kind == _UNREAD:
            return
        for name, value in live.arguments(node.content[1]).items():
            if is_atom(value) and not is_clock_reading(value):
                self._note(f"{node.path}.{name}", DATA, shown(value))
        yield from ((path, item, VALUE) for path, item in node.links.items() if not callable(item))

    def _note_plain(self, path: str, value: Any, kind: str) -> None:
        if not is_clock_reading(value):
            self._note(path, kind, shown(value))
        elif kind != _UNREAD and is_stamped_output(value):  # out = f"runs/{datetime.now():%H%M}"
            self.stamped.setdefault(str(value), path)

    def _note_if_data(self, node: Node, kind: str) -> bool:
        """An array or a large container is noted by its hash."""
        data_kind = GIVEN_DATA if kind in (SETTING, TURN) else DATA
        if node.array is not None and node.array.is_transient:  # it cannot change, so the tracker has no hash of it
            if kind != _UNREAD:
                self._note(node.path, data_kind, node.array.digest())
            return True
        known = self._tracker.known(node)
        if known is None or not known.digest or not (node.array or node.is_large) or node.kind is Kind.SEALED:
            return False
        # Format 1 hashed a table differently. The suffix keeps this hash from being compared with one of those.
        path = node.path + "[...]" * (node.kind is Kind.TABLE)
        self._note(path, data_kind, f"{known.steady_digest} with a {HIDDEN}" if known.steady_digest else known.digest)
        return True

    def _places(self, node: Node, kind: str) -> Iterator[tuple[str, Any, str]]:
        value, names = node.value, self._scan.reach.names
        is_config = node.kind is Kind.SLOTS and _is_config(value)
        is_data = node.handler.role is Role.DATA if node.handler else bool(ask(Adapter.is_transparent, value))
        for key, item in node.slots.items():
            path = slots.join(node.path, key)
            if is_config:
                yield path, item, TURN if kind == TURN else SETTING
            elif key[0] == "item":
                yield path, item, kind
            elif key[1] in names or (is_data and not is_atom(item)):
                yield path, item, VALUE if kind != _UNREAD else kind


def read_settings(scan: Scan, tracker: Tracker) -> tuple[Settings, list[str]]:
    """The settings, and a warning if one of them will lead a rerun to other files."""
    reader = _Reader(scan, tracker)
    settings = reader.read()
    return settings, [
        f"{path} is {place!r}, a name with a time stamp, so a resume will read and write its files somewhere else. "
        f"Give it a name that stays the same; or, if that does not matter, pass ignore={list(reader.stamped.values())}."
        for place, path in list(reader.stamped.items())[:1]
    ]


def _attributes(node: Node) -> Iterator[tuple[str, tuple[str, Any]]]:
    """The numbers in an object with a `state_dict` or in a closure, and those that a pytree has as arrays."""
    is_stateful = node.handler is not None and node.handler.role is Role.PLAIN and not node.handler.settings()
    has_numbers = is_stateful or type(node.value) is types.FunctionType
    for key, value in node.slots.items() if (has_numbers or type(node.value) is dict) and not node.is_bystander else ():
        if not has_numbers and as_a_number(value) is value:
            continue
        value = as_a_number(value)
        numbers = value if type(value) is list and len(value) < 100 else [value]
        if numbers and all(type(it) in (bool, int, float) and not is_clock_reading(it) for it in numbers):
            yield slots.join(node.path, key), (ATTRIBUTE, shown(value))


def as_a_number(value: Any) -> Any:
    """For an array of one number that cannot change, as the rate is that Optax's `inject_hyperparams` keeps."""
    array = None if is_atom(value) else live_array(value)
    return to_metric(value) if array is not None and array.is_transient and not array.shape else value


def _is_a_layer(node: Node) -> bool:
    return node.owner is not None and node.handler is not None and node.handler.role is Role.WEIGHTS


def object_settings(node: Node) -> Settings:
    settings = node.handler.settings() if node.handler and not _is_a_layer(node) else {}
    kind = SHAPE if node.handler and node.handler.role is Role.DATA else OBJECT
    return {f"{node.path}.{name}": (kind, shown(value)) for name, value in settings.items()}


@dataclass
class Difference:
    path: str
    kind: str
    saved: Any
    found: Any
    #: The checkpoint has a value for it.
    is_restored: bool

    @property
    def is_data(self) -> bool:
        return self.kind in (DATA, GIVEN_DATA)

    def plainly(self) -> str:
        if self.is_data:
            return f"the data in {self.path} differs from the first run's"
        return f"{self.path} was {_readable(self.saved)} and is {_readable(self.found)}"


def compare_settings(saved: Settings, found: Settings, restored: set[str]) -> list[Difference]:
    """`restored` holds the paths that the checkpoint overwrites anyway."""
    return [
        Difference(path, kind, saved[path][1], value, kind == OBJECT or path.removesuffix("[...]") in restored)
        for path, (kind, value) in found.items()
        if path in saved and not is_same(saved[path][1], value)
    ]


def refuse_reuse(directory: str, changes: list[Difference]) -> None:
    """For a finished run: raises if the changes show that another job uses its directory, or that one may."""
    changes = [change for change in changes if change.kind != ATTRIBUTE]
    remedy = (
        "Give each job of a sweep or a k-fold its own directory, or list a setting that does not matter in ignore=."
    )
    if listed := _listed(change for change in changes if change.kind not in (DATA, VALUE)):
        raise ResumeError(
            f"{directory} holds a finished run with other settings ({listed}). {remedy}", page="finished-run"
        )
    if listed := _listed(change for change in changes if change.kind == VALUE):
        refuse_inexact(
            f"{directory} holds a finished run, whose result this job would get, but {listed}",
            remedy,
            page="finished-run",
        )


def _listed(changes: Iterable[Difference]) -> str:
    return "; ".join([change.plainly() for change in changes][:12])


@dataclass
class Retrace:
    """A run that ended by `break` is run again with other settings.

    If it goes past its old end, the user has raised a limit. If not, it is another job in the same directory.
    It saves nothing until it has gone past that end.
    """

    changes: list[Difference]
    #: The items that each loop had done at the old end.
    steps: dict[str, int]

    def is_passed(self, steps: Mapping[str, int]) -> bool:
        return any(step > self.steps.get(key, 0) for key, step in steps.items())


def retrace(directory: str, changes: list[Difference], steps: dict[str, int] | None) -> Retrace | None:
    """Refuses changes that cannot be a raised limit, and returns a `Retrace` for those that may be one.

    `steps` is None for format 1, which did not record where a run ended.
    """
    refuse_reuse(directory, [change for change in changes if change.kind not in (SETTING, VALUE)])
    doubtful = [change for change in changes if change.kind in (SETTING, VALUE)]
    if doubtful and steps is None:
        warn(f"{directory} holds a finished run, which goes on although {_listed(doubtful)}", page="finished-run")
    return Retrace(doubtful, steps) if doubtful and steps is not None else None
