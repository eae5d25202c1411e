"""Checkpoints at rest: their format, where they lie and how they are written."""
