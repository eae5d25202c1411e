"""What teaches the core one framework. Each part is for one kind of thing that a framework may have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from resumable._protocols.edits import Edits, Merge
from resumable._protocols.handler import Handler
from resumable._protocols.source import Source

if TYPE_CHECKING:
    from resumable._arrays import Array, LiveArray, Rows


class Switch(NamedTuple):
    """A setting of the whole process. `read` is called at every scan, and gives a plain value or a tuple of them."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


class Team(Protocol):
    """The processes of one job, and a key-value store that they share. Each key is written once."""

    rank: int
    size: int

    def connect(self) -> None:
        """Called at the first loop, by when the program has joined its processes."""

    def put(self, key: str, value: str) -> None: ...

    def get(self, key: str) -> str | None:
        """The value, or None if it is not there yet."""

    def delete(self, key: str) -> None: ...


class _Tensors:
    """For a framework with arrays of its own."""

    name: str

    def array(self, value: Any) -> LiveArray | None:
        """A view of one of the framework's tensors."""
        return None

    def arrays(self, values: list[Any]) -> list[LiveArray] | None:
        """What `array` gives for each, if that can be had more quickly for all at once. None if any would give None."""
        return None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        """A tensor from a stored one. With `borrow` it may share the stored bytes."""
        raise NotImplementedError(f"the adapter {self.name!r} has no arrays")

    def rows(self, sample: LiveArray) -> Rows | None:
        """A quick way to read many tensors of the type of `sample`. Without one, each is read by itself."""
        return None

    def make_view(self, memory: Any, offset: int, strides: list[int], like: Array) -> Any:
        """Makes a tensor shaped like `like` over `memory`, from `LiveArray.memory`. Offset and strides are in bytes."""
        raise NotImplementedError(f"the adapter {self.name!r} has no views")

    def is_pending(self, value: Any) -> bool | None:
        """True for a tensor that its device is still working on. A bar then shows the one before it."""
        return None

    def for_later(self, value: Any) -> Any | None:
        """For a tensor that cannot be read without a wait for its device: one that will keep its present value."""
        return None

    def is_gone(self, value: Any) -> bool | None:
        """True for a tensor whose memory has been freed. It has no `array`."""
        return None

    def weights_mark(self, values: list[Any]) -> Hashable | None:
        """A cheap value that changes when the weights among `values` do. None if there are none."""
        return None

    def devices(self, values: list[Any], saved: list[str] | None) -> list[str] | None:
        """Returns the devices of the weights among `values`. It is called as a loop opens, and the answer is saved.

        A resume asks again, with that answer. What was on a `saved` device then belongs on the one that now has its
        place.
        """
        return None


class _Values:
    """For what is neither an array nor has a handler: how to store it, or why that is not needed."""

    name: str

    def reduce(self, value: Any) -> Any | None:
        """Storable data from which `rebuild` makes a value such as a dtype or a generator."""
        return None

    def rebuild(self, data: Any) -> Any:
        raise NotImplementedError(f"the adapter {self.name!r} has no values")

    def refill(self, value: Any, data: Any) -> bool:
        """Make `value` what `rebuild(data)` would give, in place. If False, its holders are given a new one."""
        return False

    def allows(self, module: str, name: str) -> bool | None:
        """Whether a checkpoint may name this class or function. None if it is not the framework's."""
        return None

    def blank(self, cls: type) -> Any | None:
        """An instance that has only the framework's own bookkeeping, ready to be given its attributes."""
        return None

    def settings(self, value: Any) -> Mapping[str, Any] | None:
        """The values of one of the framework's config objects, by name."""
        return None

    def is_transparent(self, value: Any) -> bool | None:
        """Whether an object's attributes are all there is to it.

        False makes it a loss, which is warned of and keeps a resume from going on. True has them compared as input.
        """
        return None

    def is_harmless(self, value: Any) -> bool | None:
        """True for a value that no result depends on, or that cannot change. It is neither saved nor warned of."""
        return None

    def is_only_logged(self, value: Any) -> bool | None:
        """True for what is made for a tracker, such as an image. If it cannot be saved, a resume needs no consent."""
        return None

    def traced(self, value: Any) -> Any | None:
        """The function inside a compiled one, if that goes on using the outside values that its first call saw."""
        return None


class _Globals:
    """For state that belongs to no object."""

    def random_state(self) -> Any:
        """The state of the framework's global generators."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Restores the global generators from what `random_state` returned."""

    def draws_globally(self, function: Any) -> bool | None:
        """True for a function that draws from those generators. A source is not trusted if its thread calls one."""
        return None

    def switches(self) -> dict[str, Switch]:
        """The framework's global settings, by the name under which a user knows each. A changed one is saved."""
        return {}


class _Output:
    """For a library that writes files or draws bars."""

    def is_left_alone(self, path: str) -> bool | None:
        """True for a file in a cache or a store that the library keeps right by itself. No resume changes it."""
        return None

    def own_logs(self) -> list[str]:
        """The real paths that the library is appending to, from C or a thread, and that no other process writes to."""
        return []

    def flush_logs(self) -> None:
        """Writes out what is buffered for `own_logs`. Called before a save, and before the files go back to one."""

    def bar_position(self, value: Any) -> tuple[float, float] | None:
        """For a harmless progress bar that the script updates by hand: its count and its elapsed seconds."""
        return None

    def move_bar(self, value: Any, count: float, elapsed: float) -> bool | None:
        """Moves the bar to what `bar_position` returned. Returns None if `value` is no such bar."""
        return None


class _Job:
    """For a framework that has a say in the run as a whole."""

    #: Parts of the command lines of the framework's own child processes, whose death cannot change a result.
    helper_programs: tuple[str, ...] = ()

    def team(self) -> Team | None:
        """The other processes, if the job has several."""
        return None

    def training_concerns(self, names: Collection[str]) -> list[str]:
        """Why a save here, in a loop that trains, would not be exact. `names` are those that the user's code has."""
        return []

    def merge(self, edits: Edits) -> Merge | None:
        """Called while the objects are as set-up code has made them. What it returns lets their edits take effect."""
        return None

    def restoring(self) -> AbstractContextManager[object]:
        """Held while state is put back. It leaves any mode in which the arrays that are made could not be trained."""
        return nullcontext()

    def running(self) -> AbstractContextManager[object]:
        """Returns a context manager that is held for the whole run. It must undo its patches on exit."""
        return nullcontext()


class Adapter(_Tensors, _Values, _Globals, _Output, _Job):
    """Teaches the core one framework. Override what the framework has, here and in the parts above."""

    #: Names this adapter's arrays and values in a checkpoint.
    name = ""

    def handler(self, value: Any) -> Handler | None:
        """The handler for one of the framework's objects."""
        return None

    def source(self, iterable: Any) -> Source | None:
        """A way to resume a pass over one of the framework's data sources."""
        return None
