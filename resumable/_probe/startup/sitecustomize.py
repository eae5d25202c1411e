"""The drill puts this folder on PYTHONPATH, so that its hooks are in place before the script's set-up code runs."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install(name: str) -> None:
    """By its file: importing the package would load NumPy before the script has set its variables."""
    spec = importlib.util.spec_from_file_location(f"_resumable_{name}", os.path.join(_HERE, os.pardir, f"{name}.py"))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.install()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 11):  # noqa: UP036 (the command may start other Pythons too)
    _install("writes")
    _install("clock")
_run_the_hidden_sitecustomize()
