"""Lets a new rate take effect in a resume. A schedule needs nothing: it is the program's, and reads the saved step."""

from collections.abc import Callable
from typing import Any

from resumable.adapter import Edit, Edits, Merge
from resumable_adapters.keras.objects import VariablesHandler, optimizer_of


def merge(edits: Edits) -> Merge:
    rates: dict[Any, list[Edit]] = {}  # an optimizer's rate is its model's too
    for handler, found in edits:
        if isinstance(handler, VariablesHandler) and "learning_rate" in found:
            rates.setdefault(optimizer_of(handler.target), []).append(found["learning_rate"])

    def finish(stretch: Callable[[int], int]) -> None:
        for optimizer, (edit, *same) in rates.items():
            if not edit.is_deliberate or not edit.was:  # set-up code may have loaded the script's own checkpoint
                continue
            restored = float(optimizer._learning_rate.numpy())
            # In proportion, so that it keeps the decay that a callback has given it.
            rate = edit.now if edit.is_ignored or restored == edit.was else restored / edit.was * edit.now
            optimizer.learning_rate = rate
            outcome = f"the rate was set to {edit.was:.6g} and is set to {edit.now:.6g}, which gives {rate:.6g} here"
            for each in (edit, *same):
                each.is_merged, each.outcome = True, outcome

    return finish
