"""Lets services, such as experiment trackers, follow a run from launch to launch."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

from resumable._cpython.user_code import is_namesake
from resumable._credentials.known import to_hash
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.observers import Observer
from resumable._errors import MALFORMED, ResumeError
from resumable._protocols import Launch, Service
from resumable._state.base import clock
from resumable._storage.directory.history import MEMO
from resumable._storage.directory.identity import Notes, new_id
from resumable._storage.format.tensor_files import checksum
from resumable._system.entry_points import load_plugin, registered
from resumable._system.imports import watching_imports


def program_digest(file: str = "") -> str:
    """Of the script and its arguments."""
    script = Path(file or getattr(sys.modules["__main__"], "__file__", ""))
    return checksum(to_hash(sys.argv) + (script.read_bytes() if script.is_file() else b""))


class _Launch:
    """See the protocol `Launch`."""

    def __init__(self, context: Context, may_write: bool) -> None:
        self._may_write = may_write
        self._context, self._notes, self._process = context, Notes(context.store, program_digest()), os.getpid()
        self._named: Counter[str] = Counter()

    @property
    def is_first(self) -> bool:
        return not self._notes.earlier

    @property
    def is_repeating(self) -> bool:
        return not self.is_first and self._context.is_replaying

    @property
    def is_past_the_loops(self) -> bool:
        return self._context.phase in (Phase.AFTER, Phase.CLOSED)

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def note(self, key: str, default: str) -> str:
        self._notes.set(key, self._notes.now.get(key, default))
        return self._notes.now[key]

    def set_note(self, key: str, value: str) -> None:
        self._notes.set(key, value)

    def as_at_first(self, kind: str, value: Any) -> Any:
        key, text = self._place(kind), json.dumps(value)
        first = json.loads(self.note(key, text) if self._may_write else self._notes.earlier.get(key, text))
        if isinstance(first, str):
            clock.repeated_names.add(first)
        return first

    def name_here(self, kind: str) -> str:
        return checksum(f"{self.note('seed of names', new_id())} {self._place(kind)}".encode())

    def _place(self, kind: str) -> str:
        place = ascii([kind, self.is_past_the_loops, *((it.key, it.index) for it in list(self._context.levels))])
        self._named[place] += 1
        return f"{place} {self._named[place]}"


_launch: ContextVar[Callable[[], Launch]] = ContextVar("resumable_launch")


def this_launch() -> Launch:
    """For code inside a run."""
    return _launch.get()()


class Services(Observer):
    def __init__(self, context: Context, is_first_rank: bool) -> None:
        self._stack, self._is_first_rank = ExitStack(), is_first_rank
        self._launch = cache(partial(_Launch, context, is_first_rank))
        self._active: dict[str, Service] = {}
        #: The saved states of the services whose libraries have not been imported yet.
        self._waiting: dict[str, str] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._stack, watching_imports(registered("services") if self._is_first_rank else (), self._activate):
            self._stack.callback(_launch.reset, _launch.set(self._launch))
            yield

    def _activate(self, name: str) -> None:
        if is_namesake(name, "services"):
            return
        self._active[name] = load_plugin("services", name)(self._launch())
        self._stack.enter_context(self._active[name].running())
        self._load()

    def memos(self) -> dict[str, str]:
        states: dict[str, Any] = {name: service.state() for name, service in list(self._active.items())}
        return self._waiting | {name: json.dumps(state) for name, state in states.items() if state}

    def on_restore(self, memos: dict[str, str]) -> None:
        self._waiting = {name: text for name, text in memos.items() if name != MEMO}
        self._load()

    def _load(self) -> None:
        for name in self._waiting.keys() & self._active.keys():
            try:
                self._active[name].load(json.loads(self._waiting.pop(name)))
            except MALFORMED as error:
                raise ResumeError(
                    f"cannot restore what the checkpoint says of {name}: {error!r:.300}", page="trackers"
                ) from error
