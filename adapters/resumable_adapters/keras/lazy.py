"""Variables that do not exist yet at a resume: an unbuilt model's, an optimizer's slots.

Each gets its saved value as it is created, so before any step can use it, compiled or not. A new variable belongs to
the innermost known object on the call stack, and is the earliest of those that this object still lacks.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from resumable import ResumeError
from resumable.adapter import calling_objects, is_looping, refuse_inexact, warn
from resumable_adapters.keras import attributes, optimizers
from resumable_adapters.keras.structure import Structure, given_metrics, keras_is
from resumable_adapters.patch import around

_BUILD_IT = "Update it once before the loops, and reset it."


@dataclass
class Waiting:
    values: list[Any]  # one for each replica, or one for all
    order: int
    is_trainable: bool


class Owner(Protocol):
    """The handler of an object that has been restored."""

    target: Any

    def structure(self) -> Structure: ...

    def create(self, holder: Any, name: str, waiting: Waiting) -> bool:
        """Make a variable that the program never did. False if only the program can."""


class _Restored(NamedTuple):
    owner: Owner
    waiting: dict[str, Waiting]


_restored: dict[int, _Restored] = {}
_held_back: list[tuple[Any, str, Any]] = []
#: By the identity of a restored object, and the path of a layer in it that is yet to be made or built.
_held_for_layers: dict[int, dict[str, dict[str, Any]]] = {}
_caught_up: set[int] = set()
_misfits: list[str] = []
_warned_of: set[int] = set()
_patches = ExitStack()
_counts = {"created": 0, "watchers": 0}


def creation_order(variable: Any) -> int | None:
    """Its place among the variables made inside the loops. None for one that set-up code made."""
    order: int | None = vars(variable).get("_resumable_order")
    return order


def take_order(variable: Any, order: int) -> None:
    """For a variable that is there already at the restore, though the saved run made it inside the loops."""
    vars(variable)["_resumable_order"] = order


def is_made_late(variable: Any) -> bool:
    """Whether this launch has made it inside the loops."""
    return "_resumable_is_late" in vars(variable)


def is_below(path: str, holder: str) -> bool:
    """Whether `path` is that of `holder`, or of something in it. The root's path is empty."""
    return not holder or f"{path}.".startswith(f"{holder}.")


def waiting_in(target: Any) -> dict[str, Waiting]:
    return _restored[id(target)].waiting if id(target) in _restored else {}


def lacking_in(target: Any) -> list[str]:
    """The paths of the variables that an object still waits for, apart from the sums of compiled metrics."""
    return [path for path in waiting_in(target) if not any(map(_is_compiled, path.split(".")))]


def _count_waiting() -> int:
    return sum(len(it.waiting) for it in _restored.values())


def is_waiting() -> bool:
    return _count_waiting() > 0


def is_watching() -> bool:
    return _counts["watchers"] > 0


def expect(owner: Owner, waiting: dict[str, Waiting], replace: bool) -> None:
    if waiting and not is_waiting() and "keras" in sys.modules:
        _patches.enter_context(around(sys.modules["keras"].Layer, "_maybe_build", _build_without_drawing))
    if replace:
        _held_for_layers.pop(id(owner.target), None)
        _caught_up.clear()
    structure = owner.structure()
    inside = structure.paths if replace and _held_back else {}
    _held_back[:] = [held for held in _held_back if id(held[0]) not in inside]
    _restored[id(owner.target)] = _Restored(owner, waiting if replace else waiting_in(owner.target) | waiting)
    _counts["created"] = max([_counts["created"], *(it.order for it in waiting.values())])
    if waiting:
        _guard_waiting_metrics(owner, structure.holders, waiting)
    for holder in structure.holders.values():
        if keras_is(holder, "CompileMetrics") and not holder.built and (given := given_metrics(holder)):
            _patches.enter_context(around(holder, "reset_state", partial(_reset_given, given)))


def _reset_given(metrics: list[Any], reset: Callable[[], Any]) -> Any:
    """Until it is built, Keras takes them to be at zero. But they have been restored."""
    for metric in metrics:
        metric.reset_state()
    return reset()


def _guard_waiting_metrics(owner: Owner, holders: dict[str, Any], waiting: dict[str, Waiting]) -> None:
    """A metric that is not built yet may be reset, or read, before its saved values have a place."""
    for path, holder in holders.items():
        if keras_is(holder, "Metric", "CompileLoss") and any(is_below(it, path) for it in waiting):
            model = holders[path.rpartition(".")[0]] if keras_is(holder, "CompileLoss") else None
            # A metric for each output's loss comes with the first step. Until then, the total's stands for them.
            metric = holder if model is None else model._loss_tracker
            _patches.enter_context(around(metric, "reset_state", partial(_reset_waiting, owner.target, path)))
            # Keras reads the total as it builds compiled metrics. Those give the same refusal.
            if model is None or model._compile_metrics is None:
                _patches.enter_context(around(metric, "result", partial(_refuse_if_unbuilt, owner.target, path)))


def warn_of_late_build(metric: Any) -> None:
    """This is no loss, since a resume is exact if it updates the metric before it reads it. Any other is refused."""
    if id(metric) not in _warned_of:
        _warned_of.add(id(metric))
        warn(
            f"a {type(metric).__name__} makes its variables at its first update, so a resume that reads it before its "
            f"next update will be refused. {_BUILD_IT}",
            page="will-differ",
        )


def _refuse_if_unbuilt(target: Any, metric: str, result: Callable[[], Any]) -> Any:
    if any(is_below(path, metric) for path in waiting_in(target)):
        refuse_inexact(
            f"a metric of {type(target).__name__} was read too early: it makes its variables at its first update, and "
            "has had none since the resume",
            _BUILD_IT,
            page="made-in-loops",
        )
    return result()


def _reset_waiting(target: Any, metric: str, reset: Callable[[], Any]) -> Any:
    """A metric may be reset before it has made its variables. They must then start at zero, not at the saved sums."""
    for path, waiting in waiting_in(target).items():
        if is_below(path, metric):
            waiting.values = list(map(sys.modules["keras"].ops.zeros_like, waiting.values))
    return reset()


def _build_without_drawing(build: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Builds a layer, and undoes its initializers' draws from `random`, which the saved run made before its save."""
    if layer.built or not is_waiting():
        result = build(layer, *args, **kwargs)
    else:
        state, before = random.getstate(), _count_waiting()
        result = build(layer, *args, **kwargs)
        if _count_waiting() < before:
            random.setstate(state)
    if _held_for_layers and id(layer) not in _caught_up:
        _caught_up.add(id(layer))
        _catch_up(layer)
    return result


def _catch_up(layer: Any) -> None:
    """Gives a layer the attributes that were held back, before its first call, if it has made all of its variables."""
    for owner, waiting in _restored.values():
        structure = owner.structure()
        path = structure.paths.get(id(layer))
        if path is None or any(is_below(it, path) for it in waiting):
            continue
        for name, value in _held_for_layers.get(id(owner.target), {}).pop(path, {}).items():
            attributes.catch_up(layer, name, value, structure.is_holder)


def take(shape_of: Callable[[], Any]) -> tuple[str, Waiting] | None:
    """Returns a name and the saved value for the variable that is being created, if one is waiting for it."""
    callers = list(calling_objects()) if is_waiting() else []
    structures = [(owner.structure(), waiting) for owner, waiting in _restored.values() if callers]
    # An unknown optimizer counts as a maker too, since Keras makes one to throw away as it saves a model.
    known = (it for it in callers if keras_is(it, "Optimizer") or any(id(it) in found.paths for found, _ in structures))
    maker = next(known, None)
    taken = None
    for structure, waiting in structures:
        if (prefix := structure.paths.get(id(maker))) is not None:
            below = [path for path in waiting if is_below(path, prefix)]
            if path := min(below, key=lambda path: waiting[path].order, default=None):
                if taken is None:  # check before the pop, since Keras may swallow the error and try again
                    _check_shape(f"{type(maker).__name__} {path}", waiting[path], shape_of())
                taken = f"{type(maker).__name__} {path}", waiting.pop(path)
    return taken


def _check_shape(name: str, waiting: Waiting, shape: Any) -> None:
    if not fits(saved := waiting.values[0].shape, shape):
        _misfits.append(
            f"cannot restore {name}: the checkpoint has shape {list(saved)}, the program has {list(shape)}. "
            "Undo the change to the program, or use a new directory."
        )
        raise_any_misfit()


def raise_any_misfit() -> None:
    """Keras swallows errors while it builds a model, so this is called afterwards too."""
    if _misfits:
        raise ResumeError(_misfits[0], page="program-changed")


def fits(saved: Any, shape: Any) -> bool:
    """Whether a saved shape fits a variable's. TensorFlow may leave some dimensions unknown."""
    return bool(
        shape.is_compatible_with(saved) if hasattr(shape, "is_compatible_with") else tuple(shape) == tuple(saved)
    )


def note_creation(variable: Any, taken: Waiting | None) -> None:
    if is_looping():
        vars(variable)["_resumable_is_late"] = True
    if taken is not None:
        vars(variable)["_resumable_order"] = taken.order
        _held_back[:] = [held for held in _held_back if not any(held[0] is caller for caller in calling_objects())]
    elif is_looping():
        vars(variable)["_resumable_order"] = _counts["created"] = _counts["created"] + 1


@contextmanager
def watching(creation: AbstractContextManager[None]) -> Iterator[None]:
    """`creation` is the back end's patch, which calls `take` and `note_creation`."""
    _counts["watchers"] += 1
    try:
        with creation, optimizers.watching(), _patches:
            yield
        for owner, waiting in _restored.values():
            _create_the_rest(owner, waiting)
        for holder, name, value in _held_back:
            vars(holder)[name] = value
    finally:
        _counts["watchers"] -= 1
        _restored.clear()
        _held_back.clear()
        _held_for_layers.clear()
        _caught_up.clear()
        _misfits.clear()
        _warned_of.clear()


def _create_the_rest(owner: Owner, waiting: dict[str, Waiting]) -> None:
    """Creates the saved variables that the run never built, as when it had nothing left to train, or refuses."""
    structure, missing = owner.structure(), []
    # An optimizer starts on its slots, and a metric on its sums, only when the program trains again.
    unused = tuple(path for path, it in structure.holders.items() if structure.is_optimizer(it) or _is_compiled(path))
    for path, saved in waiting.items():
        parent, _, name = path.rpartition(".")
        is_unused = any(is_below(path, holder) for holder in unused)
        if not owner.create(structure.holders.get(parent), name, saved) and not is_unused:
            missing.append(path)
    if missing:
        kind = type(owner.target).__name__
        refuse_inexact(
            f"{kind}.{missing[0]} was never created, so is not restored",
            "Create it before the loops.",
            page="made-in-loops",
        )


def _is_compiled(path: str) -> bool:
    return path.rpartition(".")[2] in ("compile_metrics", "compile_loss")


def hold_back(target: Any, path: str, holder: Any, name: str, value: Any) -> None:
    """Puts off setting an attribute such as `is_built`, or any whose `holder` is yet to be made, and so is None.

    A layer gets it before its first call. Anything else gets it at the run's end, if building never happens.
    """
    if holder is None or keras_is(holder, "Layer"):
        _held_for_layers.setdefault(id(target), {}).setdefault(path, {})[name] = value
    else:
        _held_back.append((holder, name, value))
