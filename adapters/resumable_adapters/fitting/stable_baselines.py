"""Stable-Baselines3's `learn`, on and off policy."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from resumable.adapter import Launch, Library, TrainingLoop
from resumable_adapters.patch import around


class StableBaselines(Library):
    name = "Stable-Baselines3's learn"
    entry, classes = "learn", ("OnPolicyAlgorithm", "OffPolicyAlgorithm")
    packages, signs = ("stable_baselines3", "sb3_contrib"), ("learn",)

    def shapes(self) -> list[list[TrainingLoop]]:
        on_policy, off_policy = (f"{self.module}:{name}" for name in self.classes)
        until_the_end = "while self.num_timesteps <"
        return [
            [
                TrainingLoop(f"{on_policy}.learn", until_the_end, "rollout"),
                TrainingLoop(f"{on_policy}.collect_rollouts", "while n_steps <", "step"),
            ],
            [TrainingLoop(f"{off_policy}.learn", until_the_end, "step")],
        ]

    def train(self, entry: Callable[..., Any], launch: Launch, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with around(sys.modules["stable_baselines3.common.utils"], "get_latest_run_id", partial(_last_log, launch)):
            return entry(trainer, *args, **kwargs)


def _last_log(launch: Launch, find: Callable[..., int], *args: Any, **kwargs: Any) -> Any:
    """Each launch would log to a new folder."""
    return launch.as_at_first("number of the log", find(*args, **kwargs))
