"""Keeps a drill out of the user's experiment trackers, from the interpreter's start and so outside any run too.

It imports only the standard library until the command imports a tracker.
"""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import entry_points
from typing import Any

_JOURNAL = "RESUMABLE_DRILL_JOURNAL"  # as in `writes.py`
#: Held until the process ends.
_patches = ExitStack()


def install(watching_imports: Callable[..., Any]) -> None:
    if _JOURNAL in os.environ:
        services, scratch = entry_points(group="resumable.services"), json.loads(os.environ[_JOURNAL])[0]

        def isolate(name: str) -> None:
            from resumable._cpython.user_code import is_namesake

            if not is_namesake(name, "services"):
                _patches.enter_context(services[name].load().isolated(tempfile.mkdtemp(dir=scratch)))

        _patches.enter_context(watching_imports(services.names, isolate))
