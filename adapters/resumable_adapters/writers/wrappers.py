"""Wrappers for `patch.around` that find the path among a call's arguments."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from resumable.adapter import is_looping, warn_of_loss, writing

Wrapper = Callable[..., Any]
How = Literal["empties", "replaces", "edits"]

_HDF5_MODES: dict[str, How] = {"w": "empties", "w-": "empties", "x": "empties", "a": "edits", "r+": "edits"}


def local_path(value: Any) -> str | None:
    """None for a URL, a buffer or an open file."""
    if type(value).__name__ == "EagerTensor":
        value = value.numpy()
    if not isinstance(value, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(value).removeprefix("file://")
    return None if "://" in path or "\0" in path else os.path.expanduser(path)


def writing_if_local(value: Any, how: How) -> AbstractContextManager[None]:
    path = local_path(value)
    return writing(path, how) if path else nullcontext()


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)


def writes(place: int, name: str, how: How = "empties") -> Wrapper:
    """For a function that takes its path at this place, or by this name. A method's `self` counts."""

    def write(stock: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        with writing_if_local(_argument(args, kwargs, place, name), how):
            return stock(*args, **kwargs)

    return write


def safetensors_file(stock: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Version 0.8 renames a draft over the file. "edits" costs a copy, but is right whatever an earlier one does."""
    version = [int(number) for number in re.findall(r"\d+", sys.modules["safetensors"].__version__)]
    return writes(1, "filename", "replaces" if version >= [0, 8] else "edits")(stock, *args, **kwargs)


def hdf5_file(stock: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    how = _HDF5_MODES.get(str(_argument(args, kwargs, 2, "mode")))
    if how is None or not kwargs.get("backing_store", True):
        return stock(*args, **kwargs)
    return writes(1, "name", how)(stock, *args, **kwargs)


def arrow_dataset(stock: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Arrow names these files only once it has written them. Redone steps write over them, unless names are random."""
    if is_looping() and re.search(r"[0-9a-f]{32}", kwargs.get("basename_template") or ""):
        warn_of_loss(
            "the loops add files with random names to an Arrow dataset, so the steps that a resume does again would "
            'be in it twice. Name them after the step, as with basename_template=f"{step}-{{i}}.parquet".',
            page="files",
        )
    return stock(*args, **kwargs)
