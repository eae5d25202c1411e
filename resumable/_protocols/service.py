"""What carries a run on outside the process."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol


class Launch(Protocol):
    """One launch of a run, as a `Service` sees it."""

    @property
    def is_first(self) -> bool:
        """Whether no earlier launch has left a note, so that this one counts as the first."""

    @property
    def is_repeating(self) -> bool:
        """The code that is running ran before the checkpoint, in an earlier launch."""

    @property
    def is_past_the_loops(self) -> bool:
        """The top-level loop has ended."""

    @property
    def is_inherited(self) -> bool:
        """This is a forked child, which is no part of the run."""

    def note(self, key: str, default: str) -> str:
        """Returns the note under `key`, first storing `default` if there is none. Notes last without a checkpoint."""

    def set_note(self, key: str, value: str) -> None: ...

    def as_at_first(self, kind: str, value: Any) -> Any:
        """What the first launch gave here, at the same point of the program. It is data that `json` can write."""

    def name_here(self, kind: str) -> str:
        """A name for a thing that the program opens now. Every launch gets the same at the same point."""


class Service:
    """Carries a run on in something outside the process, such as an experiment tracker. Only rank 0 has one."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def running(self) -> AbstractContextManager[object]:
        """Held from the run's start, or from the import of its module, to the run's end."""
        return nullcontext()

    def state(self) -> Any:
        """What a checkpoint is to keep, as data that `json` can write."""
        return None

    def load(self, state: Any) -> None:
        """Restores what `state` returned. It is called once a resume has reached its save point."""

    @staticmethod
    def isolated(folder: str) -> AbstractContextManager[object]:
        """Held for the whole of a drill's process. What would go to the user's service goes to `folder`, or nowhere."""
        return nullcontext()
