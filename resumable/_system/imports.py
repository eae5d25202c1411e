"""Tells when a module has been imported. The drill loads this file by itself, so it uses only the standard library."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    def __init__(self, spec: ModuleSpec, on_import: Callable[[str], None]) -> None:
        self._spec, self._on_import = spec, on_import
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._on_import(self._spec.name)


class _Finder:
    def __init__(self, names: Collection[str], on_import: Callable[[str], None]) -> None:
        self._names, self._on_import = names, on_import

    def find_spec(self, name: str, *place: Any) -> ModuleSpec | None:
        later: Any = sys.meta_path[sys.meta_path.index(self) + 1 :] if name in self._names else ()
        spec = next(filter(None, (it.find_spec(name, *place) for it in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._tell)
        return spec

    def _tell(self, name: str) -> None:
        if self in sys.meta_path:  # a module may be found long before it is run
            self._on_import(name)


@contextmanager
def watching_imports(names: Collection[str], on_import: Callable[[str], None]) -> Iterator[None]:
    """Call `on_import` for each of these modules: at once if it has been imported, and else as soon as it is."""
    finder = _Finder(names, on_import)
    for name in filter(sys.modules.get, names):
        on_import(name)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
