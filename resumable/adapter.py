"""What an adapter is built from. See docs/extending.md."""

from resumable._errors import Mismatch, warn
from resumable._loops.sources import StatefulSource
from resumable._protocols import Adapter, Guard, Handler, Role, Skip, Source, Team
from resumable._state.arrays import Array, LiveArray
from resumable._state.python import StatefulHandler

__all__ = [
    "Adapter",
    "Array",
    "Guard",
    "Handler",
    "LiveArray",
    "Mismatch",
    "Role",
    "Skip",
    "Source",
    "StatefulHandler",
    "StatefulSource",
    "Team",
    "warn",
]
