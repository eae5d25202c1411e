"""Finds a program's variables from its frames. A run with `discover=False` never loads this layer."""
