"""Arrays that the program resizes in place. NumPy refuses that while anything else refers to one, even weakly.

So a scan keeps a copy in place of such an array. It is then like one that the loops make anew: every save holds it,
and a restore puts another in its places.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import CodeType

import numpy as np

from resumable._cpython.bytecode import receivers
from resumable._state.base.nodes import Kind, Node


def resized_arrays(nodes: Iterable[Node], code: Iterable[CodeType]) -> list[Node]:
    """The arrays that the code calls `resize` on, as far as the names of their variables and attributes tell."""
    names = {name for it in code for name in receivers(it, "resize")}
    return [node for node in nodes if _can_be_resized(node) and _is_called(node, names)] if names else []


def _can_be_resized(node: Node) -> bool:
    is_array = node.kind is Kind.ARRAY and type(node.value) is np.ndarray
    return is_array and node.value.flags.owndata and not node.is_given


def _is_called(node: Node, names: Collection[str]) -> bool:
    """An item, as in `buffers[key].resize(n)`, goes by the name of its container."""
    while node.parent is not None and node.place is not None and node.place[0] in ("item", "nth"):
        node = node.parent
    return node.place is not None and node.place[1] in names
