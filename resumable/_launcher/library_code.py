"""Compiles a library's functions anew from their source, with the loops that its adapter names wrapped."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections import defaultdict
from functools import lru_cache
from types import CodeType, FunctionType

from resumable._cpython.bytecode import nested_code
from resumable._cpython.syntax import first_line
from resumable._launcher.outline import LoopNode
from resumable._launcher.rewriting import compile_wrapped
from resumable._protocols import TrainingLoop
from resumable._state.codec.catalog import lookup


def wrapped_functions(loops: list[TrainingLoop]) -> dict[FunctionType, CodeType]:
    """Empty unless every one of the loops is found."""
    by_function: defaultdict[str, list[TrainingLoop]] = defaultdict(list)
    for loop in loops:
        by_function[loop.function].append(loop)
    found = {}
    for place, own in by_function.items():
        function = inspect.unwrap(lookup(*place.split(":")))
        code = _wrapped_code(function.__code__, tuple(own)) if type(function) is FunctionType else None
        if code is None:
            return {}
        found[function] = code
    return found


@lru_cache(maxsize=8)
def _parsed(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)), file)


@lru_cache(maxsize=32)
def _wrapped_code(code: CodeType, loops: tuple[TrainingLoop, ...]) -> CodeType | None:
    tree = _only(code, _parsed(code.co_filename))
    statements = [node for node in ast.walk(tree) if isinstance(node, LoopNode)]
    names: dict[LoopNode, str] = {}
    for loop in loops:
        found = [node for node in statements if ast.unparse(node).startswith(loop.start)]
        if len(found) != 1:
            return None
        names[found[0]] = loop.name
    compiled = nested_code(compile_wrapped(tree, code.co_filename, names, swaps_bars=False, names=names))
    twin = next(it for it in compiled if it.co_qualname == code.co_qualname)
    return twin if twin.co_freevars == code.co_freevars else None


def _only(code: CodeType, module: ast.Module) -> ast.Module:
    """The module with nothing in it but this method. That compiles much more quickly."""
    for cls in (node for node in module.body if isinstance(node, ast.ClassDef)):
        for method in (node for node in cls.body if isinstance(node, ast.FunctionDef)):
            if (f"{cls.name}.{method.name}", first_line(method)) == (code.co_qualname, code.co_firstlineno):
                lone = ast.parse(f"class {cls.name}: pass")
                lone.body[0].body = [method]  # type: ignore[attr-defined]
                return lone
    return ast.Module([], [])
