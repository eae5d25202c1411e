"""Proves a command's resume: runs it straight, then with real kills, and compares the ends."""

from resumable._tools.drill.launch import run_killed, run_once
from resumable._tools.drill.report import Report
from resumable._tools.drill.trials import drill

__all__ = ["Report", "drill", "run_killed", "run_once"]
