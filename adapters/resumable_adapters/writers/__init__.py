"""Tells the run of what libraries do to files from C, where Python does not hear it.

This package is loaded as a library is, perhaps in the middle of another's import. So it imports none of them.
"""

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from resumable.adapter import notify
from resumable_adapters.patch import around
from resumable_adapters.writers.table import WRITERS


@contextmanager
def hearing(module: str) -> Iterator[None]:
    """Wraps the writers of a module that has been imported."""
    with ExitStack() as patches:
        for place, wrapper in WRITERS[module].items():
            owner, _, name = place.rpartition(".")
            try:
                patches.enter_context(around(pkgutil.resolve_name(owner), name, wrapper))
            except (AttributeError, ImportError) as error:
                message = f"a resume will not undo what {place} writes, as this version of it is unknown: {error}"
                notify(message, page="library-version")
        yield
