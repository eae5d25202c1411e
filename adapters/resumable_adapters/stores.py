"""For `Adapter.is_left_alone`: tells the files of a library's own store, wherever the user has put that."""

import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any


def is_at_work(*packages: str) -> bool:
    """Whether this thread has been called from one of these packages or modules."""
    prefixes = tuple(f"{package}." for package in packages)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame in frames)


def is_database_file(path: str, engines: Iterable[Any]) -> bool:
    """Whether one of these engines of SQLAlchemy's has its SQLite database there. Its pool keeps the file open."""
    names = (it.url.database for it in engines if it.name == "sqlite" and it.url.database)
    databases = {os.path.realpath(name.removeprefix("file:")) for name in names}
    return path.removesuffix("-wal").removesuffix("-journal") in databases
