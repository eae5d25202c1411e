"""What an adapter is told of settings that the user has changed between a save and its resume."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resumable._protocols.handler import Handler


@dataclass
class Edit:
    """One of `Handler.settings`, as set-up code gave it in the saved run and gives it now."""

    #: Of a text, only a hash is left.
    was: Any
    now: Any
    #: The program's code, arguments or config differ too. If not, set-up code may just have loaded something.
    is_deliberate: bool
    #: `ignore=` names it, so the program's value holds whatever the loops have done.
    is_ignored: bool = False
    #: An adapter sets these: that the new value has taken effect, and anything more that the user should know.
    is_merged: bool = False
    outcome: str = ""


#: The name of the edit of an object that `anew=` has left as it was set up. It `was` its saved counts, by name.
ANEW = "<anew>"
#: The handler of each object from set-up, with its edits by name.
Edits = list[tuple[Handler, dict[str, Edit]]]
#: Called after the restore. It is given what a count of steps has become, which differs with another batch size.
Merge = Callable[[Callable[[int], int]], None]
