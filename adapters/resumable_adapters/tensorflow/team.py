"""The workers of `MultiWorkerMirroredStrategy`, and the store of their coordination service."""

import json
import os
from contextlib import suppress
from itertools import count

import tensorflow as tf
from tensorflow.python.eager import context

from resumable import ResumeError

_runs = count()
_PATIENCE = 50  # milliseconds; the service has no way to ask without waiting


class WorkerTeam:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def connect(self) -> None:
        if context.context().coordination_service is None:
            raise ResumeError(
                "TF_CONFIG names several workers; make the MultiWorkerMirroredStrategy before the loops", page="ranks"
            )
        self._prefix = f"resumable/{next(_runs)}/"

    def put(self, key: str, value: str) -> None:
        with suppress(tf.errors.AlreadyExistsError):  # two ranks may ask for the same round
            context.context().set_config_key_value(self._prefix + key, value)

    def get(self, key: str) -> str | None:
        try:
            return str(context.context().get_config_key_value(self._prefix + key, _PATIENCE))
        except tf.errors.DeadlineExceededError:
            return None

    def delete(self, key: str) -> None:
        context.context().delete_config_key_value(self._prefix + key)


def find_team() -> WorkerTeam | None:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    cluster, task = config.get("cluster", {}), config.get("task", {})
    chiefs, workers = len(cluster.get("chief", ())), len(cluster.get("worker", ()))
    if chiefs + workers < 2 or task.get("type") not in ("chief", "worker"):
        return None
    return WorkerTeam(int(task.get("index", 0)) + chiefs * (task["type"] == "worker"), chiefs + workers)
