"""The live writers of TensorBoard's event files: its own, tensorboardX's and TensorFlow's."""

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from resumable.adapter import files_being_written, instances_of, look_for_logs
from resumable_adapters.writers.wrappers import Wrapper

TENSORBOARD = "tensorboard.summary.writer.event_file_writer.EventFileWriter"
TENSORBOARD_X = "tensorboardX.event_file_writer.EventFileWriter"
TENSORFLOW = "tensorflow.python.ops.summary_ops_v2._ResourceSummaryWriter"

#: With each, its file. TensorFlow's does not know its own.
_writers: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
#: Those whose `__init__` is running. A thread of theirs opens the file meanwhile.
_beginning: set[int] = set()


def _is_a(writer: Any, name: str) -> bool:
    return isinstance(writer, _classes(name))


def _classes(*names: str) -> tuple[type, ...]:
    places = (name.rpartition(".") for name in names)
    return tuple(filter(None, (getattr(sys.modules.get(module), name, None) for module, _, name in places)))


def note(writer: Any, path: str | None = None) -> None:
    if _is_a(writer, TENSORBOARD):
        path = writer._file_name
    elif _is_a(writer, TENSORBOARD_X):
        path = writer._ev_writer._file_name
    is_local = path is not None and "://" not in path
    _writers[writer] = _writers.get(writer) or (os.path.realpath(str(path)) if is_local else None)


def file_of(writer: Any) -> str | None:
    return _writers.get(writer)


def find_all() -> None:
    """Notes the writers that were made before the run, wherever they are held. This walks all of the heap."""
    classes = _classes(TENSORBOARD, TENSORBOARD_X, TENSORFLOW)
    for writer in instances_of(classes):
        with suppress(AttributeError):  # its `__init__` has failed, so it has no file
            if not _is_closed(writer):
                note(writer)


def begin(stock: Wrapper, writer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps a writer's `__init__`."""
    _beginning.add(id(writer))
    try:
        stock(writer, *args, **kwargs)
    finally:
        _beginning.remove(id(writer))
    note(writer)
    look_for_logs()


def _is_event_file(path: str) -> bool:
    return os.path.basename(path).startswith("events.out.tfevents.")


def is_being_begun(path: str) -> bool:
    return bool(_beginning) and _is_event_file(path)


def _is_closed(writer: Any) -> bool:
    return bool((writer._async_writer if _is_a(writer, TENSORBOARD) else writer)._closed)


def _open_writers() -> list[Any]:
    return [writer for writer in list(_writers) if not _is_closed(writer)]


def open_event_files() -> set[str]:
    return set(filter(_is_event_file, files_being_written()))


def files() -> list[str]:
    """Without TensorFlow, TensorBoard's writer opens its file anew for each event."""
    writers = _open_writers()
    paths = {*map(file_of, writers), *(open_event_files() if writers else ())}
    return sorted(path for path in paths if path is not None and os.path.exists(path))


def flush() -> None:
    for writer in _open_writers():
        if _is_a(writer, TENSORBOARD_X):
            writer._worker.stop()  # its `flush` does not wait for the queue
            writer._closed = True
            writer.reopen()
        if not _is_a(writer, TENSORFLOW) or hasattr(writer, "_resource_deleter"):  # else it is part of a graph
            writer.flush()
