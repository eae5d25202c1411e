"""Where the drill's walk begins: the user's frames, the globals of the user's modules, and the global generators."""

import inspect
import sys
from types import FrameType
from typing import Any, NamedTuple

from resumable._cpython.user_code import is_user_module
from resumable._plugins import adapters
from resumable._probe.liveness import dead_names
from resumable._probe.parts import GeneratorState


class Variable(NamedTuple):
    value: Any
    is_dead: bool = False  # the code cannot read this value again


def variables() -> dict[str, Variable]:
    """By the name that a report gives them: `model`, `helper.counter`, or `train(): model` for a local."""
    found: dict[str, Variable] = {}
    frames = _user_frames()
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if _is_users(name, module)}
    modules |= {str(frame.f_globals.get("__name__")): frame.f_globals for frame in frames}
    for module, values in modules.items():
        is_script = module in ("__main__", "__mp_main__")
        running = (frame for frame in frames if frame.f_globals is values and frame.f_code.co_name == "<module>")
        dead = next(map(dead_names, running), set()) if is_script else set()
        for name, value in list(values.items()):
            if not str(name).startswith("__"):  # the interpreter's own
                found[name if is_script else f"{module}.{name}"] = Variable(value, name in dead)
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            dead = dead_names(frame)
            for name, value in _locals(frame).items():
                found[f"{frame.f_code.co_name}(): {name}"] = Variable(value, name in dead)
    for adapter in adapters():
        for name, state in _named(adapter.name, adapter.random_state).items():
            found[f"the global generator {name}"] = Variable(state)
    return found


def _named(framework: str, read: Any) -> dict[str, Any]:
    try:
        state = read()
    except Exception as error:  # the walk reports it as a gap
        return {f"of {framework}": GeneratorState(error)}
    if isinstance(state, dict):
        return {f"{key!r} of {framework}": GeneratorState(part) for key, part in state.items()}
    return {} if state is None else {f"of {framework}": GeneratorState(state)}


def _is_users(name: str, module: Any) -> bool:
    return issubclass(type(module), type(sys)) and name != "__mp_main__" and is_user_module(name)


def _user_frames() -> list[FrameType]:
    """Returns the frames of the user's code on the stack, outermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_module(frame.f_globals.get("__name__")):
            frames.insert(0, frame)
        frame = frame.f_back
    return frames


def _locals(frame: FrameType) -> dict[str, Any]:
    view = frame.f_locals
    values = dict(view)
    # Before Python 3.13 the frame keeps this copy, which would keep a file open after its variable has let go.
    if type(view) is dict and sys.getrefcount(view) <= 3:  # nobody else holds it
        for name in frame.f_code.co_varnames:
            view.pop(name, None)
    return values
