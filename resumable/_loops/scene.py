"""What a run can see of its program, and what it has learnt about it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from resumable._errors import warn
from resumable._options import Options
from resumable._state.capture import Capture, Moment, random_state
from resumable._state.discovery import Scan
from resumable._state.frames import Scope, Stack
from resumable._state.generators import Generators
from resumable._state.restore import Restore
from resumable._state.settings import Settings
from resumable._state.tracker import Tracker
from resumable._state.weights import Weights


class Scene:
    def __init__(self, options: Options) -> None:
        self._options, self._stack = options, Stack()
        self._warned: set[str] = set()
        self.tracker = Tracker()
        #: Of the latest scan, for the moments at which a new one would cost too much.
        self.weights = Weights()
        self.generators = Generators(Scan([]))
        self.in_reach: set[int] = set()

        # These are saved with a checkpoint.
        self.settings: Settings = {}
        #: By loop key: `step`, the items done in finished passes; `trains`, if weights changed in one;
        #: `data`, the path of its iterable.
        self.loops: dict[str, dict[str, Any]] = {}

    def scan(self, everything: bool = False) -> Scan:
        options = self._options
        given = [Scope("<state>", "", options.state)]  # type: ignore[arg-type]
        scopes, code = self._stack.scopes() if options.discover else ([], [])
        scan = Scan(given, scopes, code, options.ignore, lambda value: everything or self.tracker.is_old(value))
        self.weights, self.generators = Weights(scan), Generators(scan)
        self.in_reach = {id(node.value) for node in scan.nodes}
        return scan

    def capture(self, scan: Scan, full: bool, skip: Collection[int] = ()) -> Moment:
        return Capture(self.tracker, scan, full, skip).moment

    def restore(self, scan: Scan, moment: dict[str, Any]) -> Restore:
        return Restore(self.tracker, scan, moment, self._options.ignore)

    def randomness(self) -> dict[str, Any]:
        return {"random": random_state(), "generators": self.generators.capture()}

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
