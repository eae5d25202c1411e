"""The contracts between the core and what plugs into it."""

from resumable._protocols.adapter import Adapter, Switch, Team
from resumable._protocols.edits import ANEW, Edit, Edits, Merge
from resumable._protocols.handler import Guard, Handler, Role
from resumable._protocols.library import Library, TrainingLoop
from resumable._protocols.service import Launch, Service
from resumable._protocols.source import END, Moved, Skip, Source
from resumable._protocols.users import Bar, Stateful

__all__ = [
    "ANEW",
    "END",
    "Adapter",
    "Bar",
    "Edit",
    "Edits",
    "Guard",
    "Handler",
    "Launch",
    "Library",
    "Merge",
    "Moved",
    "Role",
    "Service",
    "Skip",
    "Source",
    "Stateful",
    "Switch",
    "Team",
    "TrainingLoop",
]
