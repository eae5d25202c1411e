"""What an adapter is built from. See docs/extending.md."""

from resumable._arrays import Array, Lent, LiveArray, Rows, Span, empty_bytes
from resumable._children.helpers import tending_helpers
from resumable._consent import allows_inexact, refuse_inexact, warn_of_loss
from resumable._cpython.frames import calling_objects
from resumable._cpython.heap import instances_of
from resumable._cpython.user_code import is_user_module
from resumable._errors import Mismatch, Unstorable, notify, warn
from resumable._files.hearing.hearing import writing
from resumable._loops.open_loops import is_looping, is_wrapped_by_hand, skip_items
from resumable._loops.sources import source_for
from resumable._plugins import live_array
from resumable._protocols import (
    ANEW,
    Adapter,
    Edit,
    Edits,
    Guard,
    Handler,
    Launch,
    Library,
    Merge,
    Moved,
    Role,
    Service,
    Skip,
    Source,
    Switch,
    Team,
    TrainingLoop,
)
from resumable._state.base.clock import has_launch_stamp
from resumable._state.base.windows import windowed
from resumable._state.builtin.files import look_for_logs, put_back, read_content, set_tail_aside
from resumable._state.builtin.python import StatefulHandler
from resumable._state.builtin.stateful_sources import StatefulSource
from resumable._state.snapshot.generators import generators_in
from resumable._state.snapshot.restore import preserving_generators
from resumable._storage.directory.claim import this_process
from resumable._storage.directory.volume import Volume
from resumable._system.process import files_being_written, launch_command, started_at
from resumable._system.signals import blocked, catching, stop_signals
from resumable._system.streams import is_terminal, write_through

__all__ = [
    "ANEW",
    "Adapter",
    "Array",
    "Edit",
    "Edits",
    "Guard",
    "Handler",
    "Launch",
    "Lent",
    "Library",
    "LiveArray",
    "Merge",
    "Mismatch",
    "Moved",
    "Role",
    "Rows",
    "Service",
    "Skip",
    "Source",
    "Span",
    "StatefulHandler",
    "StatefulSource",
    "Switch",
    "Team",
    "TrainingLoop",
    "Unstorable",
    "Volume",
    "allows_inexact",
    "blocked",
    "calling_objects",
    "catching",
    "empty_bytes",
    "files_being_written",
    "generators_in",
    "has_launch_stamp",
    "instances_of",
    "is_looping",
    "is_terminal",
    "is_user_module",
    "is_wrapped_by_hand",
    "launch_command",
    "live_array",
    "look_for_logs",
    "notify",
    "preserving_generators",
    "put_back",
    "read_content",
    "refuse_inexact",
    "set_tail_aside",
    "skip_items",
    "source_for",
    "started_at",
    "stop_signals",
    "tending_helpers",
    "this_process",
    "warn",
    "warn_of_loss",
    "windowed",
    "write_through",
    "writing",
]
