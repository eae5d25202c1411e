"""The processes of `jax.distributed`, and the store of their coordination service."""

from itertools import count
from typing import Any

import jax
from jax._src.distributed import global_state

_runs = count()


class JaxTeam:
    def __init__(self) -> None:
        self.rank: int = jax.process_index()
        self.size: int = jax.process_count()
        self._client: Any = global_state.client

    def connect(self) -> None:
        self._prefix = f"resumable/{next(_runs)}/"

    def put(self, key: str, value: str) -> None:
        # Two ranks may ask for the same round.
        self._client.key_value_set(self._prefix + key, value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(self._prefix + key))
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("NOT_FOUND"):
                raise
            return None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(self._prefix + key)


def find_team() -> JaxTeam | None:
    # Counting the processes starts the back end, after which the program could not join any.
    return JaxTeam() if jax.distributed.is_initialized() and jax.process_count() > 1 else None
