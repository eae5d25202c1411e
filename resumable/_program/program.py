"""What a run can see of its program, and what it has learnt about it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from types import CodeType
from typing import Any

from resumable._arrays import Array
from resumable._consent import Ledger
from resumable._cpython.edited import accumulators, digest_of
from resumable._cpython.user_code import adopt_importers
from resumable._credentials.known import Credentials, environment, hide
from resumable._errors import ResumeError, Unstorable
from resumable._options import Options
from resumable._plugins import adapters
from resumable._protocols import Role
from resumable._records import SavedState, Settings
from resumable._state.base import in_flight
from resumable._state.base.ignoring import Ignored
from resumable._state.base.nodes import Node
from resumable._state.base.scopes import GIVEN, HELD, LoopIterators, Reach, Scope
from resumable._state.changes.orders import Orders, read_orders
from resumable._state.changes.settings import Retrace, read_settings
from resumable._state.changes.tracker import Tracker
from resumable._state.changes.weights import Health, Weights
from resumable._state.codec.tree import Encoder
from resumable._state.scan.bystanders import Bystanders
from resumable._state.scan.graph import Scan
from resumable._state.scan.named_texts import named_texts
from resumable._state.scan.reading import Defers
from resumable._state.scan.surroundings import Surroundings
from resumable._state.scan.transient import Replacements
from resumable._state.snapshot.generators import Generators
from resumable._state.snapshot.restore import Restore
from resumable._system.collector import collector_paused


class Program:
    def __init__(
        self, options: Options, reach: Callable[[], Reach], ledger: Ledger, loops: Callable[[], LoopIterators]
    ) -> None:
        self._loops = loops
        self.ledger, self.ignore = ledger, Ignored(options.ignore)
        self._options, self._reach = options, reach
        self.tracker = Tracker()
        self.credentials = Credentials()
        self.surroundings, self._bystanders = Surroundings(self.credentials), Bystanders()
        #: These four come from the latest scan, and are used where a new scan would cost too much.
        self.weights = Weights()
        self.generators = Generators(Scan([]))
        self.in_reach: set[int] = set()
        self.code: list[tuple[CodeType, dict[str, Any]]] = []
        self.retrace: Retrace | None = None
        #: The keys of the loops whose iterators have turned out not to be savable.
        self.read_again: set[str] = set()

        #: In a resume, the paths of the generators that their owners' loads bring back.
        self.left_to_loads: set[str] = set()
        self.health = Health()
        self.replacements = Replacements()
        # These are saved with a checkpoint.
        self.settings: Settings = {}
        self.digest = ""
        self.is_itemized = False
        self.orders: Orders = {}
        self.started_with: list[str] = []
        #: By depth and adapter: where the weights were as that loop last opened.
        self.devices: list[dict[str, list[str]]] = []

    @collector_paused()
    def scan(
        self, as_at_set_up: bool = False, full: bool = False, held: Iterable[Any] = (), defers: Defers | None = None
    ) -> Scan:
        """`as_at_set_up` takes in dead variables too. `held` are values to take in though no variable has them.

        Without `defers`, a `full` scan reads every large value, and any other reads none.
        """
        reach = self._reach()
        if extra := {str(place): value for place, value in enumerate(held)}:
            reach.scopes.append(Scope(HELD, HELD, extra))
        given = [self._given()]
        if self._options.discover:
            given.append(self.surroundings)
        past = None if as_at_set_up else self.tracker
        last = self._bystanders.choose if as_at_set_up and full else self._bystanders.changed
        defers = defers or (lambda node: not full)
        loops = self._loops() if self._options.discover else None
        scan = Scan(given, reach, self.ignore, past, defers, full, self.is_itemized, last, loops)
        self.weights, self.generators = Weights(scan), Generators(scan)
        self.in_reach, self.code = {node.identity for node in scan.nodes}, reach.code
        return scan

    @property
    def sees_iterators(self) -> bool:
        return self._options.discover

    def scan_whole(self, defers: Defers | None = None) -> Scan:
        """A full scan, once the work that the loops have handed to others is done. A rerun submits the rest again."""
        scan = self.scan(full=True, defers=defers)
        new = (node for node in scan.nodes if node.owner is None and self.tracker.known(node) is None)
        has_waited = in_flight.wait_for(node.value for node in new)
        return self.scan(full=True, defers=defers) if has_waited else scan

    def weights_stamp(self) -> Hashable | None:
        """Changes when the weights do, in place or by being replaced. None if none are known."""
        in_place = self.weights.stamp()
        if not self.replacements:
            return in_place
        count = self.replacements.look([self._given(), *self._reach().scopes])
        return (in_place, count) if count or in_place is None else in_place

    def _given(self) -> Scope:
        return Scope(GIVEN, "", self._options.state)  # type: ignore[arg-type]

    def refresh(self, as_at_set_up: bool = False) -> None:
        """Bring `weights`, `generators` and `in_reach` up to date, as every scan does."""
        self.scan(as_at_set_up)

    def scan_set_up(self, full: bool = False) -> Scan:
        """Scans what set-up code has made, and learns the credentials in it."""
        self.credentials.learn(environment())
        scan, known = self.scan(as_at_set_up=True, full=full), self.credentials.hiding
        self.credentials.learn(named_texts(scan))
        # Some names and numbers are hashes of paths, and these must not depend on a credential.
        if self.credentials.hiding is not known and self.credentials.hiding.occurs_in("\n".join(scan.paths)):
            return self.scan(as_at_set_up=True, full=full)
        return scan

    @collector_paused()
    def baseline(self) -> tuple[Tracker, Scan]:
        """The program as set-up code has made it."""
        adopt_importers()
        tracker, scan = Tracker(), self.scan_set_up(full=True)
        tracker.enter(scan, 0)
        tracker.catalog.freeze()
        return tracker, scan

    @collector_paused()
    def begin(self, tracker: Tracker, scan: Scan) -> None:
        """Take a `baseline` as the one that saves are compared with."""
        for node, handler in scan.objects():
            if reason := handler.refusal():
                raise ResumeError(f"{node.path} cannot be saved: {reason}", page="unsupported")
        self.tracker, self.health = tracker, Health(scan, tracker)
        self.orders = read_orders(scan)
        self.digest = self.digest or digest_of((code for code, _ in scan.reach.code), map(hide, sys.argv[1:]))
        self.settings, warnings = read_settings(scan, tracker)
        for message in warnings:
            self.ledger.warn_once(message, page="time-stamp")

    def accumulators(self) -> set[str]:
        return set[str]().union(*(accumulators(code) for code, _ in self.code))

    def look_again_at(self, arrays: Iterable[Node]) -> None:
        """These are from set-up, and have been given what the first launch's loops found in them."""
        for node in arrays:
            digest = self.tracker.remember_again(node, Scan([]))
            if node.path in self.settings:
                self.settings[node.path] = self.settings[node.path][0], digest

    def note_devices(self, depth: int, saved: dict[str, list[str]] | None = None) -> None:
        """Records the weights' devices as a loop opens. A resume passes the `saved` ones, which may differ."""
        values, saved = self.weights.values(), saved or {}
        now = {it.name: found for it in adapters() if (found := it.devices(values, saved.get(it.name)))}
        self.devices[depth:] = [now]

    def name_from_set_up(self, scan: Scan, value: Any) -> str | None:
        node = scan.node(value)
        known = self.tracker.known(node) if node else None
        return known.name if known is not None and known.depth == 0 else None

    def restore(self, scan: Scan, saved: SavedState, named: Collection[str] | None = None) -> Restore:
        return Restore(self.tracker, scan, saved, self.ignore, named)

    def own_arrays(self) -> list[Array]:
        scan = self.scan(as_at_set_up=True)
        arrays: list[Array] = [
            node.array for node in scan.nodes if node.array and (node.array.mutable or node.is_given)
        ]

        def keep(array: Array) -> Array:
            arrays.append(array)
            return array

        for _, handler in scan.objects():
            with suppress(Unstorable):  # then no checkpoint holds it either
                Encoder(keep).encode(handler.state() if handler.role in (Role.WEIGHTS, Role.PLAIN, Role.LOG) else None)
        return arrays
