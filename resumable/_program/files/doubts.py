"""The files that cannot go back, and the refusal that names them."""

from __future__ import annotations

from collections.abc import Callable

from resumable._consent import refuse_inexact
from resumable._engine.shared.ranks import Ranks
from resumable._errors import listed
from resumable._files.hearing.hearing import unheard
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.plan import Step
from resumable._files.undoing.undoing import Undoing
from resumable._program.files.desk import Desk

_MOST_TOLD = 5


class Doubts(dict[str, str]):
    """By path, why a file cannot go back."""

    def __init__(self, desk: Desk, ranks: Ranks) -> None:
        self._desk, self._ranks = desk, ranks
        #: A variable that differs, as if set-up code had read the loops' output.
        self.unrelated = ""

    def carry_out(self, undoing: Undoing, steps: list[Step]) -> None:
        for doubt in undoing.try_to_carry_out(steps):
            self[doubt.args[0]] = doubt.args[1]

    def attempt(self, deed: Callable[[], int | None]) -> int:
        try:
            with unheard():
                return deed() or 0
        except InDoubt as doubt:
            self[doubt.args[0]] = doubt.args[1]
            return 0

    def refuse(self, gap: str | None = None) -> None:
        """All ranks refuse together. With consent, a file in doubt stays as it is."""
        own = {path: self[path] for path in sorted(self)[: 4 * _MOST_TOLD]}
        self.clear()
        gaps, doubts, variables = zip(*filter(None, self._ranks.gather([gap, own, self.unrelated])))
        if gap := next(filter(None, gaps), None):
            refuse_inexact(f"what the loops did to files after the checkpoint cannot be undone: {gap}", page="files")
        if reasons := {path: reason for found in doubts for path, reason in found.items()}:
            self._refuse_files(reasons, next(filter(None, variables), ""))

    def _refuse_files(self, reasons: dict[str, str], unrelated: str) -> None:
        first, *others = reasons
        cause = f"{self._desk.shown(first)} {reasons[first]}"
        if others:
            cause += f"; {listed(list(map(self._desk.shown, others)))} cannot go back either"
        names = list(map(self._desk.as_ignored, reasons))
        remedy = f"To leave {'them as they are' if others else 'it as it is'}, pass ignore={names!r}."
        if unrelated:
            remedy += f" If the difference has another cause, pass ignore={[unrelated]!r} instead."
        refuse_inexact(cause, remedy, page="files")
