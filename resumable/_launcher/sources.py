"""The user's source files that a module leads to by its `import` statements. None of them is run."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from resumable._cpython.user_code import is_users_file
from resumable._launcher.outline import Outline

#: Above any trainer's own code. Files past it get no save points, unless they are met as they are imported.
MOST_FILES = 2000


class Sources:
    def __init__(self) -> None:
        #: By absolute path.
        self.outlines: dict[str, Outline] = {}

    def add(self, file: str, package: str, is_main: bool = False) -> None:
        """Also adds what it imports. One that does not parse is left for Python to complain of."""
        waiting = [(file, package)]
        for path, parent in waiting:
            if path in self.outlines or len(self.outlines) >= MOST_FILES or (tree := _parse(path)) is None:
                continue
            self.outlines[path] = Outline(tree, is_main and path == file)
            for name in _imported(tree, parent):
                waiting += ((str(spec.origin), spec.parent or "") for spec in specs_of(name) if is_users(spec))


def is_users(spec: ModuleSpec) -> bool:
    return spec.origin is not None and spec.origin.endswith(".py") and is_users_file(spec.name, spec.origin)


def specs_of(name: str) -> Iterator[ModuleSpec]:
    """Those of a module and of the packages above it, as far as they are found on the path."""
    folders, parts = list(sys.path), name.split(".")
    for length in range(1, len(parts) + 1):
        # By its last name alone, since a namespace package would look for its parent among the imported ones.
        spec = PathFinder.find_spec(parts[length - 1], folders)
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or ())
        spec.name = ".".join(parts[:length])
        yield spec


def _parse(path: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(Path(path).read_bytes(), os.fspath(path))
    except (OSError, SyntaxError, ValueError):
        return None


def _imported(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
            module = ".".join(filter(None, [*above, node.module]))
            yield from (f"{module}.{alias.name}".lstrip(".") for alias in node.names)
