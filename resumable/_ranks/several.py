"""`Ranks` for a job of several processes."""

from __future__ import annotations

from functools import partial
from typing import Any

from resumable._engine.ranks import Place, Stop, Wishes
from resumable._errors import SaveError
from resumable._protocols import Team
from resumable._ranks.agreement import Agreement
from resumable._ranks.exchange import Exchange
from resumable._storage.save import Save


class Several:
    needs_every_place, may_wait_at_the_end, may_skip_loops = True, False, True

    def __init__(self, team: Team) -> None:
        team.connect()
        self.rank, self.size = team.rank, team.size
        self._exchange = Exchange(team)
        self._agreement = Agreement(self._exchange)
        self._has_told_stop = False

    def gather(self, value: Any) -> list[Any]:
        return self._exchange.gather("resume", value)

    def pass_by(self, place: Place) -> bool:
        return self._agreement.pass_by(place)

    def decide(self, place: Place, is_run_by_all: bool, wishes: Wishes) -> tuple[bool, Stop | None]:
        agreement = self._agreement
        if agreement.broken:
            return is_run_by_all and (wishes.is_timed or wishes.is_requested), wishes.stop or agreement.stop
        if wishes.stop and not self._has_told_stop:
            self._has_told_stop = True
            agreement.ask(wishes.stop)
        is_due, stop = agreement.arrive(place, is_run_by_all)
        if not is_due and (wishes.is_requested or (wishes.is_timed and agreement.is_idle)):
            agreement.ask()
        return is_due, stop

    def go_past(self, place: Place) -> None:
        self._agreement.arrive(place, is_run_by_all=True, is_save_point=False)

    def share_checkpoint(self, save: Save, place: Place) -> None:
        if self._agreement.broken:
            raise SaveError(f"cannot save: {self._agreement.broken}")
        save.rank, save.is_agreed = self.rank, self._agreement.verdict
        save.gather = partial(self._exchange.gather, "checkpoint")
        self._agreement.claim(place)

    def share_snapshot(self, save: Save) -> None:
        save.rank, save.gather = self.rank, partial(self._exchange.gather, "snapshot")

    def leave_run(self, is_orderly: bool) -> None:
        self._agreement.close()
        if not self._agreement.is_cut_off:
            self._exchange.leave(is_orderly)
