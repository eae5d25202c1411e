"""Whole trainers, made at random from the idioms that researchers write, then killed and resumed.

`trainer.generate(seed)` writes one, and `trial.judge` says how it resumed. Each axis has a file: `holders` (what
holds the state, and how much), `places` (where it lives), `timings` (when it changes), `learners` (the model and
its data), `changes` (to the model's structure), `loaded` (classes with their own load), `laps` (what goes round),
`shapes` (the loops), `bars` (how they are spelt), `homes` (which code is installed) and `plain` (loops that nobody
has wrapped).
"""
