"""Gathers a value from every rank, through their framework's key-value store."""

import json
import time
from collections import Counter
from typing import Any

from resumable._errors import SaveError
from resumable._protocols import Team

TIMEOUT = 1800.0
POLL = 0.05


class Exchange:
    """Gathers over a team's store. Each channel belongs to one thread."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._counts: Counter[str] = Counter()

    def gather(self, channel: str, value: Any) -> list[Any]:
        """Every rank's value, or None for a rank that has left the run."""
        count = self._counts[channel] = self._counts[channel] + 1
        self.team.put(f"{channel}/{count}/{self.team.rank}", json.dumps(value))
        values = [self._await(f"{channel}/{count}/{rank}", rank, TIMEOUT) for rank in range(self.team.size)]
        if count > 1:  # everyone has read the last one, or they could not have written this
            self.team.delete(f"{channel}/{count - 1}/{self.team.rank}")
        return values

    def _await(self, key: str, rank: int, timeout: float) -> Any:
        deadline, pause = time.monotonic() + timeout, 0.0002
        while (text := self.team.get(key)) is None:
            if self.team.get(f"left/{rank}") is not None:
                return json.loads(self.team.get(key) or "null")
            if time.monotonic() > deadline:
                raise SaveError(f"rank {rank} has not answered for {timeout:.0f} s; every rank must enter the run")
            time.sleep(pause)
            pause = min(pause * 1.5, POLL)
        return json.loads(text)

    def leave(self, is_orderly: bool) -> None:
        self.team.put(f"left/{self.team.rank}", "true")
        deadline = time.monotonic() + (30 if is_orderly else 1)
        # The store may live in rank 0, and must outlast the others' last use of it.
        for rank in range(self.team.size) if self.team.rank == 0 else ():
            while self.team.get(f"left/{rank}") is None and time.monotonic() < deadline:
                time.sleep(0.01)
