"""Tells a rank that is slow from one that has died. Their store cannot.

A rank that has been kept waiting calls the roll, and a thread on every rank answers. Once all have, the next call goes
out. So all were alive for as long as new calls come. While nobody waits, nothing is written.
"""

from __future__ import annotations

import threading

from resumable._protocols import Team

#: Seconds. A rank that keeps Python's interpreter lock for this long is taken for dead too.
SILENCE = 10.0
_BEAT = 0.25
_WORTH_ASKING = 0.5


class Pulse:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._call = 0
        #: Seconds waited since the last roll call. It sums short waits, as a clock runs on while a job is suspended.
        self._waited = 0.0
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="resumable-pulse", daemon=True)
        self.patience = SILENCE
        #: The ranks that have not answered the last call; or the error, if the store has failed.
        self.silent: list[int] | Exception = []
        self._thread.start()

    def has_waited(self, seconds: float) -> bool:
        """Adds `seconds` to the time waited. Returns False if a rank has been silent for too long to go on waiting."""
        self._waited += seconds
        return self._waited <= self.patience

    @property
    def complaint(self) -> str:
        if isinstance(self.silent, Exception):
            return f"the ranks' store failed: {self.silent}"
        who = f"rank {self.silent[0]}" if self.silent else "the ranks' store"
        return f"{who} has not answered for {self.patience:.0f} s, and seems to have died"

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(1)  # it may hang on a store whose host has gone

    def _serve(self) -> None:
        try:
            self._team.put(f"here/0/{self._team.rank}", "1")
            while not self._is_closed.wait(_BEAT):
                self._answer()
                if self._waited >= _WORTH_ASKING:
                    self._call_the_roll()
        except Exception as error:  # told by whoever gives up waiting
            self.silent = error

    def _answer(self) -> None:
        team = self._team
        while team.get(f"call/{self._call + 1}") is not None:
            team.put(f"here/{self._call + 1}/{team.rank}", "1")
            team.delete(f"here/{self._call}/{team.rank}")
            self._call, self._waited, self.silent = self._call + 1, 0.0, []

    def _call_the_roll(self) -> None:
        team = self._team
        absent = (rank for rank in range(team.size) if team.get(f"here/{self._call}/{rank}") is None)
        self.silent = [rank for rank in absent if team.get(f"left/{rank}") is None]
        if not self.silent:
            team.put(f"call/{self._call + 1}", "1")
            self._answer()
