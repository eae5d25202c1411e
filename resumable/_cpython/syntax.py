"""Finds the syntax tree of a loaded function, and proves that its code was compiled from that."""

from __future__ import annotations
import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from resumable._cpython.bytecode import nested_code

_FUTURE_FLAGS = __future__.annotations.compiler_flag
#: Above the lines of any file. A generator expression is found by giving it a line of its own from here on.
_MARKED_LINES = 1 << 24


class Definition(NamedTuple):
    node: ast.FunctionDef | ast.GeneratorExp
    #: The innermost class around it, after which its private names are mangled.
    class_name: str | None
    #: The names that its module imports. A call of a method on one of them is compiled in another way.
    imported: tuple[str, ...] = ()


def compile_quietly(tree: ast.Module, like: CodeType) -> CodeType:
    """The user has had the compiler's warnings once already."""
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(tree, like.co_filename, "exec", like.co_flags & _FUTURE_FLAGS, dont_inherit=True)
    return code


def definition_of(code: CodeType) -> Definition | None:
    """None if it has no source, or if that has been edited since it was loaded."""
    for _ in range(2):
        tree = _parsed(code.co_filename, "".join(linecache.getlines(code.co_filename)))
        if tree is not None and (found := _find(tree, code)) is not None:
            return found
        linecache.checkcache(code.co_filename)  # an earlier version of the file may have been read
    return None


@lru_cache(maxsize=8)
def _parsed(file: str, text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, file)
    except (SyntaxError, ValueError):  # it has been edited
        return None


def _find(tree: ast.Module, code: CodeType) -> Definition | None:
    # A notebook compiles each statement by itself. That can give other code, as a module's imports are then unknown.
    statements = [node for node in tree.body if first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)]
    for module in (ast.Module(statements, []), tree):
        try:
            compiled = list(nested_code(compile_quietly(module, code)))
        except SyntaxError:  # as for an `await` at the top of a notebook's cell
            continue
        if code in compiled:
            found = _definition_at(module, code, compiled.index(code))
            return found and found._replace(imported=tuple(_imported(module)))
    return None


def _definition_at(module: ast.Module, code: CodeType, place: int) -> Definition | None:
    definitions = list(_definitions(module, None))
    if code.co_name != "<genexpr>":
        return next((found for found in definitions if _defines(found.node, code)), None)
    marked = deepcopy(module)
    for number, (node, *_) in enumerate(_definitions(marked, None)):
        if isinstance(node, ast.GeneratorExp):
            node.lineno = node.end_lineno = _MARKED_LINES + number
            node.col_offset = node.end_col_offset = 0
    twin = list(nested_code(compile_quietly(marked, code)))[place]
    return definitions[twin.co_firstlineno - _MARKED_LINES]


def _imported(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.alias) and node.name != "*":
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child)


def _defines(node: ast.AST, code: CodeType) -> bool:
    return isinstance(node, ast.FunctionDef) and (node.name, first_line(node)) == (code.co_name, code.co_firstlineno)


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def _definitions(node: ast.AST, class_name: str | None) -> Iterator[Definition]:
    if isinstance(node, ast.FunctionDef | ast.GeneratorExp):
        yield Definition(node, class_name)
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else class_name)
