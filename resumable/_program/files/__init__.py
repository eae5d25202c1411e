"""Keeps the program's files in step with its checkpoints. `_files/` has the journal itself."""
