"""The contracts between the core and what plugs into it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    from resumable._arrays import Array, LiveArray, Rows
    from resumable._progress import Progress


@runtime_checkable
class Stateful(Protocol):
    """Anything with these two methods is saved and restored in place. No base class is needed."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Bar(Protocol):
    """Draws a `Progress`. A backend is called as `backend(depth=..., **bar_options)` for each pass."""

    def draw(self, progress: Progress) -> None:
        """Show this state. The first call may be mid-pass, after a resume."""

    def close(self, progress: Progress) -> None:
        """Show the last state and let go of the screen."""


#: What a fetch gives when the source is exhausted.
END: Any = object()


class Role(IntEnum):
    """What an object is for. Objects are restored in this order."""

    WEIGHTS = 0
    OPTIMIZER = 1
    PLAIN = 2
    DATA = 3
    GENERATOR = 4
    LOG = 5


class Guard(Protocol):
    """Keeps an object from changing some arrays, so that they can be copied while training goes on."""

    def covers(self, array: Array) -> bool: ...

    def hold(self) -> None:
        """Until `release` is called, any code that would access the arrays must wait."""

    def release(self) -> None: ...


class Handler:
    """Saves and restores one object. The defaults serve a `Stateful`."""

    role = Role.PLAIN
    #: `load` copies what it keeps, so it may be given arrays that are views of the checkpoint's files.
    borrows = False
    #: `attributes` and `state` together are all of the object, so one that the loops made can be built again
    #: from a bare instance. Its attributes are then set before `load` as well as after it.
    is_complete = False
    #: Set before `load` if the object's own load must run: `state=` names it, or no `attributes` come back.
    is_loaded_alone = False

    #: The keys of `state` that may rightly differ after `load`, so that a resume does not compare them.
    unchecked: frozenset[str] = frozenset()
    #: The attributes whose use reads nothing of the models that it holds. A data pipeline that names no other
    #: does not depend on the weights.
    blind_attributes: frozenset[str] = frozenset()

    def __init__(self, target: Any) -> None:
        self.target = target

    def state(self) -> dict[str, Any]:
        """Returns the object's whole state, or `{}`. Arrays under `"state_dict"` go in the object's own file."""
        return {"state_dict": self.target.state_dict()}

    def check(self, state: dict[str, Any]) -> None:
        """Raise `Mismatch` if `state` does not fit. Changes nothing."""

    def load(self, state: dict[str, Any]) -> None:
        """Restores the object from what `state` returned."""
        self.target.load_state_dict(state["state_dict"])

    def settle(self) -> None:
        """Called once every object, on every rank, has been loaded."""

    def flush(self) -> None:
        """Writes out what a log has buffered. Called before a save, and before the files go back to one."""

    def is_pending(self) -> bool:
        """Whether some of what was loaded waits for the program to make a thing, so that `state` cannot show it yet.

        Unless so, a resume is refused if `state` and `attributes` do not give back what was saved.
        """
        return False

    def attributes(self) -> dict[str, Any]:
        """Values inside the object for discovery to go on into."""
        return {}

    def set_attribute(self, name: str, value: Any) -> None:
        object.__setattr__(self.target, name, value)

    def drop_attribute(self, name: str) -> None:
        vars(self.target).pop(name, None)

    def covers(self, name: str) -> bool:
        """Whether this attribute needs no warning if it cannot be saved, as `load` or the next step remakes it."""
        return False

    def may_load(self, name: str) -> bool:
        """False if `load` is sure to leave this attribute, and all that it holds, alone."""
        return True

    def runs(self, name: str) -> bool:
        """Whether `load` may call what this attribute holds. A checkpoint then sets it only afterwards."""
        return any(type(vars(cls).get(name)) is FunctionType for cls in type(self.target).__mro__)

    def parts(self) -> dict[str, Any]:
        """The arrays, containers and inner objects that `state` covers. A variable that is one stays an alias."""
        return {}

    def trained(self) -> list[Any]:
        """Arrays that this object updates but does not save."""
        return []

    def layout(self) -> Hashable | None:
        """Equal for two objects if one can take the other's state. Its `repr` is the same in every process."""
        return None

    def settings(self) -> dict[str, Any]:
        """Plain values that set the object up, to be compared on resume."""
        return {}

    def concerns(self) -> list[str]:
        """Reasons why this object will not resume exactly, each with its remedy."""
        return []

    def refusal(self) -> str | None:
        """Why no run can hold this object, with the remedy. Asked as the loops begin."""
        return None

    def is_sharded(self) -> bool:
        """Whether each rank holds only a part of `state`."""
        return False

    def guard(self) -> Guard | None:
        """Offer to have some arrays copied after the save point. Called before `state`."""
        return None


Skip = Callable[[Iterator[Any], int], None]


class Source:
    """One pass over an iterable. The defaults resume by replay: iterate again and discard."""

    #: Objects whose state `position` holds, so that the core must not load it a second time.
    owned: tuple[Any, ...] = ()
    #: False if a pass that this process has already opened cannot be opened a second time.
    can_reopen = True

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable

    def open(self) -> Iterator[Any]:
        """Start the pass, just as `iter` would."""
        return iter(self.iterable)

    def position(self) -> Any:
        """What `reopen` needs besides the index, as storable data."""
        return None

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        """Start the pass with `index` items done. `skip(iterator, n)` discards items under a bar."""
        iterator = self.open()
        skip(iterator, index)
        return iterator

    def replayed(self) -> list[Any]:
        """Returns the objects that `reopen` runs again through `skip`, or none if it jumps. The pass is open by then.

        The run keeps the random draws of these objects for the replay, and checks that the loop leaves them alone.
        """
        return [self.iterable] if type(self).reopen is Source.reopen else []

    def may_know_its_position(self) -> bool:
        """True if `reopen` will jump, or may once a second item has shown that it can. The loop may then steer it."""
        return False

    def drift(self) -> str | None:
        """The name of a setting that has changed since the pass was opened, and that `reopen` would get wrong."""
        return None

    def length(self) -> int | None:
        try:
            return len(self.iterable)  # type: ignore[arg-type]
        except TypeError:  # how Python, and a loader over a stream, say that there is none
            return None

    def shape(self) -> dict[str, Any]:
        """What must be unchanged for a position to mean the same, by name."""
        return {"length": self.length()}

    def concerns(self) -> list[str]:
        """Reasons why this pass will not resume exactly, each with its remedy."""
        return []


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


class Adapter:
    """Teaches the core one framework. Override what the framework has."""

    #: Names this adapter's arrays and values in a checkpoint.
    name = ""
    #: Parts of the command lines of the framework's own child processes, whose death cannot change a result.
    helper_programs: tuple[str, ...] = ()

    def handler(self, value: Any) -> Handler | None:
        """The handler for one of the framework's objects."""
        return None

    def is_transparent(self, value: Any) -> bool | None:
        """False for an object that its attributes cannot restore. True for one whose attributes are input data."""
        return None

    def is_harmless(self, value: Any) -> bool | None:
        """True for a value that no result depends on, or that cannot change. It is neither saved nor warned of."""
        return None

    def is_only_logged(self, value: Any) -> bool | None:
        """True for what is made for a tracker, such as an image. If it cannot be saved, a resume needs no consent."""
        return None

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

    def traced(self, value: Any) -> Any | None:
        """The function inside a compiled one, if that goes on using the outside values that its first call saw."""
        return None

    def allows(self, module: str, name: str) -> bool | None:
        """Whether a checkpoint may name this class or function. None if it is not the framework's."""
        return None

    def blank(self, cls: type) -> Any | None:
        """An instance that has only the framework's own bookkeeping, ready to be given its attributes."""
        return None

    def settings(self, value: Any) -> Mapping[str, Any] | None:
        """The values of one of the framework's config objects, by name."""
        return None

    def array(self, value: Any) -> LiveArray | None:
        """A view of one of the framework's tensors."""
        return None

    def rows(self, sample: LiveArray) -> Rows | None:
        """A quick way to read many tensors of the type of `sample`. Without one, each is read by itself."""
        return None

    def make_array(self, saved: Array, borrow: bool) -> Any:
        """A tensor from a stored one. With `borrow` it may share the stored bytes."""
        raise NotImplementedError(f"the adapter {self.name!r} has no arrays")

    def is_pending(self, value: Any) -> bool | None:
        """True for a tensor that its device is still working on. A bar then shows the one before it."""
        return None

    def is_gone(self, value: Any) -> bool | None:
        """True for a tensor whose memory has been freed. It has no `array`."""
        return None

    def make_view(self, memory: Any, offset: int, strides: list[int], like: Array) -> Any:
        """Makes a tensor shaped like `like` over `memory`, from `LiveArray.memory`. Offset and strides are in bytes."""
        raise NotImplementedError(f"the adapter {self.name!r} has no views")

    def reduce(self, value: Any) -> Any | None:
        """Storable data from which `rebuild` makes a value such as a dtype or a generator."""
        return None

    def rebuild(self, data: Any) -> Any:
        raise NotImplementedError(f"the adapter {self.name!r} has no values")

    def refill(self, value: Any, data: Any) -> bool:
        """Make `value` what `rebuild(data)` would give, in place. If False, its holders are given a new one."""
        return False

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

    def source(self, iterable: Any) -> Source | None:
        """A way to resume a pass over one of the framework's data sources."""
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

    def team(self) -> Team | None:
        """The other processes, if the job has several."""
        return None

    def training_concerns(self, names: Collection[str]) -> list[str]:
        """Why a save here, in a loop that trains, would not be exact. `names` are those that the user's code has."""
        return []

    def restoring(self) -> AbstractContextManager[object]:
        """Held while state is put back. It leaves any mode in which the arrays that are made could not be trained."""
        return nullcontext()

    def running(self) -> AbstractContextManager[object]:
        """Returns a context manager that is held for the whole run. It must undo its patches on exit."""
        return nullcontext()


class Launch(Protocol):
    """One launch of a run, as a `Service` sees it."""

    @property
    def is_first(self) -> bool:
        """Whether no earlier launch has left a note, so that this one counts as the first."""

    @property
    def is_repeating(self) -> bool:
        """The code that is running ran before the checkpoint, in an earlier launch."""

    @property
    def is_past_the_loops(self) -> bool:
        """The top-level loop has ended."""

    @property
    def is_inherited(self) -> bool:
        """This is a forked child, which is no part of the run."""

    def note(self, key: str, default: str) -> str:
        """Returns the note under `key`, first storing `default` if there is none. Notes last without a checkpoint."""

    def set_note(self, key: str, value: str) -> None: ...

    def name_here(self, kind: str) -> str:
        """A name for a thing that the program opens now. Every launch gets the same at the same point."""


class Service:
    """Carries a run on in something outside the process, such as an experiment tracker. Only rank 0 has one."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def running(self) -> AbstractContextManager[object]:
        """Held from the run's start, or from the import of its module, to the run's end."""
        return nullcontext()

    def state(self) -> Any:
        """What a checkpoint is to keep, as data that `json` can write."""
        return None

    def load(self, state: Any) -> None:
        """Restores what `state` returned. It is called once a resume has reached its save point."""

    @staticmethod
    def isolated(folder: str) -> AbstractContextManager[object]:
        """Held for the whole of a drill's process. What would go to the user's service goes to `folder`, or nowhere."""
        return nullcontext()
