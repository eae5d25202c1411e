"""Opens whatever a user points at: a run, a checkpoint or a snapshot."""

import os
from collections.abc import Callable
from functools import partial

from resumable._errors import Damaged, ResumeError, notify
from resumable._storage.directory.store import Store, snapshot_series
from resumable._storage.format.format import MANIFEST
from resumable._storage.format.tensor_files import Seal, TensorFile
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._system.retry import retrying


def locate(path: str | os.PathLike[str]) -> tuple[Store, str | None]:
    """The store at `path` and the series meant, or None if `path` is one checkpoint."""
    store = Store(path)
    files = store.volume.list("")
    if store.names():
        return store, ""
    if store.names(snapshot_series("final")):
        return store, snapshot_series("final")
    if MANIFEST in files or (str(store).rpartition("/")[2].startswith("ckpt-") and files):
        return store, None
    parent, _, name = str(store).replace(os.sep, "/").rpartition("/")
    for run in (parent, parent.removesuffix("/snapshots")):
        if not files and run and Store(run).names(snapshot_series(name)):
            return Store(run), snapshot_series(name)
    problem = "holds no checkpoint" if files else "is missing or empty"
    raise ResumeError(f"{store} {problem}; give the directory of a run, a checkpoint or a snapshot", page="not-found")


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Read and verify a run's newest checkpoint, one checkpoint, or a snapshot (`run/snapshots/best`).

    It runs no code from the files and changes nothing on disk.
    """
    return load_with(path, _read)


def _read(store: Store, name: str) -> Checkpoint:
    checkpoint = store.read(name)
    if damage := store.what_was_mended(name):
        notify(f"{f'{store}/{name}'.rstrip('/')}: {damage}", page="damaged")
    return checkpoint


def load_with(path: str | os.PathLike[str], read: Callable[[Store, str], Checkpoint]) -> Checkpoint:
    store, series = locate(path)
    if series is None:
        return read(store, "")
    checkpoint, damaged = store.newest(series, partial(read, store))
    assert checkpoint is not None
    for problem in damaged.values():
        notify(f"{problem}; using {checkpoint.name} instead")
    return checkpoint


def copy_whole(path: str, folder: str) -> str:
    """Copy a checkpoint, with the files that it shares with others. Returns where to."""
    source, series = locate(path)
    name, target = "" if series is None else source.names(series)[-1], Store(folder)
    text, found = source.manifest_text(name), target.volume.list("")
    manifest = source.manifest(name)
    if MANIFEST in found:
        is_same = target.manifest_text("") == text
    else:  # a copy that was cut short. A user's own file may have the same name as one of these
        is_same = all(file in manifest.files and _holds(target, file, manifest.files[file]) for file in found)
    if not is_same:
        raise ResumeError(f"{target} holds something else; give a new folder", page="not-found")
    open_file = source.opener(name, manifest)
    for file in manifest.files:
        opened = open_file(file, None)
        opened.verify()
        retrying(partial(target.put, file, opened.data.data))
    retrying(partial(target.put, MANIFEST, text))
    return str(target)


def _holds(target: Store, file: str, seal: Seal) -> bool:
    try:
        TensorFile(file, target.file("", file, seal.size), seal).verify()
    except Damaged:
        return False
    return True
