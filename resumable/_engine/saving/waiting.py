"""Puts a save off while it would lose something that a later save point may not."""

from __future__ import annotations

from resumable._consent import Concern, Lasts, Ledger
from resumable._cpython.bytecode import Site
from resumable._engine.shared.levels import Level
from resumable._engine.shared.save_points import Obstacle
from resumable._errors import notify

#: A save waits for work in flight at this many save points in a row. Then it is made without that work.
MOST_TRIES = 64


class Waiting:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: The causes for which waiting has not helped.
        self._hopeless: set[str] = set()
        #: The inner loops in which a save would lose something, and why.
        self._sites: dict[Site, str] = {}
        #: The causes for which a save has been put off from the inside of an iteration to its end, and the reverse.
        self._met_inside: set[str] = set()
        self._met_between: set[str] = set()
        self._told: set[str] = set()
        self._tries = 0

    def reason_at(self, level: Level) -> str | None:
        """Why an inner loop has no save points, if an earlier pass of it has shown that it cannot have exact ones."""
        return self._sites.get(level.loop.driver.site)

    def puts_off(self, chain: list[Level], losses: list[Concern]) -> bool:
        """Whether a save with these losses waits. If it waits for the innermost pass, that loses its save points."""
        level = chain[-1]
        if not losses:
            self._tries = 0
            return False
        if not self._is_worth_it(level, losses):
            self._hopeless.update(loss.cause for loss in losses)
            self._sites.clear()
            return False
        for loss in losses:
            if loss.lasts is Lasts.A_PASS and self._may_be_made_again(level, loss):
                self._met_between.add(loss.cause)
            elif loss.lasts is Lasts.A_PASS:
                self._met_inside.add(loss.cause)
                self._sites[level.loop.driver.site] = loss.message
                level.lose_save_points(Obstacle.UNSAVABLE)
                return True
        self._tries += 1
        for loss in losses:
            if loss.cause not in self._told:
                self._told.add(loss.cause)
                notify(f"a save waits for a later save point: {loss.message}", page=loss.page)
        return True

    def _is_worth_it(self, level: Level, losses: list[Concern]) -> bool:
        if self._ledger.allows_inexact or self._ledger.lasting:
            return False
        return all(self._may_pass(level, loss) for loss in losses)

    def _may_pass(self, level: Level, loss: Concern) -> bool:
        loop = level.loop
        if loss.cause in self._hopeless or loop.is_at_limit or loop.is_exhausted:
            return False
        if loss.lasts is Lasts.A_WHILE:
            return self._tries < MOST_TRIES
        if loss.lasts is Lasts.FOR_GOOD:
            return False
        if self._may_be_made_again(level, loss):
            return self._tries < MOST_TRIES
        # If the loops around it run only once, the end of this pass is the end of the job.
        has_later_passes = any(outer.loop.total != 1 for outer in level.chain()[:-1])
        return has_later_passes and loss.cause not in self._met_between

    def _may_be_made_again(self, level: Level, loss: Concern) -> bool:
        """As is a loader that the top of each epoch makes. Inside the epoch it is not lost, since a replay makes it."""
        return level.nested_at is not None and loss.cause not in self._met_inside
