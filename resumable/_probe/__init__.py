"""The part of the drill that runs inside the command."""

from resumable._probe.agent import VARIABLE, Probe

__all__ = ["VARIABLE", "Probe"]
