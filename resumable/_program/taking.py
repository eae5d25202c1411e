"""Takes the program's state for a checkpoint, a past or a snapshot, and tells the user what that holds and loses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from resumable._consent import Concern, Lasts, Ledger, Lost
from resumable._credentials.known import environment, hide
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Taken
from resumable._errors import listed, notify
from resumable._plugins import adapters, ask
from resumable._program.feeding import feeding, owned_by
from resumable._program.files.keeper import Files
from resumable._program.passes import PassIterators
from resumable._program.program import Program
from resumable._progress import Progress
from resumable._protocols import Adapter, Guard, Role
from resumable._records import EarlierLoop, Ending, ObjectRecord, RankRecord
from resumable._state.base.scopes import PASSES
from resumable._state.changes.tracker import Tracker
from resumable._state.checks import report
from resumable._state.checks.verdicts import Account, LateModules, stale_traces
from resumable._state.codec.rewriting import may_be_in
from resumable._state.scan.graph import Scan
from resumable._state.scan.reading import Defers
from resumable._state.scan.selections import holds_unnamed_members
from resumable._state.snapshot.capture import Captured, capture
from resumable._state.snapshot.references import with_references
from resumable._storage.format.draft import Draft
from resumable._storage.writing.save import Save


@dataclass(kw_only=True)
class _Past(Taken):
    captured: Captured


@dataclass(kw_only=True)
class _End(Taken):
    earlier: EarlierLoop
    ledger: Ledger

    def tell(self) -> list[Lost]:
        return _tell(self.concerns, self.ledger)

    def as_earlier(self, key: str, count: int) -> EarlierLoop:
        return replace(self.earlier, key=key, count=count)


@dataclass(kw_only=True)
class _Now(Taken):
    taker: Taker
    scan: Scan
    captured: Captured
    chain: list[Level]
    guards: Sequence[Guard]

    def tell(self) -> list[Lost]:
        return self.taker.tell(self)

    def to_save(self, record: RankRecord, progress: list[Progress]) -> Save:
        return self.taker.to_save(self, record, progress)


class Taker:
    def __init__(self, context: Context, program: Program, files: Files) -> None:
        self._context, self._program, self._files = context, program, files
        self._late_modules = LateModules()
        self._has_reported = False
        #: Right after a resume they look unchanged, so the first report would not list them.
        self.has_earlier_losses = False

    def for_checkpoint(self, chain: list[Level]) -> Taken:
        self._files.prepare()
        guards = self._guards() if self._context.options.background else []
        return self._now(*self._scan_and_capture(lambda scan: owned_by(chain)), chain, guards)

    def for_rehearsal(self, chain: list[Level]) -> Taken:
        chain[-1].loop.source.position()  # this call makes the source update its `owned`
        defers = self._program.tracker.is_costly_input
        return self._now(*self._scan_and_capture(lambda scan: owned_by(chain), defers), chain, [])

    def for_past(self, chain: list[Level], is_start: bool) -> Taken:
        owned = owned_by(chain) if is_start else set()
        _, captured = self._scan_and_capture(lambda scan: _logs(scan) | owned)  # the journal takes the logs back
        return _Past(captured.saved, captured=captured)

    def for_end(self, top: Level) -> Taken:
        scan, captured = self._scan_and_capture(_logs)
        program = self._program
        earlier = EarlierLoop("", 0, captured.saved, program.settings, self._first_objects(), program.orders)
        return _End(captured.saved, self._concerns(scan, captured, [top]), earlier=earlier, ledger=self._context.ledger)

    def _first_objects(self) -> list[str]:
        return sorted(path for paths in self._program.tracker.aliases.values() for path in paths)

    def for_snapshot(
        self, scan: Scan, chain: list[Level], ending: Ending | None, tracker: Tracker | None, memos: dict[str, str]
    ) -> Save:
        """`tracker` is given if the loops have not begun."""
        skip = set() if ending else _logs(scan)
        saved = (capture(tracker, scan, skip) if tracker else self._capture(scan, skip)).saved
        draft = self._without_credentials(RankRecord(saved, ending=ending, memos=memos), scan)
        progress = [level.loop.progress() for level in chain]
        return Save(draft, progress, alarms=self._program.health.alarms(scan))

    def _guards(self) -> list[Guard]:
        """Collects the handlers' guards. This precedes the scan, whose references would look like the program's."""
        handlers = filter(None, (ask(Adapter.handler, value) for value in self._program.weights.values()))
        return [guard for handler in handlers if (guard := handler.guard()) is not None]

    def _capture(self, scan: Scan, skip: set[int]) -> Captured:
        self._program.replacements.watch(scan, only_containers=True)  # the first step may have put arrays in them
        return capture(self._program.tracker, scan, skip)

    def _scan_and_capture(
        self, skip: Callable[[Scan], set[int]], defers: Defers | None = None
    ) -> tuple[Scan, Captured]:
        """A loop whose iterator cannot be saved will be read again, and the state is then taken without it."""
        scan = self._program.scan_whole(defers)
        captured = self._capture(scan, skip(scan))
        loops = scan.scopes().get(PASSES)
        if not isinstance(loops, PassIterators):
            return scan, captured
        unstorable = loops.unstorable(scan, captured, self._program.tracker.catalog)
        for bookmark in unstorable:
            bookmark.read_again_instead()
        return self._scan_and_capture(skip, defers) if unstorable else (scan, captured)

    def _now(self, scan: Scan, captured: Captured, chain: list[Level], guards: list[Guard]) -> Taken:
        for level in chain[1:]:
            if holds_unnamed_members(level.loop.spec.iterable, scan):
                return Taken(captured.saved, unfindable=level.loop.depth)
        concerns = self._concerns(scan, captured, chain)
        return _Now(captured.saved, concerns, taker=self, scan=scan, captured=captured, chain=chain, guards=guards)

    def _concerns(self, scan: Scan, now: Captured, chain: list[Level]) -> list[Concern]:
        tracker = self._program.tracker
        fed = [feeding(chain[: depth + 1]) for depth in range(len(chain))]
        pasts = [(past, level) for level in chain[:-1] if level.start for past in level.start.pasts()]
        starts = [(past.captured, fed[level.loop.depth]) for past, level in pasts if isinstance(past, _Past)]
        account = Account(scan, tracker, now, fed[-1], starts)
        found = [*account.concerns(), *self._late_modules.concerns(scan, tracker), *stale_traces(scan, tracker)]
        for adapter in adapters() if chain[-1].trains else ():
            reasons = adapter.training_concerns(scan.reach.names)
            found += [Concern(it, it, None, "will-differ", lasts=Lasts.A_PASS) for it in reasons]
        return found

    def tell(self, now: _Now) -> list[Lost]:
        ledger, has_trained = self._context.ledger, any(level.loop.step for level in now.chain)
        if has_trained and not self._has_reported and self._context.ranks.rank == 0:
            self._has_reported = True
            self._report(now)
        losses = _tell(now.concerns, ledger)
        self._files.tell()
        return [*ledger.lasting, *losses]

    def _report(self, now: _Now) -> None:
        size, names = report.contents(now.scan, now.captured)
        notify(f"a save to {self._context.store} will hold about {report.size_text(size)}: {names}")
        loops = ", ".join(level.loop.spec.label for level in now.chain)
        lost = list(dict.fromkeys(concern.cause.partition(": ")[0] for concern in now.concerns))
        if self._context.ledger.lasting:
            lost.append("what was warned of above")
        otherwise = "what was not restored" if self.has_earlier_losses else "nothing"
        notify(f"save points in: {loops}; {report.ignored(now.scan)}lost: {listed(lost) or otherwise}")

    def to_save(self, now: _Now, record: RankRecord, progress: list[Progress]) -> Save:
        program, observers = self._program, self._context.observers
        record = replace(
            record,
            settings=program.settings,
            objects=self._first_objects(),
            program=program.digest,
            accumulators=sorted(program.accumulators()),
            renamed=list(self._context.options.renamed),
            anew=list(self._context.options.anew),
            is_itemized=program.is_itemized,
            orders=program.orders,
            started_with=program.started_with,
            devices=program.devices[: len(now.chain)],
            memos={key: text for observer in observers for key, text in observer.memos().items()},
            files=self._files.for_checkpoint(now.scan),
        )
        draft = self._without_credentials(record, now.scan)
        return Save(draft, progress, alarms=program.health.alarms(now.scan), guards=now.guards)

    def _without_credentials(self, record: RankRecord, scan: Scan) -> Draft:
        credentials, draft = self._program.credentials, Draft(record)
        credentials.notice_new(environment())
        if not may_be_in(credentials.hiding, draft.text, (entry.array for entry in draft.entries)):
            return draft
        # The content of the user's files must come back byte for byte.
        logs = {path for node, handler in scan.objects() if handler.role is Role.LOG for path in node.aliases}
        contents = [node.state for node in record.now.nodes if isinstance(node, ObjectRecord) and node.path in logs]
        return Draft(replace(with_references(replace(record, files=None), credentials, contents), files=record.files))


def _tell(concerns: Sequence[Concern], ledger: Ledger) -> list[Lost]:
    for concern in concerns:
        ledger.tell(concern)
    losses = {concern.cause: concern for concern in concerns if concern.touches_results}.values()
    return [Lost(hide(loss.message), hide(loss.path)) for loss in losses]


def _logs(scan: Scan) -> set[int]:
    return {id(node.value) for node, handler in scan.objects() if handler.role is Role.LOG}
