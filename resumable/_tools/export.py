"""Takes things out of a run: one object as a file that other tools read, or a whole checkpoint."""

import importlib
from functools import partial
from pathlib import Path

from resumable._arrays import Array
from resumable._errors import ResumeError
from resumable._state.tree import Decoder
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.format import MANIFEST
from resumable._storage.load import locate
from resumable._storage.retry import retrying
from resumable._storage.store import Store
from resumable._storage.tensor_files import TensorFile, write_arrays
from resumable._storage.volume import Disk
from resumable._tools.compare import leaves


def export(checkpoint: Checkpoint, name: str, target: Path) -> None:
    """A `.safetensors` file holds the tensors of its `state_dict`; a `.pt` or `.pth` file, all of it."""
    tree = checkpoint.object_tree(name)
    if target.suffix == ".safetensors":
        found = {key: it for key, it in leaves(tree) if isinstance(it, Array) and key.startswith("state_dict.")}
        if not found:
            raise ResumeError(f"{name} holds no tensor; export it to a .pt file instead")
        arrays = {key.removeprefix("state_dict."): array for key, array in found.items()}
        Disk(target.parent).put(target.name, lambda path: write_arrays(arrays, path))
    elif target.suffix in (".pt", ".pth"):
        torch = importlib.import_module("torch")
        state = Decoder(on_host=True).decode(tree)
        Disk(target.parent).put(target.name, lambda path: _save(torch, state.get("state_dict", state), path))
    else:
        raise ResumeError(f"cannot tell a format from {target.name!r}; end it in .safetensors, .pt or .pth")


def copy_whole(path: str, folder: str) -> str:
    """Returns where to."""
    source, series = locate(path)
    name, target = "" if series is None else source.names(series)[-1], Store(folder)
    text, found = source.volume.read(f"{name}/{MANIFEST}".lstrip("/")).tobytes(), target.volume.list("")
    manifest = source.manifest(name)
    is_same = target.volume.read(MANIFEST).tobytes() == text if MANIFEST in found else set(found) <= set(manifest.files)
    if not is_same:
        raise ResumeError(f"{target} holds something else; give a new folder")
    read = source.reader(name, manifest)
    for file, seal in manifest.files.items():
        TensorFile(file, data := read(file), seal).verify()
        retrying(partial(target.put, file, data.data))
    retrying(partial(target.put, MANIFEST, text))
    return str(target)


def _save(torch: object, state: object, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)  # type: ignore[attr-defined]
