"""What a run has learnt about its loops: their step counts, which of them train, and which nest."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from resumable._errors import ResumeError, notify
from resumable._loops.passes import Pass
from resumable._loops.scene import Scene
from resumable._loops.sources import carries_state
from resumable._state.records import LoopHistory
from resumable._state.tracker import hold


class History:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._has_children: dict[str, bool] = {}  # by key: did its last iteration open a loop?
        self._told: set[str] = set()  # the names of loops that have been without save points
        self._sources: dict[str, Callable[[], Any]] = {}

    def steps_before(self, current: Pass) -> int:
        return self._scene.loops.get(current.key, LoopHistory()).step

    def note(self, current: Pass, **facts: Any) -> None:
        if current.is_driven:
            loops = self._scene.loops
            loops[current.key] = replace(loops.get(current.key, LoopHistory()), **facts)

    def begin(self, current: Pass) -> None:
        scene, name, iterable = self._scene, current.spec.name, current.spec.iterable
        current.mark = scene.weights.mark()
        current.trains = scene.loops.get(current.key, LoopHistory()).trains
        if current.parent is not None:
            self._has_children[current.parent.key] = True
            if (
                current.is_driven
                and not current.is_protected
                and current.parent.is_protected
                and name not in self._told
            ):
                self._told.add(name)
                self._tell_of_no_save_points(current)
        for reason in current.source.concerns():
            scene.warn_once(f"the loop {name!r}: {reason}")
        is_hidden = current.parent is not None and id(iterable) not in scene.in_reach
        is_reused = current.key in self._sources and self._sources[current.key]() is iterable
        if is_hidden and is_reused and carries_state(iterable):
            scene.warn_once(
                f"the data of the loop {name!r} keeps state from pass to pass, but is out of discovery's reach. "
                "Name it in state=."
            )
        if type(iterable).__weakrefoffset__:
            self._sources[current.key] = hold(iterable)

    def _tell_of_no_save_points(self, current: Pass) -> None:
        if not current.is_exhausted:
            notify(
                f"no save points in {current.spec.name} ({current.driver.where}) this time: a save waits for it to end"
            )

    def needs_start(self, current: Pass) -> bool:
        """Whether to record the iteration that begins now, since a loop may be resumed inside it.

        The first is always recorded. After that: if the last one opened a loop, or an inner loop ever trained.
        """
        had_children = self._has_children.get(current.key, True)
        self._has_children[current.key] = False
        inner = (loop for key, loop in self._scene.loops.items() if key.startswith(f"{current.key}/"))
        return had_children or any(loop.trains for loop in inner)

    def notice_training(self, current: Pass, innermost: Pass | None, top: Pass | None) -> None:
        """Learn whether a pass trains, and speak up if it does so without save points."""
        if current.trains or current.mark == self._scene.weights.mark():
            return
        current.trains = True
        self.note(current, trains=True)
        which = f"the loop {current.spec.name!r} ({current.driver.where}) trains"
        if not current.is_driven and not _moves_along(innermost, current):
            self._scene.warn_once(
                f"{which} but has no save points, since no `for` statement drives it directly. Put loop() "
                "outermost, as in `for a, b in resumable.loop(zip(first, second)):`."
            )
        elif not current.is_driven or current.is_protected or top is None:
            return
        elif current.parent is None:
            raise ResumeError(
                f"{which} after the run's top-level loop {top.spec.name!r} has ended. Wrap the loop around both, "
                "or give each phase its own Run."
            )


def _moves_along(innermost: Pass | None, floating: Pass) -> bool:
    """Whether a loop with save points advances together with one that has none."""
    if innermost is None or not innermost.is_protected:
        return False
    return innermost is not floating.parent or innermost.index != floating.parent_index
