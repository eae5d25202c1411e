"""Writes one object of a checkpoint as a file that other tools read."""

from pathlib import Path

from resumable._arrays import Array
from resumable._errors import ResumeError
from resumable._state.base.windows import dense
from resumable._state.codec.tree import Decoder
from resumable._storage.directory.volume import Disk
from resumable._storage.format.tensor_files import write_arrays
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._system.entry_points import load_plugin, registered
from resumable._tools.compare import leaves


def endings() -> list[str]:
    return [".safetensors", *(f".{ending}" for ending in sorted(registered("exports")))]


def export(checkpoint: Checkpoint, name: str, target: Path) -> None:
    """A `.safetensors` file holds the tensors of an object or a variable. Adapters write the other formats."""
    ending = next((it for it in endings() if target.name.endswith(it)), None)
    if ending is None:
        raise ResumeError(
            f"cannot tell a format from {target.name!r}; end it in one of {', '.join(endings())}", page="not-found"
        )
    if ending == ".safetensors" and not checkpoint.has_object(name):
        tree, arrays = None, checkpoint.variable_arrays(name)
    else:
        tree = checkpoint.object_tree(name)
        found = ((key, it) for key, it in leaves(tree) if isinstance(it, Array) and key.startswith("state_dict."))
        arrays = {key.removeprefix("state_dict."): array for key, array in found}
    arrays = {key: dense(array) for key, array in arrays.items()}
    if ending != ".safetensors":
        write = load_plugin("exports", ending[1:])
        Disk(target.parent).put(
            target.name, lambda path: write(path, arrays, lambda: Decoder(on_host=True).decode(tree))
        )
    elif arrays:
        Disk(target.parent).put(target.name, lambda path: write_arrays(arrays, path))
    else:
        raise ResumeError(
            f"{name} holds no tensor" + "; export it to a .pt file instead" * (tree is not None), page="not-found"
        )
