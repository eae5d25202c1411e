"""How the engine reaches the program's state. Only `take` and `restore` must be written.

A `chain` is the open loops that have save points, from the top-level one down.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol

from resumable._arrays import Array
from resumable._cpython.calls import Function
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Bookmark, Taken
from resumable._loops.passes import Pass
from resumable._records import EarlierLoop, Ending, RankRecord, SavedState
from resumable._storage.reading.checkpoint import Checkpoint


class State(Protocol):
    # Taking it

    def take(self, chain: list[Level]) -> Taken:
        """For a checkpoint at the innermost loop's save point."""
        raise NotImplementedError

    def take_past(self, chain: list[Level], is_start: bool) -> Taken:
        """As the innermost loop's iteration starts, or after a loop inside it has ended."""
        return self.take(chain)

    def take_end(self, top: Level) -> Taken:
        """As a top-level loop has ended, if another may follow."""
        return self.take([top])

    def rehearse(self, chain: list[Level]) -> Taken:
        """Only for its concerns, so it may leave out what is costly."""
        return self.take(chain)

    def is_misused(self) -> bool:
        """Whether an error in `take` would be the user's, and must end the job."""
        return False

    # Putting it back

    def restore(self, saved: SavedState, chain: list[Level]) -> None:
        raise NotImplementedError

    def resume(self, checkpoint: Checkpoint, record: RankRecord, ending: Ending | None) -> Resume:
        """`record` is this rank's. `ending` is given if the saved run left its loop by `break` after it."""
        return Resume(self, record)

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        """The first loop is beginning, and the run is new or goes on from this checkpoint."""

    def own_arrays(self) -> Iterable[Array]:
        """Those that set-up code has made, which may stand in for damaged ones."""
        return ()

    # What has changed

    def weights_stamp(self, looks_anew: bool = False) -> Hashable | None:
        """Changes when training does. None if that cannot be seen."""
        return None

    def is_retracing(self, steps: Mapping[str, int]) -> bool:
        """Whether the run may yet turn out to be another job in a finished one's directory. It saves nothing then."""
        return False

    def refuse_retrace(self, steps: Mapping[str, int]) -> None:
        """The loops have ended after these steps."""

    # Following the loops

    def before_iter(self, loop: Pass) -> None:
        """A loop that may get save points is about to call `iter`, which may change variables."""

    def bookmark(self, loop: Pass) -> Bookmark:
        return Bookmark(loop)

    def source_concerns(self, loop: Pass) -> list[str]:
        """Why its items may come in another order after a resume."""
        return list(loop.source.concerns())

    def begin(self, top: Pass) -> None:
        """A top-level loop is beginning. All that came before is its set-up."""

    def enter(self, loop: Pass) -> str | None:
        """A loop has got save points. Returns the name of its iterable, if set-up code has made that."""
        return None

    def leave(self, loop: Pass) -> None:
        """A loop that was entered has closed."""

    def begin_past(self, depth: int, key: str = "") -> None:
        """The code from here to the next inner loop may be replayed. `key` names the inner loop that has ended."""

    def end_pasts(self, depth: int) -> None:
        """The iteration at this depth has ended."""

    def functions(self) -> Iterable[Function]:
        """The user's, in which to look for inner loops."""
        return ()

    def make_room(self, needed: int) -> bool:
        """A checkpoint lacks so many bytes on the disk. Returns whether any were freed. Any thread may ask."""
        return False


class Resume:
    """A state's part in one resume. The methods are in the order in which they are first called."""

    def __init__(self, state: State, record: RankRecord) -> None:
        self._state, self.record = state, record

    def skip_earlier(self, earlier: EarlierLoop, top: Level) -> None:
        """A top-level loop has been entered that had ended by the save. Restores what it left."""
        self._state.restore(earlier.end, [top])

    def check_program(self) -> None:
        """The top-level loop has been entered. Refuses a program that does not fit, before anything is changed."""

    def before_inner_loop(self, loop: Pass) -> None:
        """An inner loop is about to be reopened."""

    def is_edited(self) -> bool:
        """Whether the program's code or its arguments are others than at the save."""
        return False

    def has_other_settings(self) -> bool:
        return False

    def rewind(self, past: SavedState, chain: list[Level], key: str = "") -> None:
        """Restores the start of the innermost loop's iteration, or what the loop `key` in it had left."""
        if not past.is_first:
            self._state.restore(past, chain)

    def check_inputs(self, is_over: bool) -> None:
        """Refuses other data, and other settings for a run that `is_over`."""

    def arrive(self, chain: list[Level]) -> None:
        """Restores everything, which undoes whatever the replayed code did."""
        self._state.restore(self.record.now, chain)

    def check_restored(self, are_weights_finite: bool) -> None:
        """Refuses a state that is not the checkpoint's."""

    def take_edits(self, stretch: Callable[[int], int]) -> list[str]:
        """Lets what the user has changed take effect, and returns it in words. See `Merge` for `stretch`."""
        return []
