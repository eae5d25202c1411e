"""A script's own `tf.train.Checkpoint` and its manager, which go on beside the run."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint.checkpoint import CheckpointLoadStatus, InitializationOnlyStatus
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.trackable.data_structures import TrackableDataStructure

from resumable.adapter import Handler, Role, refuse_inexact
from resumable_adapters.keras import lazy
from resumable_adapters.patch import around

_LACKS_LATEST = "_resumable_lacks_latest"
#: What `restore` returns.
STATUSES = (CheckpointLoadStatus, InitializationOnlyStatus)


def forget_deferred_restores(holders: Iterable[Any]) -> None:
    """Drops the values that TensorFlow's `restore` keeps for later variables. They would overwrite the run's own."""
    waiting = list(holders)
    seen = set(map(id, waiting))
    for holder in waiting:
        if not isinstance(holder, Trackable):
            continue
        holder._maybe_initialize_trackable()
        holder._deferred_dependencies.clear()
        getattr(holder, "_deferred_slot_restorations", {}).clear()  # of an optimizer from `tf.compat.v1`
        for _, inner in holder._checkpoint_dependencies:
            if isinstance(inner, TrackableDataStructure) and id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)


def _refuse_missing_variables(write: Callable[..., Any], checkpoint: Any, *args: Any, **options: Any) -> Any:
    held = tf.train.TrackableView(checkpoint).descendants() if lazy.is_waiting() else ()
    if missing := next((f"{type(it).__name__}.{path}" for it in held for path in lazy.lacking_in(it)), None):
        refuse_inexact(
            f"your own checkpoint lacks {missing}, which the script has not made again since the resume",
            "Create it before the loops.",
            page="made-in-loops",
        )
    return write(checkpoint, *args, **options)


def watching() -> AbstractContextManager[None]:
    return around(tf.train.Checkpoint, "_write", _refuse_missing_variables)  # every way to save goes through it


class _CheckpointHandler(Handler):
    """Saves a `tf.train.Checkpoint`'s count of saves, and lets discovery go on into the objects that it holds."""

    def state(self) -> dict[str, Any]:
        counter = self.target._save_counter
        return {"saves": 0 if counter is None else int(counter)}

    def load(self, state: dict[str, Any]) -> None:
        if state != self.state():
            self.target.save_counter.assign(state["saves"])

    def attributes(self) -> dict[str, Any]:
        return {
            name: it for name, it in vars(self.target).items() if not name.startswith("_") and name != "save_counter"
        }


class _ManagerHandler(Handler):
    """Resets a manager's list of checkpoints. It has read its folder before the resume took that back."""

    role = Role.DATA

    def state(self) -> dict[str, Any]:
        step = None if self.target.checkpoint_interval is None else self.target._last_checkpoint_step
        return {"latest": self.target.latest_checkpoint, "step": None if step is None else int(step)}

    def load(self, state: dict[str, Any]) -> None:
        manager = self.target
        on_disk = tf.train.CheckpointManager(manager.checkpoint, manager.directory, max_to_keep=None)
        manager._maybe_delete = on_disk._maybe_delete
        manager._last_preserved_timestamp = on_disk._last_preserved_timestamp
        manager._last_checkpoint_step = state["step"]
        is_deleted = state["latest"] is not None and state["latest"] not in manager.checkpoints
        vars(manager)[_LACKS_LATEST] = is_deleted
        if not is_deleted:
            manager._latest_checkpoint = state["latest"]

    def is_pending(self) -> bool:
        """If that checkpoint is gone and no journal has brought it back, the manager's next save sets another."""
        return bool(vars(self.target).get(_LACKS_LATEST))

    def attributes(self) -> dict[str, Any]:
        return {"checkpoint": self.target.checkpoint}


def handler(value: Any) -> Handler | None:
    if issubclass(type(value), tf.train.CheckpointManager):
        return _ManagerHandler(value)
    return _CheckpointHandler(value) if issubclass(type(value), tf.train.Checkpoint) else None
