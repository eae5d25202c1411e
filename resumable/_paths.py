"""Paths as people type them."""

import os
import re
from pathlib import Path

from resumable._errors import caution

_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")


def expand_variables(text: str) -> str:
    """`$HOME/runs`, as a shell reads it. Release 1.0 made a folder named `$HOME`, so one that exists still counts."""
    first = _VARIABLE.search(text)
    if first is None or os.path.lexists(
        os.path.expanduser(text[: first.end()] + text[first.end() :].partition("/")[0])
    ):
        return text
    return os.path.expandvars(text)


def local_path(text: str) -> Path:
    return Path(expand_variables(text)).expanduser().absolute()


def warn_of_unset_variable(text: str) -> None:
    unset = _VARIABLE.search(expanded := expand_variables(text))
    if unset and unset[1] not in os.environ and not os.path.lexists(local_path(expanded)):
        caution(f"{unset[0]} is not set, so {text!r} is taken as it is written.", "bad-option", UserWarning)
