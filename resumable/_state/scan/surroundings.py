"""The settings of the whole process, as variables: the environment, the working directory, the frameworks' switches."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._credentials.known import Credentials, in_environment
from resumable._credentials.rule import is_weak_credential
from resumable._plugins import adapters
from resumable._protocols import Switch
from resumable._state.base.scopes import Scope
from resumable._system.patching import in_os

SURROUNDINGS = "<process>"
_VARIABLE = re.compile(r"os\.environ\[(.*)\]", re.DOTALL)
#: The modules through which `os.environ` reaches `os.putenv`.
_GO_BETWEENS = ("os", "collections.abc", "_collections_abc", __name__)


class Surroundings(Scope):
    """Of the environment, only what the user's code sets is state. A library's entries may name a socket or a pid."""

    holds_settings = False

    def __init__(self, credentials: Credentials) -> None:
        super().__init__(SURROUNDINGS, "", {})
        self._credentials = credentials
        self._variables: dict[str, None] = {}
        self._first_directory = _directory()

    def _switches(self) -> dict[str, Switch]:
        found = {"os.getcwd()": Switch(self._read_directory, self._change_directory)}
        for name in list(self._variables):
            found[f"os.environ[{name}]"] = Switch(partial(os.environ.get, name), partial(_set_variable, name))
        for adapter in adapters():
            found |= adapter.switches()
        return found

    def read(self) -> dict[str, Any]:
        # No reference can stand for these, and they may not be written. A rerun has its own.
        weak = [it for it in list(self._variables) if it in os.environ and is_weak_credential(it, os.environ[it])]
        left_out = {f"os.environ[{name}]" for name in weak}
        return {name: switch.read() for name, switch in self._switches().items() if name not in left_out}

    def write(self, name: str, value: Any) -> None:
        if variable := _VARIABLE.fullmatch(name):
            self._variables[variable[1]] = None
        switch = self._switches().get(name)
        # A switch is missing if its framework is first imported further on in the loops.
        if switch is not None and switch.read() != value:
            switch.write(value)

    def has(self, name: str) -> bool:
        """No name of the program's is among these, which are all dotted."""
        return "." in name

    def _read_directory(self) -> str | None:
        """Relative to the first if it lies below that, so that the job may be moved as a whole."""
        first, now = self._first_directory, _directory()
        if first is not None and now is not None and f"{now}{os.sep}".startswith(f"{first}{os.sep}"):
            return os.path.relpath(now, first)
        return now

    def _change_directory(self, path: str | None) -> None:
        if path is None:
            return
        try:
            os.chdir(os.path.join(self._first_directory or "", path))
        except OSError as error:
            raise ValueError(f"the loops had gone into the folder {path}, so put it back: {error}") from error

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes which environment variables the user's code sets or removes."""
        with in_os("putenv", self._noting(os.putenv)), in_os("unsetenv", self._noting(os.unsetenv)):
            yield

    def _noting(self, stock: Callable[..., None]) -> Callable[..., None]:
        @wraps(stock)
        def noting(key: str | bytes, *value: Any) -> None:
            stock(key, *value)
            callers = (module for module in map(module_of, outward(sys._getframe())) if module not in _GO_BETWEENS)
            name = os.fsdecode(key)
            if value:
                self._credentials.notice_new([in_environment(name, os.fsdecode(*value))])
            if is_user_module(next(callers, "os")):
                self._variables[name] = None

        return noting


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted, so there is nowhere to go back to
        return None


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
