"""Checks what the library assumes of the interpreter's insides, before it reads or writes any of them."""

import platform
import sys

from resumable._cpython import fields, suspended
from resumable._errors import ResumeError
from resumable._state.builtin import ndarrays
from resumable._state.codec import sets


def require_known_layouts() -> None:
    checks = {"a set": sets.has_known_layout, "an array": ndarrays.has_known_layout}
    checks |= {"a generator": suspended.has_known_layout, "an iterator": fields.has_known_layout}
    for what, is_known in checks.items():
        if sys.implementation.name != "cpython" or not is_known():
            raise ResumeError(
                f"{platform.python_implementation()} {platform.python_version()} does not lay out {what} in memory as "
                "resumable expects, so a save could be wrong. Upgrade resumable, or use CPython 3.11 to 3.14.",
                page="library-version",
            )
