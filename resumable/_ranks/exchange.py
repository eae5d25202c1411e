"""Gathers a value from every rank, through their framework's key-value store."""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from resumable._errors import Abandoned
from resumable._protocols import Team

TIMEOUT = 1800.0
POLL = 0.05
_PIECE = 1 << 20  # characters; torch's store drops a connection that sends 8 MiB, and gRPC's limit is 4


class Exchange:
    """Gathers over a team's store. Each channel belongs to one thread."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._counts: Counter[str] = Counter()
        self._written: dict[str, list[str]] = {}  # by channel, the keys of its last gather
        #: Set as this rank leaves, which ends every gather.
        self.is_closed = False

    def gather(self, channel: str, value: Any, while_waiting: Callable[[float], object] = time.sleep) -> list[Any]:
        """Every rank's value, or None for a rank that has left the run."""
        count = self._counts[channel] = self._counts[channel] + 1
        try:
            keys = self._put(f"{channel}/{count}/{self.team.rank}", json.dumps(value))
            values = [self._await(f"{channel}/{count}/{rank}", rank, while_waiting) for rank in range(self.team.size)]
            # Every rank has joined this gather, so all have read the previous one.
            for key in self._written.get(channel, ()):
                self.team.delete(key)
        except Abandoned:
            raise
        except Exception as error:  # each framework's store raises its own kinds of error
            raise Abandoned(f"the ranks' store failed: {error}") from error
        self._written[channel] = keys
        return values

    def _put(self, key: str, text: str) -> list[str]:
        """Writes `text` in pieces, and returns their keys. `key` is written last, with the number of other pieces."""
        first, *others = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        pieces = {f"{key}+{place}": piece for place, piece in enumerate(others)} | {key: f"{len(others)} {first}"}
        for name, piece in pieces.items():
            self.team.put(name, piece)
        return list(pieces)

    def _await(self, key: str, rank: int, while_waiting: Callable[[float], object]) -> Any:
        deadline, pause, has_left = time.monotonic() + TIMEOUT, 0.0002, False
        while (text := self.team.get(key)) is None:
            if has_left:
                return None
            if self.is_closed:
                raise Abandoned(f"the run was left while it waited for rank {rank}")
            if time.monotonic() > deadline:
                raise Abandoned(f"rank {rank} has not answered for {TIMEOUT:.0f} s; every rank must enter the run")
            has_left = self.team.get(f"left/{rank}") is not None
            while_waiting(pause)
            pause = min(pause * 1.5, POLL)
        count, _, first = text.partition(" ")
        return json.loads(first + "".join(self.team.get(f"{key}+{place}") or "" for place in range(int(count))))

    def leave(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        with suppress(Exception):  # the store has gone, so there is nobody left to tell
            self.team.put(f"left/{self.team.rank}", "true")
            # The store may live in rank 0's process, so rank 0 stays until the others have left.
            for rank in range(self.team.size) if self.team.rank == 0 else ():
                while self.team.get(f"left/{rank}") is None and time.monotonic() < deadline:
                    time.sleep(0.01)
