"""The adapter for h5py. What is only read needs no saving, and is opened again if the loops had opened it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from resumable import ResumeError
from resumable.adapter import Adapter, Handler, Role, is_looping

_KINDS = (h5py.File, h5py.Group, h5py.Dataset, h5py.Datatype, h5py.AttributeManager)
#: The drivers whose files can be opened again by their names alone.
_BY_NAME = ("sec2", "stdio", "core")
_WRITTEN = (
    "the loops write to its HDF5 file, which a resume cannot take back to the save. Open it each time that you "
    'write, in a `with h5py.File(path, "a")`; or collect the values in a list, and write the file after the loops.'
)
#: By the number that HDF5 gives an open file: its size and time when it was first seen.
_first_stamps: dict[Any, tuple[int, int] | None] = {}


def _file_of(value: Any) -> Any | None:
    """None once it is closed."""
    identifier = value._id if type(value) is h5py.AttributeManager else value.id
    return h5py.File(h5py.h5i.get_file_id(identifier)) if identifier.valid else None


def _stamp(file: Any) -> tuple[int, int] | None:
    """Changes if anything has been written, through any of h5py's interfaces. None if that cannot be told."""
    if file.driver != "sec2":
        return None
    file.flush()
    status = os.fstat(file.id.get_vfd_handle())
    return status.st_size, status.st_mtime_ns


class _Member(Handler):
    """A file, or anything in one."""

    role = Role.DATA

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        file = self._writable_file()
        if file is not None and not (is_looping() and file.id.fileno in _first_stamps):
            _first_stamps[file.id.fileno] = _stamp(file)

    def _writable_file(self) -> Any | None:
        file = _file_of(self.target)
        return None if file is None or file.mode == "r" else file

    def state(self) -> dict[str, Any]:
        return {}

    def concerns(self) -> list[str]:
        file = self._writable_file()
        if file is None:
            return []
        stamp = _stamp(file)
        if stamp is None:
            return [f"its HDF5 file is open for writing with the driver {file.driver!r}. Open it with mode='r'."]
        return [] if stamp == _first_stamps.get(file.id.fileno) else [_WRITTEN]


class H5pyAdapter(Adapter):
    name = "h5py"

    def handler(self, value: Any) -> Handler | None:
        return _Member(value) if type(value) in _KINDS else None

    def allows(self, module: str, name: str) -> bool | None:
        """Only the wrappers that `astype` and its like put around a dataset."""
        if module.partition(".")[0] != "h5py":
            return None
        return module == "h5py._hl.dataset" and name.endswith(("View", "Wrapper"))

    def reduce(self, value: Any) -> Any | None:
        if type(value) not in (h5py.File, h5py.Group, h5py.Dataset):
            return None
        file = _file_of(value)
        if file is None:
            return ["closed"]
        if file.mode != "r" or file.driver not in _BY_NAME or value.name is None:
            return None
        return ["open", file.filename, file.driver, file.swmr_mode, None if type(value) is h5py.File else value.name]

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["closed"]:
                return _closed_file()
            case ["open", str(path), str(driver), bool(is_swmr), str() | None as name] if driver in _BY_NAME:
                return _open(path, driver, is_swmr, name)
        raise ValueError("unknown HDF5 value")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            _first_stamps.clear()


def _closed_file() -> Any:
    """Stands for whatever a `with` in the loops has left in its variable. Nothing can be done with either."""
    file = h5py.File("closed by resumable", "w", driver="core", backing_store=False)
    file.close()
    return file


def _open(path: str, driver: str, is_swmr: bool, name: str | None) -> Any:
    try:
        file = h5py.File(path, "r", driver=driver, swmr=is_swmr)
        return file if name is None else file[name]
    except (OSError, KeyError) as error:
        raise ResumeError(
            f"the loops had opened {path}, which cannot be opened as it was: {error}. Put it back.", page="data-changed"
        ) from error
