"""Lists of weights that set-up code fills in another order in each process, as `Adam(set(a) | set(b))` does.

An optimizer's state goes by position. So a resume first puts such lists in the saved order, by who owns each weight.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from resumable._errors import ResumeError, listed
from resumable._protocols import Role
from resumable._state.base.nodes import Node
from resumable._state.scan.graph import Scan

#: By the path of a list, the name of each weight in it.
Orders = dict[str, list[str]]


def read_orders(scan: Scan) -> Orders:
    names = _weight_names(scan)
    return {node.path: [names[id(item)] for item in node.value] for node in _lists(scan, names)}


def _weight_names(scan: Scan) -> dict[int, str]:
    """By identity, a name that does not depend on a weight's place in any list."""
    models = (it for it in scan.parts() if it[0].handler is not None and it[0].handler.role is Role.WEIGHTS)
    names = {id(part): f"{owner.path}.{key}" for owner, key, part in models if not callable(part)}
    for tensor in (it for _, handler in scan.objects() for it in handler.trained()):
        node = scan.node(tensor)
        is_named = node is not None and node.parent is not None and node.place and type(node.parent.value) is not list
        if node is not None and is_named:
            names.setdefault(id(tensor), node.path)
    return names


def _lists(scan: Scan, names: dict[int, str]) -> list[Node]:
    lists = (node for node in scan.nodes if type(node.value) is list and node.value and not node.is_bystander)
    return [node for node in lists if all(id(item) in names for item in node.value)]


def put_in_order(scan: Scan, saved: Orders) -> bool:
    """Returns whether any list had another order. Refuses an optimizer that trains other weights than it did."""
    names = _weight_names(scan)
    by_holder: dict[Node, list[Node]] = defaultdict(list)
    for node in _lists(scan, names):
        if len(saved.get(node.path, ())) == len(node.value):  # else the program has changed, which `fit.py` tells of
            by_holder[_holder(node)].append(node)
    has_moved = False
    for holder, lists in by_holder.items():
        found = [names[id(item)] for node in lists for item in node.value]
        wanted = [name for node in lists for name in saved[node.path]]
        if Counter(found) != Counter(wanted):
            _refuse_other_weights(holder, set(wanted) - set(found), set(names.values()))
        elif found != wanted:
            _arrange(lists, saved, {names[id(item)]: item for node in lists for item in node.value})
            has_moved = True
    return has_moved


def _holder(node: Node) -> Node:
    """Weights may also move between the lists of one object, as with a group for each."""
    return next((it for it in reversed(node.lineage()) if it.handler is not None), node)


def _arrange(lists: list[Node], saved: Orders, weights: dict[str, Any]) -> None:
    for node in lists:
        node.value[:] = [weights[name] for name in saved[node.path]]


def _refuse_other_weights(holder: Node, left_out: set[str], existing: set[str]) -> None:
    # If those names are gone altogether, it is the model that has changed, or is reached by another way.
    if holder.handler is not None and holder.handler.role is Role.OPTIMIZER and left_out and left_out <= existing:
        raise ResumeError(
            f"cannot restore {holder.path}: it trained {listed(sorted(left_out))}, and now has other weights in "
            "their place. Undo the change to the program, or use a new directory.",
            page="program-changed",
        )
