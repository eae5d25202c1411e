"""Sees each write of a Python file object, and its closing.

All that `open` returns ends in a `FileIO`, whose methods the layers above it look up by name. So an attribute on that
one object stands in for a method, and the program keeps the very object that it would have had.
"""

from __future__ import annotations

import io
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from resumable._cpython.heap import instances_of

_METHODS = ("write", "truncate", "fileno", "flush")
_LAYERS = frozenset((io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper))
_taps: weakref.WeakSet[Tap] = weakref.WeakSet()


class Tap:
    def __init__(self, file: io.FileIO, write: Callable[..., int], tell: Callable[..., None]) -> None:
        self.file, self._write, self._tell = file, write, tell
        #: The buffers above the file. None until they have been looked for.
        self.layers: list[weakref.ref[Any]] | None = None

    @property
    def descriptor(self) -> int:
        return io.FileIO.fileno(self.file)

    def write(self, data: Any, /) -> int:
        return self._write(self.descriptor, data, partial(io.FileIO.write, self.file))

    def truncate(self, size: int | None = None, /) -> int:
        self._tell("truncating", self)
        return io.FileIO.truncate(self.file, size)

    def fileno(self) -> int:
        descriptor = self.descriptor
        self._tell("lending", self)
        return descriptor

    def flush(self) -> None:
        """`close` calls this while the descriptor is still open. A buffer's own `flush` does not."""
        io.FileIO.flush(self.file)
        self._tell("closing", self)


def put_on(file: io.FileIO, write: Callable[..., int], tell: Callable[..., None]) -> Tap:
    if (tap := tap_of(file)) is None:
        _taps.add(tap := Tap(file, write, tell))
        vars(file).update({name: getattr(tap, name) for name in _METHODS})
    return tap


def tap_of(file: io.FileIO) -> Tap | None:
    tap = getattr(vars(file).get("write"), "__self__", None)
    return tap if isinstance(tap, Tap) else None


def remove_all() -> None:
    for tap in _all():
        for name in _METHODS:
            vars(tap.file).pop(name, None)
    _taps.clear()


def _all() -> list[Tap]:
    # Copying the references is one step, which no other thread can interrupt.
    return [tap for reference in list(_taps.data) if (tap := reference()) is not None]  # type: ignore[attr-defined]


def open_taps() -> list[Tap]:
    found = []
    for tap in _all():
        with suppress(ValueError):  # it is closed, perhaps by another thread just now
            found += [tap] if tap.file.writable() else []
    return found


def being_opened() -> list[io.FileIO]:
    """Inside the audit event of an `open`: the object that has been made and has no file yet.

    It is among the collector's youngest. There may be several, if other threads are opening files too.
    """
    for generation in (0, 1, None):
        files = instances_of([io.FileIO], generation)
        if found := [it for it in files if type(it) is io.FileIO and it.closed and not vars(it)]:
            return found
    return []


def file_objects() -> list[Any]:
    """Every open file object that can write, and each layer of it. This walks all that the process holds."""
    layers = (it for it in instances_of(_LAYERS) if type(it) in _LAYERS)
    return [it for it in layers if (file := raw_of(it)) is not None and file.writable()]


def raw_of(layer: Any) -> io.FileIO | None:
    """The open `FileIO` under a stack of Python's own layers. None if there is another, such as gzip's."""
    if type(layer) is io.TextIOWrapper:
        layer = layer.buffer
    if type(layer) in (io.BufferedWriter, io.BufferedRandom):
        layer = layer.raw
    return layer if type(layer) is io.FileIO and not layer.closed else None


def note_layers(objects: Iterable[Any]) -> None:
    for layer in objects:
        if (file := raw_of(layer)) is not None and (tap := tap_of(file)) is not None:
            tap.layers = [*(tap.layers or ()), *([] if layer is file else [weakref.ref(layer)])]


def flush(taps: list[Tap]) -> None:
    """Writes out what the buffers above these files hold."""
    if any(tap.layers is None for tap in taps):
        note_layers(file_objects())
    for tap in taps:
        tap.layers = list(dict.fromkeys(tap.layers or ()))
        for layer in (reference() for reference in tap.layers):
            if layer is not None and raw_of(layer) is not None:
                layer.flush()
