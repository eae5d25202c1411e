"""Tells when a round of boosting depends on random state that no checkpoint has.

XGBoost draws rows from a generator of the thread, which it seeds when a booster is new or gets another seed, or
before each round with `seed_per_iteration`. It draws columns from one of the booster's, which it seeds from the first
whenever the booster is copied or reset. Neither can be read. So a round is lost if it goes on from such a state,
and a save point lies between.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from xgboost import Booster

from resumable.adapter import is_looping, refuse_inexact, warn_of_loss
from resumable_adapters.patch import around

_CAUSE = "an XGBoost booster samples at random from one step to the next, with a generator that cannot be saved"
_SEED = "Add 'seed_per_iteration': True to its parameters."
_SEED_AND_RESET = "Add 'seed_per_iteration': True to its parameters, and call booster.reset() after each update()."


@dataclass
class _Past:
    #: Whether a save point may have come since each generator was seeded.
    spans_shared: bool = False
    spans_sampler: bool = False
    #: Whether the booster has had a round since it was copied or reset, and so has a generator for columns.
    has_sampler: bool = False
    is_restored: bool = False
    seed: str | None = None
    #: False for the copy that `xgboost.train` makes, and resets when it is done.
    is_in_place: bool = True


_pasts: WeakKeyDictionary[Any, _Past] = WeakKeyDictionary()


def _past(booster: Any) -> _Past:
    return _pasts.setdefault(booster, _Past())


def note_held(booster: Any) -> None:
    """The run has found the booster between two steps."""
    past = _past(booster)
    past.spans_shared = True
    past.spans_sampler = past.has_sampler


def note_seed(booster: Any) -> None:
    """Reading a booster's state makes it take up a new seed at once, so its next round does not."""
    _past(booster).seed = _parameters(booster)["seed"]


def has_sampler(booster: Any) -> bool:
    return _past(booster).has_sampler


def note_restored(booster: Any, had_sampler: bool) -> None:
    _pasts[booster] = _Past(spans_shared=True, spans_sampler=had_sampler, has_sampler=had_sampler, is_restored=True)
    note_seed(booster)


def _parameters(booster: Any) -> dict[str, str]:
    """All that is set on a booster, by name, wherever its kind of booster keeps it."""
    found: dict[str, str] = {}

    def collect(section: dict[str, Any]) -> None:
        found.update((name, value) for name, value in section.items() if isinstance(value, str))

    json.loads(booster.save_config(), object_hook=collect)
    return found


def _remedy(past: _Past, parameters: dict[str, str]) -> str | None:
    """None if the round that has just been done used no state from an earlier step."""
    shares = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
    # Rows count too, since making the booster's generator takes a number from the thread's, just before they do.
    meets_sampler = any(float(parameters.get(name, 1)) < 1 for name in shares)
    drops_trees = float(parameters.get("rate_drop", 0)) > 0 or parameters.get("one_drop") == "1"
    shuffles = parameters.get("feature_selector") in ("shuffle", "random")
    is_seeded = parameters["seed_per_iteration"] == "1" or past.seed not in (None, parameters["seed"])
    if meets_sampler and past.spans_sampler:
        return _SEED_AND_RESET
    if (meets_sampler or drops_trees or shuffles) and past.spans_shared and not is_seeded:
        return _SEED_AND_RESET if meets_sampler and past.is_in_place else _SEED
    return None


def _train(train: Callable[..., None], booster: Any, *args: Any, **kwargs: Any) -> None:
    train(booster, *args, **kwargs)  # first, since the booster may need its data to tell its parameters
    past = _past(booster)
    past.has_sampler = True
    if not (is_looping() and (past.spans_shared or past.spans_sampler)):
        return
    parameters = _parameters(booster)
    remedy = _remedy(past, parameters)
    if remedy is not None and past.is_restored:
        refuse_inexact(_CAUSE, remedy, page="will-differ")
    if remedy is not None:
        warn_of_loss(f"{_CAUSE}. {remedy}", page="will-differ")
    _pasts[booster] = _Past(has_sampler=True, seed=parameters["seed"])


def _create(
    create: Callable[..., None], booster: Any, params: Any = None, cache: Any = None, model_file: Any = None
) -> None:
    """`xgb_model=` and `copy` go on from another booster. One that is read from a file or from bytes is seeded anew."""
    create(booster, params, cache, model_file)
    if isinstance(model_file, Booster):
        _pasts[booster] = replace(_past(model_file), spans_sampler=False, has_sampler=False, is_in_place=False)


def _reset(reset: Callable[..., Any], booster: Any) -> Any:
    note_seed(booster)
    past = _past(booster)
    past.has_sampler = past.spans_sampler = False
    return reset(booster)


@contextmanager
def watching() -> Iterator[None]:
    try:
        with (
            around(Booster, "update", _train),
            around(Booster, "boost", _train),
            around(Booster, "__init__", _create),
            around(Booster, "reset", _reset),
        ):
            yield
    finally:
        _pasts.clear()
