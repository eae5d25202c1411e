"""Wrap the loops of a trainer, kill it anywhere, and run it again: the result is bit-identical."""

from resumable._errors import InexactWarning, ResumeError, SaveError, Stopped
from resumable._logs import LogFile
from resumable._loops.cycle import cycle
from resumable._loops.loop import Loop, loop, show
from resumable._progress import Progress
from resumable._protocols import Adapter, Bar, Stateful
from resumable._run import Run, checkpointed, current
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.load import load
from resumable._storage.store import Store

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
