"""Wraps the chosen loops in a module's syntax tree. Every node keeps its line, and all other code stays as it is.

for x in data: ...          for x in __resumable__.loop("data", line)(data): ...
while step < last: ...      for __turn__ in __resumable__.loop("step", line)(__resumable__.turns):
                                if not step < last: break
                                ...
f"run-{time.time()}"        f"run-{__stamp__(site, time.time())}"
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping
from copy import deepcopy
from types import CodeType

from resumable._launcher.outline import LoopNode, last_name

#: Among the built-in names for the length of a run. A scan passes over names like these.
HOOK, _TURN = "__resumable__", "__turn__"
#: Among them during set-up. Code that takes a stamp may also run at exit, or be pickled for another process.
STAMP_HOOK = "__stamp__"
_STAMP_HOOK_IF_ANY = f"__import__('builtins').__dict__.get({STAMP_HOOK!r}, lambda site, stamp: stamp)"
_BARS = ("tqdm", "trange")
_BAR_MODULES = {"tqdm": "resumable", "tqdm.auto": "resumable.auto", "tqdm.autonotebook": "resumable"}


def compile_wrapped(
    tree: ast.Module,
    file: str,
    chosen: Collection[LoopNode],
    swaps_bars: bool,
    names: Mapping[LoopNode, str] | None = None,
    stamps: Mapping[ast.Call, str] | None = None,
) -> CodeType:
    """`names` are given for a library's loops."""
    places = {(loop.lineno, loop.col_offset): (names or {}).get(loop) for loop in chosen}
    wrapped = _Stamper(stamps or {}).visit(deepcopy(tree))
    wrapped = _Wrapper(places, swaps_bars).visit(wrapped)
    if names is not None:
        wrapped = _CopiedLocals().visit(wrapped)
    code: CodeType = compile(ast.fix_missing_locations(wrapped), file, "exec", dont_inherit=True)
    return code


class _Wrapper(ast.NodeTransformer):
    def __init__(self, places: dict[tuple[int, int], str | None], swaps_bars: bool) -> None:
        self._places, self._swaps_bars = places, swaps_bars

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if (node.lineno, node.col_offset) not in self._places:
            return node
        name = self._places[node.lineno, node.col_offset]
        match node.iter:
            case ast.Call(ast.Name("enumerate"), [source, *_]) as counting if not isinstance(source, ast.Starred):
                # Inside the `enumerate`, so that a loader can skip.
                counting.args[0] = _wrapped(source, name or _name_of(source, node.target), node)
            case source:
                node.iter = _wrapped(source, name or _name_of(source, node.target), node)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if (node.lineno, node.col_offset) not in self._places or node.orelse:
            return node
        names = (last_name(inner) for inner in ast.walk(node.test) if isinstance(inner, ast.Name | ast.Attribute))
        turns = ast.copy_location(ast.Attribute(ast.Name(HOOK, ast.Load()), "turns", ast.Load()), node.test)
        leave = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        source = _wrapped(turns, self._places[node.lineno, node.col_offset] or next(names, "step"), node)
        return ast.copy_location(ast.For(ast.Name(_TURN, ast.Store()), source, [leave, *node.body], []), node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | list[ast.AST]:
        """The script's bars become loops, so that they go on where they were."""
        bars = [alias for alias in node.names if alias.name in _BARS]
        if not self._swaps_bars or node.level or node.module not in _BAR_MODULES or not bars:
            return node
        return [node, ast.copy_location(ast.ImportFrom(_BAR_MODULES[node.module], bars, 0), node)]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Attribute(ast.Name("tqdm") as module, name) if name in _BARS and self._swaps_bars:
                module.id = HOOK
        return self.generic_visit(node)


class _Stamper(ast.NodeTransformer):
    def __init__(self, stamps: Mapping[ast.Call, str]) -> None:
        self._sites = {_span(call): site for call, site in stamps.items()}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not self._sites or _span(node) not in self._sites:
            return self.generic_visit(node)
        hook = ast.parse(_STAMP_HOOK_IF_ANY, mode="eval").body
        for part in ast.walk(hook):
            ast.copy_location(part, node)
        site = ast.Constant(self._sites[_span(node)])
        return ast.copy_location(ast.Call(hook, [site, node], []), node)


def _span(call: ast.Call) -> tuple[int, int, str]:
    """Before Python 3.12, calls in one f-string may have the same position."""
    return call.lineno, call.col_offset, ast.dump(call)


class _CopiedLocals(ast.NodeTransformer):
    """Until Python 3.13 `locals()` is the frame's own dictionary, which every look at the frame would write to."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "locals":
            return ast.copy_location(ast.Dict([None], [node]), node)
        return self.generic_visit(node)


def _name_of(source: ast.expr, target: ast.expr) -> str:
    """`epoch` for `for epoch in range(9)`, and `loader` for `for x, y in loader`."""
    if isinstance(source, ast.Name | ast.Attribute):
        return last_name(source)
    named = (last_name(inner) for inner in ast.walk(target) if isinstance(inner, ast.Name))
    return next(named, "").strip("_") or "step"


def _wrapped(source: ast.expr, name: str, loop: LoopNode) -> ast.expr:
    """The run is entered by the first call, before the source is made."""
    hook = ast.Attribute(ast.Name(HOOK, ast.Load()), "loop", ast.Load())
    wrap = ast.Call(hook, [ast.Constant(name), ast.Constant(loop.lineno)], [])
    return ast.copy_location(ast.Call(wrap, [source], []), source)
