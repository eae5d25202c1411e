"""Lets code that runs again make a folder that could not be taken away, as it holds files that must stay."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from resumable._system.patching import in_os


@contextmanager
def making_again(folders: set[str]) -> Iterator[None]:
    """`os.mkdir` succeeds once for each of these, which may be added to meanwhile."""
    stock = os.mkdir

    @wraps(stock)
    def mkdir(path: Any, *arguments: Any, **options: Any) -> None:
        try:
            stock(path, *arguments, **options)
        except FileExistsError:
            if (real := os.path.realpath(os.fsdecode(path))) not in folders:
                raise
            folders.discard(real)

    with in_os("mkdir", mkdir):
        yield
