"""Compares the variables of a killed run with those of the straight runs, and looks for the cause."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile

from resumable._probe.walk import Leaf
from resumable._tools.drill.launch import Inconclusive
from resumable._tools.drill.observation import Observation, Place
from resumable._tools.drill.report import listed

#: A number that the racing clock changes by this factor follows the clock.
_TIMING_FACTOR = 10


def _by_root(places: Iterable[Place]) -> dict[Place, list[Place]]:
    found = defaultdict(list)
    for place in places:
        found[place.root].append(place)
    return found


def names_of(places: Iterable[Place]) -> str:
    """Each variable once, with as much of a path as its places share."""
    names = []
    for root, inner in _by_root(places).items():
        steps = zip(*(re.findall(r"\.[^.\[]*|\[[^\]]*\]+", place.path) for place in inner))
        shared = takewhile(lambda step: len(set(step)) == 1, steps)
        names.append(str(root._replace(path="".join(step[0] for step in shared))))
    return listed(names)


def _follows_clock(usual: Leaf, racing: Leaf | None) -> bool:
    if racing is None:
        return False
    is_longer = racing.high > _TIMING_FACTOR * usual.high
    is_slower = racing.high < usual.high / _TIMING_FACTOR
    return usual.low >= 0 and (is_longer or is_slower)


def _is_clock_reading(leaf: Leaf, seconds: float) -> bool:
    return any(0 <= now - leaf.high <= 4 * seconds + 60 < now for now in (time.time(), time.monotonic()))


def is_usable(straight: Observation, again: Observation, racing: Observation) -> bool:
    """Whether the racing run can be compared. It cannot if the clock changed training, as by seeding a generator."""
    changed = set(straight.end.differences(racing.end)) - set(straight.end.differences(again.end))
    return not any(
        leaf.kind == "generator" or (leaf.kind == "array" and not _follows_clock(leaf, racing.end.leaves[place]))
        for place in changed
        for leaf in [straight.end.leaves[place]]
    )


class Values:
    """Raises `Inconclusive` if the straight runs' results differ."""

    def __init__(self, straight: Observation, again: Observation, racing: Observation | None) -> None:
        self._straight, self._end = straight, straight.end.leaves
        self._racing = racing.end.leaves if racing else {}
        unrepeated = straight.end.differences(again.end)
        self._noise = set(unrepeated)
        self._require_same_results(unrepeated)
        self._noise.update(straight.end.differences(racing.end) if racing else ())
        self._caches: set[Place] = set()
        self._harmless: list[Place] = []
        self._bookkeeping: list[Place] = []

    def _has_changed(self, place: Place) -> bool:
        first = self._straight.start.leaves.get(place)
        return first is None or first.digest != self._end[place].digest

    def _is_timing(self, place: Place) -> bool:
        leaf = self._end[place]
        return _follows_clock(leaf, self._racing.get(place)) or _is_clock_reading(leaf, self._straight.seconds)

    def _has_steady_result(self) -> bool:
        numbers = (place for place, leaf in self._end.items() if leaf.kind in ("array", "float"))
        return any(place not in self._noise and self._has_changed(place) for place in numbers)

    def _require_same_results(self, unrepeated: list[Place]) -> None:
        changing = [place for place in unrepeated if self._has_changed(place) and not self._is_timing(place)]
        kinds = {place: self._end[place].kind for place in changing if not self._end[place].is_bookkeeping}
        results = [place for place, kind in kinds.items() if kind != "generator"]
        # A generator made during training, such as an environment's, may differ without ever having been drawn from.
        unseeded = [p for p, kind in kinds.items() if kind == "generator" and p in self._straight.start.leaves]
        # A library's clock does not race, so its timings can be told only by their size.
        sure = [place for place in results if kinds[place] in ("array", "float") and not self._may_be_timing(place)]
        has_numbers = any(not math.isnan(self._end[place].high) for place in results)
        if sure or (results and unseeded) or (has_numbers and not self._has_steady_result()):
            remedy = f"Seed {listed(map(str, unseeded), 3)}" if unseeded else "Seed every generator"
            raise Inconclusive(
                f"the command does not repeat itself: {names_of(sure + results)} differed between two runs without any "
                f"kill. {remedy}, and turn on deterministic kernels."
            )

    def _may_be_timing(self, place: Place) -> bool:
        leaf = self._end[place]
        return not leaf.low < 0 if leaf.kind == "float" else leaf.low >= 0 and leaf.high <= self._straight.seconds

    def differences(self, killed: Observation) -> list[Place]:
        """Returns the places at which the killed run ended differently, leaving out those that do not matter."""
        found = [place for place in self._straight.end.differences(killed.end) if place not in self._noise]
        self._caches.update(_refilled(killed))
        rebound = {place.root for place in killed.end.differences(killed.start)}
        rebound |= {place.root for place in killed.end.leaves if place.root not in killed.start.leaves}
        leftovers = killed.start.dead - rebound
        found = [place for place in found if place.root not in leftovers and place not in self._caches]
        self._harmless += [place for place in self._lost(killed) if not killed.save.leaves[place].is_bookkeeping]
        self._bookkeeping += [place for place in found if self._end[place].is_bookkeeping]
        return [place for place in found if not self._end[place].is_bookkeeping]

    def _lost(self, killed: Observation) -> list[Place]:
        """Returns the places whose values after the resume differ from those at the save."""
        found = killed.save.differences(killed.start)
        return [place for place in found if place not in self._noise and place.root not in killed.save.dead]

    def _missing(self, killed: Observation, roots: set[Place]) -> list[Place]:
        """Attributes that the loops had added to these variables by the save, and that the resume did not."""
        roots = (roots & killed.start.leaves.keys()) - killed.save.dead
        absent = (place for place in killed.save.leaves if place not in killed.start.leaves)
        return [place for place in absent if place.root in roots and place not in self._noise]

    def causes(self, killed: Observation, wrong: list[Place]) -> list[str]:
        """The variables that were not restored, the likeliest cause first."""
        still_wrong = {place.root for place in wrong}
        lost = [place for place in self._lost(killed) + self._missing(killed, still_wrong) if place not in self._caches]
        # A library's flags are blamed only if nothing else can be, and if they have had an effect on some variable.
        flags = [place for place in lost if wrong or place in self._bookkeeping]
        lost = [place for place in lost if not killed.save.leaves[place].is_bookkeeping] or flags
        by_root = _by_root(sorted(lost, key=lambda place: place.root not in still_wrong))
        causes: dict[object, str] = {}
        for root, places in by_root.items():
            contents = tuple((place.path, killed.save.leaves[place].digest) for place in places)
            # One object under two names, or on two ranks, is one cause.
            causes.setdefault(contents if places[-1].path else (root.variable, root.run), _with_parts(root, places))
        return list(causes.values())

    def notes(self, is_exact: bool) -> Iterator[str]:
        leaves = [
            (place, leaf) for place, leaf in self._end.items() if place in self._noise and not leaf.is_bookkeeping
        ]
        noise = [place for place, leaf in leaves if not math.isnan(leaf.high) or leaf.kind == "array"]
        if noise:
            names = names_of(noise)
            yield f"not compared: the numbers that differ between straight runs too (timings, most likely) in {names}"
        if gaps := self._straight.end.gaps:
            yield f"not compared in full: {listed((f'{place} ({reason})' for place, reason in gaps.items()), 3)}"
        if is_exact and self._harmless:
            yield f"not restored in full, with no effect on the end: {names_of(self._harmless)}"
        if is_exact and self._bookkeeping:
            yield f"a library's flags or counts differ, with no effect on the end: {names_of(self._bookkeeping)}"


def _with_parts(root: Place, places: list[Place]) -> str:
    name = root.variable.rpartition("(): ")[2]
    return f"{root}, in {listed((name + place.path for place in places), 2)}," if places[0].path else str(root)


def _refilled(killed: Observation) -> set[Place]:
    """Dictionaries that behaved as caches: the resumed run lacked an entry, and made the very same one again."""
    found = set()
    for place, leaf in killed.save.leaves.items():
        again = killed.end.leaves.get(place)
        if place.path.endswith("]") and place not in killed.start.leaves and again and again.digest == leaf.digest:
            found.add(place._replace(path=place.path.rpartition("[")[0]))
    return {place for place in found if place in killed.start.leaves and killed.start.leaves[place].kind == "keys"}
