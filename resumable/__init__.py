"""Wrap the loops of a trainer, kill it anywhere, and run it again: the result is bit-identical."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from resumable._errors import InexactWarning, ResumeError, SaveError, Stopped
    from resumable._logs import LogFile
    from resumable._loops.cycle import cycle
    from resumable._loops.drop_in import tqdm as tqdm
    from resumable._loops.drop_in import trange as trange
    from resumable._loops.loop import Loop, loop, show
    from resumable._progress import Progress
    from resumable._protocols import Adapter, Bar, Stateful
    from resumable._run import Run, checkpointed, current
    from resumable._storage.directory.load import load
    from resumable._storage.directory.store import Store
    from resumable._storage.reading.checkpoint import Checkpoint

# Without `tqdm` and `trange`: `from resumable import *` must not replace the real ones in a script.
__all__ = [
    "Adapter",
    "Bar",
    "Checkpoint",
    "InexactWarning",
    "LogFile",
    "Loop",
    "Progress",
    "ResumeError",
    "Run",
    "SaveError",
    "Stateful",
    "Stopped",
    "Store",
    "checkpointed",
    "current",
    "cycle",
    "load",
    "loop",
    "show",
]

_HOMES = {
    "_errors": "InexactWarning ResumeError SaveError Stopped",
    "_logs": "LogFile",
    "_loops.cycle": "cycle",
    "_loops.drop_in": "tqdm trange",
    "_loops.loop": "Loop loop show",
    "_progress": "Progress",
    "_protocols": "Adapter Bar Stateful",
    "_run": "Run checkpointed current",
    "_storage.reading.checkpoint": "Checkpoint",
    "_storage.directory.load": "load",
    "_storage.directory.store": "Store",
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Loads on first use: every spawned worker imports the training script, and needs none of this."""
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return " ".join(_HOMES.values()).split()
