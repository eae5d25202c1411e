"""Saves a function that the loops made, as the name of its already loaded code and the cells that it closes over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import xxhash

from resumable._cpython.bytecode import nested_code
from resumable._errors import ResumeError, Unstorable
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.codec.catalog import Catalog, lookup
from resumable._state.codec.tree import Decoder, Encoder
from resumable._state.scan.graph import Scan

_MOST_WRAPPERS = 10
#: Code, and its globals.
Source = tuple[CodeType, dict[str, Any]]


def _roots(scan: Scan, nodes: Iterable[Node]) -> list[Source]:
    functions = (node.value for node in nodes if type(node.value) is FunctionType)
    return [*scan.reach.running, *((function.__code__, function.__globals__) for function in functions)]


def _digest(code: CodeType) -> str:
    """A hash of code without its line numbers. It tells apart the lambdas of one function, which share a name."""
    steps = [
        (inner.co_code, inner.co_names, inner.co_freevars, [_constant(it) for it in inner.co_consts])
        for inner in nested_code(code)
    ]
    return xxhash.xxh3_64_hexdigest(ascii(steps).encode())


def _constant(value: Any) -> Any:
    return None if type(value) is CodeType else sorted(map(ascii, value)) if type(value) is frozenset else value


def _loaded_code(roots: list[Source], module: str, qualname: str) -> Iterator[Source]:
    """All code of that name: inside `roots`, and under the module's own names."""
    roots = roots[:]
    outer = lookup(module, qualname.partition(".<")[0])
    for _ in range(_MOST_WRAPPERS):
        if type(outer) is FunctionType:
            roots.append((outer.__code__, outer.__globals__))
        outer = (
            getattr(outer, "__func__", None)
            if type(outer) is classmethod
            else slots.attributes(outer).get("__wrapped__")
        )
    for root, namespace in roots:
        if namespace.get("__name__") == module:
            yield from ((code, namespace) for code in nested_code(root) if code.co_qualname == qualname)


class Recipes:
    """Describes the functions of one capture."""

    def __init__(self, scan: Scan, is_known: Callable[[Node], object]) -> None:
        self._scan = scan
        known = [node for node in scan.nodes if type(node.value) is FunctionType and is_known(node)]
        self._roots = _roots(scan, known)
        self._loaded: dict[CodeType, bool] = {}
        #: By cell identity, the function through which others share it: a known one if any, else the first described.
        self._holders: dict[int, tuple[FunctionType, str]] = {}
        for node in known:
            for name, cell in slots.cells(node.value).items():
                self._holders.setdefault(id(cell), (node.value, name))

    def describe(self, node: Node, encoder: Encoder) -> Any:
        function: FunctionType = node.value
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        what = f"{node.path} is the function {code.co_qualname}"
        encoder.catalog.require_module(module, code.co_qualname, what)
        if code not in self._loaded:
            self._loaded[code] = any(it == code for it, _ in _loaded_code(self._roots, module, code.co_qualname))
        if not self._loaded[code]:
            raise Unstorable(
                f"{what}, whose code a resume cannot find", "Define it in the script, with `def`", page="made-in-loops"
            )
        sharing = [self._sharing(function, name, cell, encoder) for name, cell in slots.cells(function).items()]
        fixed = (function.__defaults__, function.__kwdefaults__, function.__name__, function.__qualname__)
        return {"function": [module, code.co_qualname, _digest(code), sharing, encoder.encode(fixed, node.path)]}

    def _sharing(self, function: FunctionType, name: str, cell: CellType, encoder: Encoder) -> list[Any] | None:
        for node in self._scan.nodes:
            if node.kind is Kind.SCOPE and node.value.shares(name, cell):
                return ["scope", node.value.name]
        holder, held_as = self._holders.setdefault(id(cell), (function, name))
        return None if holder is function else ["function", encoder.encode(holder), held_as]


def make_function(recipe: list[Any], scan: Scan, catalog: Catalog, decoder: Decoder) -> FunctionType:
    """Rebuilds a function. The cells that it does not share start empty, and are filled later like any other place."""
    module, qualname, digest, sharing, fixed = recipe
    found = dict(_loaded_code(_roots(scan, scan.nodes), module, qualname)) if catalog.allows(module, qualname) else {}
    same = [code for code in found if _digest(code) == digest] or (list(found) if len(found) == 1 else [])
    if not same or len(same[0].co_freevars) != len(sharing):
        raise ResumeError(
            f"the checkpoint holds the function {module}.{qualname}, but the program has no such function. "
            "Undo the change to the program, or use a new directory.",
            page="program-changed",
        )
    code = same[0]
    itself = lookup(module, qualname)
    if type(itself) is FunctionType and itself.__code__ is code and not sharing:
        return itself
    cells = tuple(_cell(name, shared, scan, decoder) for name, shared in zip(code.co_freevars, sharing))
    function = FunctionType(code, found[code], closure=cells)
    function.__defaults__, function.__kwdefaults__, function.__name__, function.__qualname__ = decoder.decode(fixed)
    return function


def _cell(name: str, shared: Any, scan: Scan, decoder: Decoder) -> CellType:
    match shared:
        case ["scope", scope]:
            cells = (
                node.value.cell(name) for node in scan.nodes if node.kind is Kind.SCOPE and node.value.name == scope
            )
            return next(cells, None) or CellType()
        case ["function", holder, held_as]:
            return slots.cells(decoder.decode(holder))[held_as]
    return CellType()
