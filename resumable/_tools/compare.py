"""Lists what a checkpoint holds leaf by leaf, and where two differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from resumable._arrays import Array
from resumable._records import ObjectRecord
from resumable._state.builtin.ndarrays import as_numpy
from resumable._state.codec.tree import tree_digest
from resumable._storage.reading.checkpoint import Checkpoint

GENERATORS = "global generators"


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """An encoded tree's arrays and other values, by their keys joined with dots."""
    pairs = (
        next((tree[tag] for tag in ("dict", "OrderedDict") if tag in tree), None) if isinstance(tree, dict) else None
    )
    if pairs is not None and all(isinstance(half, list) for half in pairs):
        for key, item in zip(*pairs):
            yield from leaves(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, tree


@dataclass(frozen=True)
class Leaf:
    owner: str  # the object or variable
    key: str  # within it
    kind: str  # `object`, `variable` or `generator`

    def __str__(self) -> str:
        return f"{self.owner}.{self.key}".rstrip(".")


def contents(checkpoint: Checkpoint) -> dict[Leaf, Any]:
    found = {}
    for rank, part in enumerate(checkpoint.ranks):
        suffix = f" (rank {rank})" if rank else ""
        for record in part.now.nodes:
            for key, tree in leaves(record.state) if isinstance(record, ObjectRecord) else ():
                found[Leaf(record.path + suffix, key.removeprefix("state_dict."), "object")] = tree
        found |= {Leaf(path + suffix, "", "variable"): tree for path, tree in checkpoint.variable_trees(rank)}
        found |= {Leaf(GENERATORS + suffix, key, "generator"): tree for key, tree in leaves(part.now.random)}
    return found


def _number(scalar: Array) -> Any:
    """Returns the number in a scalar array, or None if NumPy cannot read its dtype."""
    if scalar.dtype == "bfloat16":  # the upper half of a float32
        return (scalar.bytes().view("u2").astype("u4") << 16).view("f4")[0]
    value = as_numpy(scalar)[()]
    return value if value.dtype.name == scalar.dtype and value.dtype.kind in "biufc" else None


def shown(tree: Any) -> str:
    if isinstance(tree, Array):
        number = _number(tree) if tree.shape == () else None
        return str(tree) if number is None else f"{number} ({tree.dtype})"
    if isinstance(tree, dict):
        return f"a {next(iter(tree))}"
    return f"a list of {len(tree)}" if isinstance(tree, list) else f"{tree!r:.60}"


def differences(first: dict[Leaf, Any], second: dict[Leaf, Any]) -> dict[Leaf, str]:
    found = {}
    for leaf in {**first, **second}:
        if leaf not in first or leaf not in second:
            found[leaf] = f"only in the {'first' if leaf in first else 'second'}"
        elif tree_digest(first[leaf]) != tree_digest(second[leaf]):
            one, other = shown(first[leaf]), shown(second[leaf])
            found[leaf] = f"{one}, other values" if one == other else f"{one} and {other}"
    return found
