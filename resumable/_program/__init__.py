"""The engine's `State` for a real program: its variables, the positions of its data, and its files."""
