"""The adapter for scikit-learn. Its estimators are plain objects, but their losses and trees are compiled."""

import sys
from typing import Any

from resumable.adapter import Adapter

#: The compiled modules whose classes a checkpoint may have made. Each only does arithmetic.
_COMPILED = frozenset(
    f"sklearn.{name}"
    for name in """_loss._loss linear_model._sgd_fast tree._tree neighbors._kd_tree neighbors._ball_tree
    metrics._dist_metrics""".split()
)
#: Cython gives the classes of `sklearn._loss._loss` only the last part of its name.
_SHORT_NAMES = {"_loss": "sklearn._loss._loss"}


def _maker(module: str, name: str) -> Any:
    """A class, or the function by which Cython makes one, that is defined in a listed module."""
    found = vars(sys.modules[module]).get(name) if module in _COMPILED and module in sys.modules else None
    is_maker = isinstance(found, type) or name == "newObj" or name.startswith("__pyx_unpickle_")
    return found if is_maker and _module(found) == module else None


def _module(thing: Any) -> str:
    name = str(getattr(thing, "__module__", None))
    return _SHORT_NAMES.get(name, name)


class SklearnAdapter(Adapter):
    name = "sklearn"

    def allows(self, module: str, name: str) -> bool | None:
        is_compiled_class = _SHORT_NAMES.get(module, module) in _COMPILED
        return is_compiled_class or module.startswith("scipy.sparse.") or None

    def reduce(self, value: Any) -> Any | None:
        if _module(type(value)) not in _COMPILED:
            return None
        maker: Any
        maker, arguments, state = (*value.__reduce__(), None)[:3]
        return [_module(maker), maker.__name__, arguments, state] if _maker(_module(maker), maker.__name__) else None

    def rebuild(self, data: Any) -> Any:
        module, name, arguments, state = data
        maker = _maker(module, name)
        if maker is None or type(arguments) is not tuple:
            raise ValueError("unknown scikit-learn value")
        made = maker(*arguments)
        if state is not None:
            made.__setstate__(state)
        return made
