"""What teaches the core a library that has the training loop inside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from resumable._protocols.service import Launch


class TrainingLoop(NamedTuple):
    """One `for` or `while` statement in a library."""

    #: As in "package.module:Class.method". It must have been imported by the time that training is called.
    function: str
    #: How the statement begins, such as "for epoch in ". It must be the only one in the function to begin so.
    start: str
    name: str


class Library:
    """Says which of a library's loops matter. They are then wrapped, and their functions' variables are saved.

    It is made for the module that has its `entry`, and may be before that is imported. So it imports no library.
    """

    #: For messages, such as "Keras's fit".
    name = ""
    #: The method that a user calls to train, and the names that its class has had.
    entry = ""
    classes: tuple[str, ...] = ("Trainer",)
    #: A program may use the library if it imports one of these packages, and has a name that ends in one of `signs`.
    packages: tuple[str, ...] = ()
    signs: tuple[str, ...] = ("",)
    #: The variables of the loops' functions that need no saving, since each step makes them again.
    unsaved: frozenset[str] = frozenset()

    def __init__(self, module: str) -> None:
        self.module = module

    def shapes(self) -> list[list[TrainingLoop]]:
        """The loops of each release that is known. The first shape that fits is used."""
        raise NotImplementedError

    def train(self, entry: Callable[..., Any], launch: Launch, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the entry, with whatever must be patched for that."""
        return entry(trainer, *args, **kwargs)

    def sizes(self, variables: dict[str, Any]) -> dict[str, int]:
        """A step's `batch_size` on one rank, the batches `accumulated` in it, and the `ranks`. See `share_anew`."""
        return {}

    def share_anew(self, variables: dict[str, Any], done: int) -> dict[str, Any] | None:
        """With other sizes, brings the innermost loop's data to where so many steps are done. None if it cannot.

        It returns the values of the variables that depend on the sizes, which a restore then leaves alone.
        """
        return None

    def before_a_look(self, variables: dict[str, Any]) -> None:
        """Called between two steps, before the program is saved or restored, with those of each loop's function."""
