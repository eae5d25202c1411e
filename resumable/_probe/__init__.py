"""The part of the drill that runs inside the command."""
