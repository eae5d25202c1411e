"""What a user's own classes implement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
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
