"""`tf.io.gfile` and `tf.train.Checkpoint`. A deed on a path raises the audit event that Python's own call would."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from resumable.adapter import writing
from resumable_adapters.writers import events
from resumable_adapters.writers.wrappers import Wrapper, local_path, writing_if_local

FILE_IO = "tensorflow.python.lib.io._pywrap_file_io"
#: In an audit event, for a path that is not relative to a folder's descriptor.
_NO_FOLDER = -1


def open_file(stock: Wrapper, path: bytes, mode: bytes, *rest: Any) -> Any:
    if events.is_being_begun(os.fsdecode(path)):  # it is followed as a log, which needs no copy
        return stock(path, mode, *rest)
    with writing_if_local(path, "edits" if b"a" in mode else "empties"):
        return stock(path, mode, *rest)


def rename(stock: Wrapper, path: bytes, target: bytes, may_overwrite: bool, *rest: Any) -> Any:
    old, new = local_path(path), local_path(target)
    if old and new and (may_overwrite or not os.path.exists(new)):
        sys.audit("os.rename", old, new, _NO_FOLDER, _NO_FOLDER)
    return stock(path, target, may_overwrite, *rest)


def remove(stock: Wrapper, path: bytes, *rest: Any) -> Any:
    if local := local_path(path):
        _tell_of_removal(Path(local), is_recursive=stock.__name__ == "DeleteRecursively")
    return stock(path, *rest)


def _tell_of_removal(path: Path, is_recursive: bool) -> None:
    if not os.path.isdir(path) or os.path.islink(path):
        sys.audit("os.remove", path, _NO_FOLDER)
    elif is_recursive and os.access(path, os.R_OK):
        for inner in path.iterdir():
            _tell_of_removal(inner, is_recursive)
        sys.audit("os.rmdir", path, _NO_FOLDER)


def make_folders(stock: Wrapper, path: bytes, *rest: Any) -> Any:
    if local := local_path(path):
        for folder in [*reversed(Path(local).parents), Path(local)]:
            if not os.path.exists(folder):
                sys.audit("os.mkdir", folder, 0o777, _NO_FOLDER)
    return stock(path, *rest)


def merge_checkpoints(stock: Wrapper, /, checkpoint_prefixes: Any, destination_prefix: Any, **options: Any) -> Any:
    """A checkpoint is written to a folder of drafts. This renames them, one for each shard, and writes the index."""
    with ExitStack() as stack:
        if (prefix := local_path(destination_prefix)) and isinstance(checkpoint_prefixes, list):
            count = len(checkpoint_prefixes)
            stack.enter_context(writing(f"{prefix}.index", "edits"))
            for shard in range(count):
                stack.enter_context(writing(f"{prefix}.data-{shard:05d}-of-{count:05d}", "replaces"))
        return stock(checkpoint_prefixes, destination_prefix, **options)
