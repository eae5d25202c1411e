"""Gives loops save points, saves at them, and replays the way back. Start at `engine.py`."""
