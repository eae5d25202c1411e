"""All that a loader's worker must have again in order to go on: its generators, and its changes to the dataset."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from resumable.adapter import Handler, generators_in
from resumable_adapters.torch.data.carried import Changes, put_back


class WorkerState:
    """Lives in a worker of a map-style dataset. `saved` is what `after` gave in the worker that this one replaces."""

    def __init__(self, saved: dict[str, Any] | None) -> None:
        self._saved = saved
        self._roots: dict[str, Any] = {}
        self._generators: dict[str, Handler] = {}
        self._is_first_batch = saved is None
        self._before_batch = b""

    def begin(self, roots: dict[str, Any], fetch: Callable[[Any], Any]) -> None:
        """Called at the start of each pass. A persistent worker has several."""
        if self._roots:
            return
        self._roots, self._changes = roots, Changes(roots)
        if self._saved is None:
            self._find_generators()
            self._before_batch = pickle.dumps(self._read_generators())
        else:
            self._catch_up(self._saved, fetch)
            self._before_batch = pickle.dumps(self._saved)

    def _catch_up(self, saved: dict[str, Any], fetch: Callable[[Any], Any]) -> None:
        changes = saved.get("changes", {})
        self._changes.redo_first(changes, fetch)
        self._find_generators()
        for index in changes.get("last", ()):
            self._load(saved["before_last"])
            fetch(index)
        self._load(saved)

    def after(self, index: Any) -> bytes:
        """The state after a batch, pickled to go with it. The trainer unpickles it only at a save."""
        changes = self._changes.after(index)
        if self._is_first_batch and changes:  # it may have made a generator
            self._find_generators()
        self._is_first_batch = False
        state = self._read_generators()
        if changes:
            state["changes"] = changes
        if changes.get("last"):
            state["before_last"] = _generators_only(pickle.loads(self._before_batch))
        self._before_batch = pickle.dumps(state)
        return self._before_batch

    def rewind(self) -> None:
        """Undoes a batch that has to be made again."""
        self._load(pickle.loads(self._before_batch))

    def _find_generators(self) -> None:
        found = generators_in(self._roots["dataset"])
        found |= {f"collate_fn:{path}": it for path, it in generators_in(self._roots["collate_fn"]).items()}
        self._generators = {path: it for path, it in found.items() if "tensorflow" not in type(it).__module__}

    def _read_generators(self) -> dict[str, Any]:
        return {
            "torch": torch.get_rng_state().numpy(),
            "random": random.getstate(),
            "numpy": np.random.get_state(),
            "own": {path: handler.state() for path, handler in self._generators.items()},
        }

    def _load(self, state: dict[str, Any]) -> None:
        put_back(self._roots, state.get("changes", {}).get("values", {}))
        torch.set_rng_state(torch.from_numpy(state["torch"].copy()))
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        for path, saved in state["own"].items():
            self._generators[path].load(saved)


def _generators_only(state: dict[str, Any]) -> dict[str, Any]:
    return {name: state[name] for name in ("torch", "random", "numpy", "own")}
