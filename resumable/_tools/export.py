"""Writes one object of a checkpoint as a file that other tools read."""

import importlib
from pathlib import Path

from resumable._arrays import Array
from resumable._errors import ResumeError
from resumable._state.tree import Decoder
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.format import write_arrays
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
        state = Decoder().decode(tree)
        Disk(target.parent).put(target.name, lambda path: _save(torch, state.get("state_dict", state), path))
    else:
        raise ResumeError(f"cannot tell a format from {target.name!r}; end it in .safetensors, .pt or .pth")


def _save(torch: object, state: object, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)  # type: ignore[attr-defined]
