"""Paths as people type them."""

import os
import re
from pathlib import Path

from resumable._errors import caution

_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")


def local_path(text: str) -> Path:
    return Path(os.path.expandvars(text)).expanduser().absolute()


def warn_of_unset_variable(text: str) -> None:
    unset = _VARIABLE.search(expanded := os.path.expandvars(text))
    if unset and unset[1] not in os.environ and not os.path.lexists(local_path(expanded)):
        caution(f"{unset[0]} is not set, so {text!r} is taken as it is written.", "bad-option", UserWarning)
