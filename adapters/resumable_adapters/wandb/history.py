"""The rows of one W&B run. W&B takes each step once and in order, and cannot go back."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

#: W&B stores what it is given some seconds later. So a checkpoint keeps this many values, to send again after a kill.
MOST_KEPT = 20_000


def _plain(data: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and texts, as they are now. Not media."""
    found: dict[str, Any] = {}
    for key, value in data.items():
        value = value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
        if value is None or isinstance(value, bool | int | float | str):
            found[key] = value
        elif type(value) is dict and all(type(it) is str for it in value) and len(inner := _plain(value)) == len(value):
            found[key] = inner
    return found


class History:
    """`first` is the step at which the first launch began, and `theirs` the one that W&B is at in this process.

    W&B has the rows before `stored`; if that is not known, it is taken to have all up to the save.
    """

    def __init__(self, send: Callable[..., None], first: int, theirs: int, stored: int | None, saved: Any) -> None:
        self._send, self._theirs = send, theirs
        self._stored: int = stored if stored is not None else saved["step"] if saved else 0
        #: The step of the open row, as it would be in a job that never stopped.
        self.step = first
        #: The open row is held here: W&B would close it at a stop, and refuse the rest of it after the resume.
        self._unsent: list[dict[str, Any]] = []
        self._is_numbered = False  # whether the program has passed `step=` itself
        self._recent: deque[tuple[int, dict[str, Any], bool]] = deque()
        self._kept = 0
        if saved:
            for step, data, closes in saved["recent"]:
                self.log(data, step, closes)
            self._move_to(saved["step"])

    def state(self) -> dict[str, Any]:
        return {"step": self.step, "recent": list(self._recent)}

    def log(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        closes = step is None if commit is None else bool(commit)
        if step is not None and step < self.step:
            self.flush()
            if step < self._theirs:
                self._send(data, step, commit)  # for W&B to refuse in its own words
            return
        if step is not None:
            self._is_numbered = True
            self._move_to(int(step))
        plain = {"_timestamp": time.time()} | _plain(data)
        self._keep(plain, closes)
        if self.step >= self._stored:
            self._unsent.append({**data, **plain})
            if closes or data.keys() - plain.keys():  # media may change if they wait
                self.flush(closes)
        self.step += closes

    def _move_to(self, step: int) -> None:
        if step > self.step:
            self.flush(closes=True)
            self.step = step

    def _keep(self, plain: dict[str, Any], closes: bool) -> None:
        self._recent.append((self.step, plain, closes))
        self._kept += len(plain)
        while self._kept > MOST_KEPT and self._recent[0][0] < self.step:
            self._kept -= len(self._recent.popleft()[1])

    def flush(self, closes: bool = False) -> None:
        while self._unsent:
            data = self._unsent.pop(0)
            is_last = closes and not self._unsent
            # Without a number where the program gave none, since another process may be adding rows too.
            self._send(data, self.step if self._is_numbered or self._theirs != self.step else None, is_last)
            self._theirs = self.step + is_last
