"""`Ranks` for a job of several processes."""

from __future__ import annotations

import threading
import time
from functools import partial
from typing import Any

from resumable._engine.shared.ranks import Place, Stop, Wishes
from resumable._errors import Abandoned
from resumable._protocols import Team
from resumable._ranks.agreement import Agreement
from resumable._ranks.exchange import POLL, Exchange
from resumable._ranks.pulse import Pulse
from resumable._storage.writing.save import Save

_HASTE, _LATEST_ARRIVAL = 2.0, 5.0  # seconds


class Several:
    needs_every_place, may_wait_at_the_end, may_skip_loops = True, False, True

    def __init__(self, team: Team) -> None:
        team.connect()
        self.rank, self.size = team.rank, team.size
        self._exchange = Exchange(team)
        self._pulse = Pulse(team)
        self._agreement = Agreement(self._exchange)
        self._farewell = 30.0  # seconds for which rank 0 waits for the others to leave
        self._has_told_stop = False

    def gather(self, value: Any) -> list[Any]:
        return self._exchange.gather("resume", value, self._pause)

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if not self._pulse.has_waited(seconds):
            raise Abandoned(self._pulse.complaint)

    def _wait_for(self, event: threading.Event) -> None:
        while not event.wait(POLL):
            if not self._pulse.has_waited(POLL):
                raise Abandoned(self._pulse.complaint)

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

    def leave_save_point(self) -> None:
        self._agreement.leave()

    def go_past(self, place: Place) -> None:
        self._agreement.arrive(place, is_run_by_all=True, is_save_point=False)

    def share_checkpoint(self, save: Save, place: Place) -> None:
        if self._agreement.broken:
            raise Abandoned(self._agreement.broken)
        save.rank, save.is_agreed, save.wait_for = self.rank, self._agreement.verdict, self._wait_for
        save.gather = partial(self._exchange.gather, "checkpoint")
        if self.rank:
            # Not before all are at the save point. One that is not may need this rank in a collective.
            save.may_ask = partial(self._agreement.is_agreed_within, _LATEST_ARRIVAL)
        self._agreement.claim(place)

    def share_snapshot(self, save: Save) -> None:
        save.rank, save.gather, save.wait_for = self.rank, partial(self._exchange.gather, "snapshot"), self._wait_for

    def hurry(self) -> None:
        self._pulse.patience, self._farewell = _HASTE, 1.0
        self._agreement.give_up_in(_HASTE)

    def leave_run(self) -> None:
        self._exchange.is_closed = True
        self._agreement.close()
        # In a thread, since a store whose host has vanished does not answer at all.
        leaver = threading.Thread(target=self._exchange.leave, args=[self._farewell], daemon=True)
        leaver.start()
        leaver.join(self._farewell + 1)
        self._pulse.close()
