"""Makes an unseeded script's set-up repeat itself. The first launch draws one seed, and each later one reads it."""

from __future__ import annotations

import os
import random
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NoReturn

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._errors import Damaged
from resumable._options import DRILL_VARIABLE
from resumable._state.builtin.randomness import entropy
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import Store
from resumable._system.entry_points import load_plugin, registered
from resumable._system.imports import watching_imports
from resumable._system.process import launched_rank

#: Hands a new seed on to the interpreter that is started with it.
_HANDED_ON = "RESUMABLE_LAUNCH_SEED"


class Seed:
    def __init__(self, store: Store, is_fresh: bool) -> None:
        # Unseeded ranks differ, so each has its own.
        rank = launched_rank()
        self._store, self._file = store, f"{PREFIX}seed-{rank}.txt"
        self._is_drilled = bool(os.environ.get(DRILL_VARIABLE))  # whose trials must all begin alike
        self._is_handed_on = _HANDED_ON in os.environ
        if self._is_handed_on:
            self._number = int(os.environ.pop(_HANDED_ON))
        elif self._is_drilled:
            self._number = 1 + rank
        else:
            self._number = (None if is_fresh else self._stored()) or secrets.randbits(64) + 1

    def _stored(self) -> int | None:
        if self._file not in self._store.listing(""):
            return None
        text = self._store.file("", self._file, 100).tobytes()
        if not text.strip().isdigit():
            raise Damaged(f"{self._store}/{self._file} holds no number. Delete it if the script seeds itself")
        return int(text)

    @property
    def is_new(self) -> bool:
        return self._stored() != self._number

    def keep(self) -> None:
        if not self._is_drilled:
            self._store.put(self._file, f"{self._number}\n".encode())

    @property
    def needs_a_new_interpreter(self) -> bool:
        """The hash seed, and so the order of a set of strings, is settled as Python starts."""
        callers = {module_of(frame).partition(".")[0] for frame in outward(sys._getframe())}
        is_the_command = len(sys.argv) > 1 and sys.orig_argv[1 - len(sys.argv) :] == sys.argv[1:]
        is_the_command &= callers <= {"resumable", "__main__", "runpy"}  # a debugger would lose its breakpoints
        is_random = os.environ.get("PYTHONHASHSEED", "random") in ("random", "") and not sys.flags.ignore_environment
        return is_the_command and is_random and not self._is_handed_on and os.name == "posix"

    def start_again(self) -> NoReturn:
        seeds = {_HANDED_ON: str(self._number), "PYTHONHASHSEED": str(self._number % (2**32 - 1) + 1)}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | seeds)

    @contextmanager
    def sowing(self) -> Iterator[None]:
        """Seeds each library as it is imported, so before the script could."""
        with ExitStack() as patches:
            entropy.append(random.Random(f"entropy {self._number}"))
            patches.callback(entropy.clear)
            sowers: dict[str, Callable[[Any, random.Random], object]] = {
                "random": lambda module, dice: _sow_python(module, dice, patches),
                "numpy.random": lambda module, dice: _sow_numpy(module, dice, patches),
            }

            def sow(name: str) -> None:
                dice = random.Random(f"{name} {self._number}")
                if name in sowers:
                    sowers[name](sys.modules[name], dice)
                else:
                    load_plugin("seeds", name)(dice.getrandbits(63))

            with watching_imports([*sowers, *registered("seeds")], sow):
                yield


def _sow_python(module: Any, dice: random.Random, patches: ExitStack) -> None:
    """Also each `Random()` that the user's code makes. One of a library's may be for names that must not repeat."""
    module.seed(dice.getrandbits(128))
    stock, process, fresh = module.Random.__init__, os.getpid(), entropy[0]

    @wraps(stock)
    def begin(self: Any, x: Any = None) -> None:
        is_the_users = os.getpid() == process and is_user_module(module_of(sys._getframe(1)))
        stock(self, fresh.getrandbits(128) if x is None and is_the_users else x)

    module.Random.__init__ = begin
    patches.callback(setattr, module.Random, "__init__", stock)


def _sow_numpy(module: Any, dice: random.Random, patches: ExitStack) -> None:
    """`default_rng()` takes its entropy from `randbits`. A forked worker must go on getting its own."""
    module.seed(dice.getrandbits(32))
    holder, process = module.bit_generator, os.getpid()
    stock, fresh = holder.randbits, entropy[0]
    holder.randbits = lambda bits: fresh.getrandbits(bits) if os.getpid() == process else stock(bits)
    patches.callback(setattr, holder, "randbits", stock)
