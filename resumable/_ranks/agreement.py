"""How ranks come to save at the same step, through their framework's key-value store.

Training threads never exchange anything. A helper thread on each rank waits for any rank to ask for a
round. In a round all ranks tell their place; a save is then due at the first save point after the
furthest of them, and is kept only if every rank got there. A loop that one rank may run alone, such as
validation, has save points only once a round has found all ranks inside it.
"""

from __future__ import annotations

import math
import threading
import time

import msgspec

from resumable._engine.shared.ranks import Place, Stop
from resumable._errors import Abandoned
from resumable._ranks.exchange import POLL, TIMEOUT, Exchange

_HOLD = 2.0  # seconds
_REMINDER = 0.1  # seconds between the rounds that look for a pass which all ranks are in


class _Wish(msgspec.Struct):
    stop: Stop | None
    #: The save must be at a save point of the top-level loop.
    at_top: bool


class _Report(msgspec.Struct):
    """What a rank says in a round."""

    place: Place
    may_save_here: bool
    wish: _Wish | None
    claimed: Place | None
    has_target: bool

    def may_yet_claim(self, place: Place) -> bool:
        return self.place < place or (self.place == place and self.may_save_here)


class Agreement:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._nudge = threading.Event()
        self._place: Place = []  # the last that this rank has come to
        self._may_save_here = False
        self._has_used_target_here = False
        self._wish: _Wish | None = None
        self._target: Place | None = None
        self._at_top = False  # the target must be a save point of the top-level loop
        self._common: Place | None = None  # the pass that all ranks were in, when the target was set
        self._reminded = 0.0
        self._claimed: Place | None = None  # where this rank has captured a save that is not yet agreed
        self._awaited: Place | None = None  # where another rank has captured a save that this one has yet to reach
        self._verdict = self._is_holding = self._is_closed = False
        #: Why the team stops at its next save.
        self.stop: Stop | None = None
        #: Set once a rank has left, or the store is gone. No further save can be agreed.
        self.broken: str | None = None
        self._deadline = math.inf  # `verdict` gives up at this time
        self._thread = threading.Thread(target=self._serve, name="resumable-agreement", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._wish is None and self._target is None

    def ask(self, stop: Stop | None = None) -> None:
        with self._changed:
            earlier = self._wish.stop if self._wish else None
            self._wish = _Wish(stop or self.stop or earlier, at_top=False)
        self._nudge.set()

    def arrive(self, place: Place, is_run_by_all: bool, is_save_point: bool = True) -> tuple[bool, Stop | None]:
        """Note that this rank has come to `place`. Whether the team saves here, and why it then stops."""
        with self._changed:
            # Wait only briefly for a round to end, as a rank may be dead. At worst, the save is then made again.
            self._changed.wait_for(lambda: not self._is_holding, _HOLD)
            self._is_holding = False
            self._place, self._may_save_here = place, is_save_point
            if self._awaited is not None and place > self._awaited:
                self._awaited = None
                self._nudge.set()
            if not is_save_point or not self._is_past_target(place):
                return False, None
            if not is_run_by_all and place[:-1] != self._common:
                self._look_for_a_common_pass()
                return False, None
            self._target, self._has_used_target_here = None, True
            return True, self.stop

    def _is_past_target(self, place: Place) -> bool:
        if self._target is None or place <= self._target:
            return False
        return len(place) == 1 or not self._at_top

    def _look_for_a_common_pass(self) -> None:
        now = time.monotonic()
        if now > self._reminded + _REMINDER:
            self._reminded = now
            self._nudge.set()

    def leave(self) -> None:
        """This rank goes on into the step, where it may wait in a collective. So nobody must wait for its claim."""
        with self._changed:
            if self._has_used_target_here or self._awaited == self._place:
                self._nudge.set()
            self._may_save_here = self._has_used_target_here = False

    def pass_by(self, place: Place) -> bool:
        """The quick form of `arrive`. False, with nothing noted, if anything is under way."""
        with self._lock:
            if self._is_holding or self._target is not None or self._awaited is not None or self.broken:
                return False
            self._place, self._may_save_here = place, False
            return True

    def claim(self, place: Place) -> None:
        with self._changed:
            self._claimed, self._has_used_target_here = place, False
        self._nudge.set()

    def verdict(self) -> bool:
        """Wait to learn whether every rank captured the place that this one claimed."""
        deadline = time.monotonic() + TIMEOUT
        with self._changed:
            while self._claimed is not None:
                if self.broken or self._is_closed or time.monotonic() > min(deadline, self._deadline):
                    raise Abandoned(self.broken or "the other ranks have not reached its save point")
                self._changed.wait(POLL)
            return self._verdict

    def is_agreed_within(self, seconds: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._claimed is None or self.broken, seconds)
            return self._claimed is None and self._verdict

    def give_up_in(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def close(self) -> None:
        self._is_closed = True
        self._nudge.set()
        self._thread.join(1)  # it may hang on a store whose host has gone

    def _serve(self) -> None:
        team, number = self._exchange.team, 0
        try:
            while self.broken is None:
                if is_asking := self._nudge.wait(POLL):
                    self._nudge.clear()  # clear it only if it was set, or a nudge that has just come would be lost
                if self._is_closed:
                    return
                if is_asking:
                    team.put(f"round/{number}", "asked")
                if is_asking or team.get(f"round/{number}") is not None:
                    self._round()
                    number += 1
        except Exception as error:  # told to whoever next needs the team
            self.broken = str(error) if isinstance(error, Abandoned) else f"the ranks' store failed: {error}"
        finally:
            with self._changed:
                self._is_holding = False
                self._changed.notify_all()

    def _round(self) -> None:
        self._exchange.gather("ready", True)  # so that training is held only for the gather below
        with self._changed:
            self._is_holding = True
            mine = _Report(self._place, self._may_save_here, self._wish, self._claimed, self._target is not None)
        answers = self._exchange.gather("place", msgspec.to_builtins(mine))
        with self._changed:
            if None in answers:
                self.broken = f"rank {answers.index(None)} has left the run"
            else:
                self._decide(msgspec.convert(answers, list[_Report]), mine)
            self._is_holding = False
            self._changed.notify_all()

    def _decide(self, ranks: list[_Report], mine: _Report) -> None:
        """Settles the claimed saves and sets the next target. All ranks have the same input, and so the same result."""
        is_dropped = self._settle_claims(ranks, mine)
        targets = [rank.has_target for rank in ranks]
        if any(targets) and not all(targets) and not is_dropped:
            return  # some have begun the save, and the others must come to the same place. Wishes wait for that
        if self._wish is mine.wish:
            self._wish = None
        wishes = [rank.wish for rank in ranks if rank.wish]
        if is_dropped:  # as with passes of unequal length: the ranks meet again between two passes
            wishes.append(_Wish(None, at_top=True))
        # While all still look for a save point, the target may move to a pass that they have all come to.
        if wishes or all(targets):
            self._aim_past([rank.place for rank in ranks])
        if wishes:
            self._at_top = any(wish.at_top for wish in wishes)
            self.stop = self.stop or next((wish.stop for wish in wishes if wish.stop), None)

    def _aim_past(self, places: list[Place]) -> None:
        self._target = max(places)
        is_common = all(place[:-1] == self._target[:-1] for place in places)
        self._common = self._target[:-1] if is_common else None

    def _settle_claims(self, ranks: list[_Report], mine: _Report) -> bool:
        """Gives this rank's claim its verdict, if all can tell by now. Returns whether any claim was dropped."""
        self._awaited, is_dropped = None, False
        for place in sorted(rank.claimed for rank in ranks if rank.claimed):
            absent = [rank for rank in ranks if rank.claimed != place]
            if absent and all(rank.may_yet_claim(place) for rank in absent):
                if mine.claimed != place and self._awaited is None:
                    self._awaited = place
                continue
            if mine.claimed == place:
                self._claimed, self._verdict = None, not absent
            is_dropped |= bool(absent)
        has_moved_on = (self._place, self._may_save_here) != (mine.place, mine.may_save_here)
        if self._awaited is not None and has_moved_on:  # in the course of this round, so the others have not heard
            self._nudge.set()
        return is_dropped
