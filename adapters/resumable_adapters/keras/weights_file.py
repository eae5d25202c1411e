"""Where Keras would put each of a model's variables in a `.weights.h5` file. `export` has no model to ask."""

import copy
import random
import sys
import weakref
from typing import Any

from resumable_adapters.keras.structure import Structure
from resumable_adapters.patch import around

#: By model: the paths of its variables, and their layout. Working it out takes far longer than a save.
_layouts: weakref.WeakKeyDictionary[Any, tuple[list[str], dict[str, Any] | str]] = weakref.WeakKeyDictionary()
_NAME_COUNTS = "object_name_uids"


def layout(model: Any, structure: Structure) -> dict[str, Any] | str:
    """By group in the file, the path of each dataset's variable. Or the reason why there is no such layout."""
    if model not in _layouts or _layouts[model][0] != list(structure.variables):
        _layouts[model] = list(structure.variables), _layout(model, structure)
    return _layouts[model][1]


def _layout(model: Any, structure: Structure) -> dict[str, Any] | str:
    try:
        groups = _rehearse_saving(model)
    except Exception as error:  # a layer's own saving code, which must not cost the checkpoint
        return f"Keras could not list its weights ({error!r:.200})"
    for group, stored in groups.items():
        if not all(id(variable) in structure.paths for variable in stored.values()):
            return f"the layer at {group!r} saves something other than its variables"
    return {group: {key: structure.paths[id(it)] for key, it in stored.items()} for group, stored in groups.items()}


def _list_variables(save: Any, optimizer: Any, group: dict[str, Any]) -> None:
    """Replaces `save_own_variables`, whose copies could not be traced back to the optimizer's variables."""
    group |= {str(place): variable for place, variable in enumerate(optimizer.variables)}


def _rehearse_saving(model: Any) -> dict[str, dict[str, Any]]:
    saving, shared = sys.modules["keras.src.saving.saving_lib"], sys.modules["keras.src.backend.common.global_state"]
    groups: dict[str, dict[str, Any]] = {}

    class Recorder(saving.H5IOStore):  # type: ignore[misc, name-defined]
        def __init__(self) -> None: ...

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return groups.setdefault(path, {})

    # Keras makes a few objects to compare with, which would take names and seeds from the program's later ones.
    counts, seeds = copy.copy(shared.get_global_attribute(_NAME_COUNTS)), random.getstate()
    try:
        with around(sys.modules["keras"].Optimizer, "save_own_variables", _list_variables):
            saving._save_state(model, Recorder(), assets_store=None, inner_path="", visited_saveables=set())
    finally:
        shared.set_global_attribute(_NAME_COUNTS, counts)
        random.setstate(seeds)
    return groups
