"""Finds where a module reads the clock, or draws a `uuid`, only to make a name or a seed of it.

A reading that is used in any other way may be timing something, and is left alone.
"""

from __future__ import annotations

import ast
from functools import cached_property

from resumable._launcher.outline import last_name

_READINGS = {
    "time": ("time", "time_ns", "localtime", "gmtime", "ctime", "asctime"),
    "datetime": ("now", "utcnow", "today"),
    "dt": ("now", "utcnow", "today"),
    "date": ("today",),
    "uuid": ("uuid1", "uuid4"),
    "": ("time", "time_ns", "localtime", "gmtime", "uuid1", "uuid4"),
}
_MAKE_TEXT = ("str", "format", "strftime", "isoformat", "ctime", "asctime")


def stamp_sites(tree: ast.Module) -> dict[ast.Call, str]:
    """Each with the text around it, by which it is known in the next launch. An edit above would change its line."""
    readings = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _is_reading(node)]
    uses = _Uses(tree)
    return {reading: ast.unparse(uses.end_of(reading)) for reading in readings if uses.is_stamp(reading)}


def _is_reading(call: ast.Call) -> bool:
    owner = last_name(call.func.value) if isinstance(call.func, ast.Attribute) else ""
    name = last_name(call.func)
    if owner in ("time", "") and name == "strftime":
        return len(call.args) == 1
    takes_only_a_zone = name == "now"
    return name in _READINGS.get(owner, ()) and (takes_only_a_zone or not call.args)


class _Uses:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: parent for parent in ast.walk(self._tree) for child in ast.iter_child_nodes(parent)}

    def is_stamp(self, reading: ast.Call) -> bool:
        match self.end_of(reading):
            case ast.Assign([target]) | ast.AnnAssign(target):
                return _is_a_seed(target) or self._only_names_things(target)
            case end:
                return _makes_a_name(end)

    def _only_names_things(self, target: ast.expr) -> bool:
        named = (node for node in ast.walk(self._tree) if isinstance(node, ast.Name | ast.Attribute))
        same = (node for node in named if type(node) is type(target) and last_name(node) == last_name(target))
        loads = [node for node in same if isinstance(node.ctx, ast.Load)]
        return bool(loads) and all(_makes_a_name(self.end_of(load)) for load in loads)

    def end_of(self, node: ast.AST) -> ast.AST:
        """Follows a value outwards, to what makes a name of it or measures with it, or else to its statement."""
        while not (_makes_a_name(node) or _measures(node) or isinstance(node, ast.stmt)):
            node = self._parents[node]
        return node


def _makes_a_name(node: ast.AST) -> bool:
    match node:
        case ast.FormattedValue() | ast.Attribute(attr="hex") | ast.BinOp(ast.Constant(str()), ast.Mod()):
            return True
        case ast.Call(function):
            return last_name(function) in _MAKE_TEXT or _is_a_seed(function)
    return False


def _is_a_seed(node: ast.AST) -> bool:
    return "seed" in last_name(node).lower()


def _measures(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub | ast.Add))
