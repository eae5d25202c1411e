"""Follows a source that a resume has to replay, so that the replay goes as the first pass did, or is known not to."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import xxhash

from resumable._data.draws import Draws, States
from resumable._data.fingerprints import fingerprint
from resumable._data.inputs import Inputs
from resumable._data.racing import race_in
from resumable._progress import is_time_to_look
from resumable._protocols import Skip, Source
from resumable._state.codec.tree import freeze, thaw

MAX_DRAWS_BYTES = 128 << 20
#: If, after this many items, recording takes over this share of the time, unused generators are no longer read.
_TRIAL_ITEMS, _FOLLOWING_SHARE = 256, 0.05
#: The source's inputs are checked after items 1, 2, 4 and so on, and after others while within this time budget.
_WATCHING_SECONDS, _WATCHING_SHARE = 0.02, 0.01
_REMEDY = "Loop over a range and fetch in the body"


class Tape(Iterator[Any]):
    """It keeps the source's random draws and a hash of its items, and watches what the source reads."""

    def __init__(self, source: Source, written: Any = None) -> None:
        self._source, self._written = source, thaw(written) or {}
        self.iterator: Iterator[Any] = iter(())
        self._draws: Draws | None = None  # None if there is nothing to follow
        self._is_whole = self._is_following = False
        self._count = self._hashed = 0
        self._hash = ""
        self._sorts_keys = not self._written or "sorted" in self._written
        self._to_put_back: dict[int, States] | None = None  # during a replay
        self._settings: Inputs | None = None
        self._watched: Inputs | None = None
        self._problem: str | None = None
        self._began, self._spent_following, self._spent_watching = time.perf_counter(), 0.0, 0.0
        #: Whether a replay has met other items than the saved run did.
        self.has_other_items = False

    @property
    def runs_code(self) -> bool:
        """Known once the source is open."""
        return self._draws is not None

    def _resumable_inner(self) -> Iterator[Any]:
        return self.iterator

    def open(self) -> Iterator[Any]:
        """Opens the source. Returns this tape if the source must be recorded, and otherwise its own iterator."""
        self._attach(self._source.open())
        return self if self._draws else self.iterator

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        def skip_with_draws(iterator: Iterator[Any], count: int) -> None:
            self._attach(iterator)
            self._to_put_back = self._draws.by_fetch if self._draws else None
            skip(self if self._draws else iterator, count)
            self._to_put_back = None

        self.iterator = self._source.reopen(index, position, skip_with_draws)
        self._count, self._settings = index, None
        self.has_other_items = self._hashed == self._written.get("hashed") and self._hash != self._written["hash"]
        self._is_following = self._written.get("hashed", index) == index or bool(self._draws and self._draws.has_drawn)
        return self if self._draws else self.iterator

    def _attach(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        if roots := self._source.replayed():
            self._is_whole = any(root is self._source.iterable for root in roots)
            inputs = Inputs(self._roots(roots))
            self._draws = Draws(inputs.generators, self._written.get("draws")) if inputs.runs_code else None
            self._is_following, self._settings = inputs.runs_code, inputs
            self._note_race(inputs)
            inputs.keep_only_settings()

    def _note_race(self, inputs: Inputs) -> None:
        self._problem = self._problem or race_in(inputs)
        inputs.iterators.clear()  # a loader's workers end with their iterator

    def _roots(self, replayed: list[Any]) -> list[Any]:
        return [*replayed, self.iterator] if self._is_whole else replayed

    def problem(self) -> str | None:
        """Why a replay would not get to where the pass is now, and the remedy."""
        if self._source.may_know_its_position():
            return None
        if self._problem is None and self._settings is not None:
            self._note_change(self._settings.changed())
        self._note_change(self._source.drift())
        return self._problem

    def _note_change(self, what: str | None) -> None:
        if what is not None and self._problem is None:
            self._problem, self._is_following = (
                f"the loop's body changes {what}, which its source reads as it goes. {_REMEDY}",
                False,
            )

    def written(self) -> Any:
        if self._draws is None:
            return None
        # What the last item's body changed matters from the next fetch on, which may be made by a resume.
        changed = self._watched.changed() if self._watched else self._written.get("changed")
        written = {"draws": self._draws.written(), "hash": self._hash, "hashed": self._hashed, "changed": changed}
        return freeze(written | ({"sorted": True} if self._sorts_keys else {}))

    def __next__(self) -> Any:
        if self._to_put_back is not None:
            return self._replay_one(self._to_put_back)
        if not self._is_following:
            return next(self.iterator)
        assert self._draws is not None
        began, watched, self._watched = time.perf_counter(), self._watched, None
        self._note_change(watched.changed() if watched else self._written.pop("changed", None))
        self._spent_watching += (watched_until := time.perf_counter()) - began
        before, fetch_began = self._draws.states(), time.perf_counter()
        item = next(self.iterator)
        fetch_ended = time.perf_counter()
        self._draws.note(self._count, before, self._is_whole)
        self._count += 1
        self._add_to_hash(item)
        self._spent_following += time.perf_counter() - watched_until - (fetch_ended - fetch_began)
        self._plan_next_fetch(self._draws, item)
        return item

    def _replay_one(self, draws: dict[int, States]) -> Any:
        assert self._draws is not None
        self._draws.put_back(draws.pop(self._count, {}))
        item = next(self.iterator)
        self._count += 1
        if self._hashed < self._written.get("hashed", 0):
            self._add_to_hash(item)
        return item

    def _add_to_hash(self, item: Any) -> None:
        if self._is_whole and self._hashed == self._count - 1:
            self._hash = xxhash.xxh3_64_hexdigest((self._hash + fingerprint(item, True, self._sorts_keys)).encode())
            self._hashed += 1

    def _plan_next_fetch(self, draws: Draws, item: Any) -> None:
        now, is_check = time.perf_counter(), is_time_to_look(self._count)
        elapsed = now - self._began
        if draws.nbytes > MAX_DRAWS_BYTES:
            self._problem = (
                f"its random draws since the pass began take more than {MAX_DRAWS_BYTES >> 20} MiB. {_REMEDY}, "
                "or give the source a state_dict"
            )
        draws.is_narrowed |= self._count >= _TRIAL_ITEMS and self._spent_following > _FOLLOWING_SHARE * elapsed
        if self._problem or (draws.is_narrowed and not draws.has_drawn):
            self._is_following = False
        elif is_check and not self._source.replayed():  # it has turned out to know its own position
            self._is_following, self._draws, self._settings = False, None, None
        elif is_check or self._spent_watching < _WATCHING_SECONDS + _WATCHING_SHARE * elapsed:
            self._watched = Inputs(self._roots(self._source.replayed()), item)
            if is_check:
                self._note_race(self._watched)
            if self._settings is None:
                self._settings = Inputs(self._roots(self._source.replayed()), item)
                self._settings.keep_only_settings()
            self._spent_watching += time.perf_counter() - now
