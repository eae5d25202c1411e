"""The drill puts this folder on PYTHONPATH, so that its hooks are in place before the script's set-up code runs."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str) -> Any:
    """Loads a module by its path. This Python may lack the package."""
    spec = importlib.util.spec_from_file_location(
        f"_resumable_{os.path.basename(name)}", os.path.join(_HERE, os.pardir, f"{name}.py")
    )
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _keep_a_journal() -> None:
    try:
        from resumable._probe import writes
    except ImportError:  # the command has started another Python. The drill names what that one changes
        return
    writes.install()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 11):  # noqa: UP036 (the command may start other Pythons too)
    _keep_a_journal()
    _load("clock").install()
    _load("services").install(_load("../_system/imports").watching_imports)
_run_the_hidden_sitecustomize()
