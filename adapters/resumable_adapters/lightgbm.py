"""The adapter for LightGBM. Its scikit-learn estimators are plain objects around a booster.

A booster comes back with its trees, which is all that `train(init_model=...)` and `predict` read. One that is still
attached to its data also has running scores and random generators, which LightGBM does not give out.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from lightgbm import Booster, Dataset
from lightgbm.basic import LightGBMError

from resumable import ResumeError
from resumable.adapter import Adapter, Handler, Role, is_looping, warn_of_loss
from resumable_adapters.patch import around

_CAUSE = "a LightGBM booster is trained in place from one step to the next, with state that LightGBM does not give out"
_REMEDY = (
    "Train with `booster = lightgbm.train(params, data, rounds, init_model=booster)`, from `booster = None` and a "
    "Dataset that has free_raw_data=False."
)
#: The methods that need a booster's data.
_TRAINING = ("update", "rollback_one_iter", "eval", "eval_train", "eval_valid", "add_valid")
#: The attributes of a booster that belong to its tie to that data.
_ATTACHED = ("_handle", "_network", "_Booster__", "train_set", "valid_sets", "name_valid_sets")
#: The attributes of a dataset that `state` stands for, or that only lead to its raw features.
_BINNED = ("_handle", "_predictor", "version", "data", "_need_slice")
_FIELDS = ("label", "weight", "init_score", "group", "position")

#: A model without trees.
_EMPTY = "tree\nnum_class=1\nlabel_index=0\nmax_feature_idx=0\nfeature_names=x\nfeature_infos=none\n\nend of trees\n"

#: Boosters that the run has found between two steps, and those that a resume could not attach to their data.
_held: WeakSet[Any] = WeakSet()
_detached: WeakSet[Any] = WeakSet()


def _is_attached(booster: Any) -> bool:
    return "train_set" in vars(booster)


class _Booster(Handler):
    def __init__(self, target: Any) -> None:
        super().__init__(target)
        _held.add(target)

    def state(self) -> dict[str, Any]:
        booster = self.target
        text = booster.model_to_string(num_iteration=-1)
        return {
            "model": np.frombuffer(text.encode(), np.uint8),
            "rounds": booster.current_iteration(),
            "is_attached": _is_attached(booster) or booster in _detached,
        }

    def load(self, state: dict[str, Any]) -> None:
        booster, text = self.target, state["model"].tobytes().decode()
        if _is_attached(booster) and state["is_attached"]:
            if booster.model_to_string(num_iteration=-1) != text:
                self._train_again(state["rounds"])
            return
        try:
            booster.model_from_string(text).free_dataset()
        except LightGBMError as error:
            raise ResumeError(
                f"LightGBM cannot read the saved booster: {error!s:.200}. Use the version that wrote it.",
                page="library-version",
            ) from error
        if state["is_attached"]:
            _detached.add(booster)

    def _train_again(self, rounds: int) -> None:
        """Only training gives a booster its scores. The checkpoint has a loss, so the user has consented."""
        booster = self.target
        try:
            for _ in range(booster.current_iteration() - rounds):
                booster.rollback_one_iter()
            for _ in range(rounds - booster.current_iteration()):
                booster.update()
        except LightGBMError as error:  # as when the loops gave it an objective of their own
            raise ResumeError(
                f"{_CAUSE}, and its rounds cannot be done again. {_REMEDY}", page="will-differ"
            ) from error

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.target).items() if not name.startswith(_ATTACHED)}


class _Dataset(Handler):
    """Its attributes mirror all that is in C. It is binned at its first use, with the parameters of that use."""

    role = Role.DATA
    is_complete = True  # so that the attributes are there for `load`

    def state(self) -> dict[str, Any]:
        data = self.target
        return {"is_binned": data._handle is not None, "has_predictor": data._predictor is not None}

    def load(self, state: dict[str, Any]) -> None:
        data = self.target
        if not state["is_binned"]:
            return
        fields = {name: getattr(data, name) for name in _FIELDS}
        data.construct()
        for name, value in fields.items():
            if value is not None:
                getattr(data, f"set_{name}")(value)
        if state["has_predictor"] and data._predictor is None:
            # The next `train` replaces it. It only looks whether there was one, to clear the scores that it gave.
            data._predictor = object()

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.target).items() if name not in _BINNED}


def _train(name: str, method: Callable[..., Any], booster: Any, *args: Any, **kwargs: Any) -> Any:
    if booster in _detached:  # no consent can help, as the booster has no data
        raise ResumeError(f"{_CAUSE}, so its {name}() cannot go on after a resume. {_REMEDY}", page="will-differ")
    if booster in _held and is_looping() and name in ("update", "rollback_one_iter"):
        warn_of_loss(f"{_CAUSE}. {_REMEDY}", page="will-differ")
    return method(booster, *args, **kwargs)


class LightGbmAdapter(Adapter):
    name = "lightgbm"

    def handler(self, value: Any) -> Handler | None:
        if issubclass(type(value), Booster):
            return _Booster(value)
        return _Dataset(value) if issubclass(type(value), Dataset) else None

    def allows(self, module: str, name: str) -> bool | None:
        if name == "LabelEncoder" and module.startswith("sklearn.preprocessing."):  # a classifier makes one
            return True
        return module in ("lightgbm.sklearn", "lightgbm.callback") if module.partition(".")[0] == "lightgbm" else None

    def reduce(self, value: Any) -> Any | None:
        """An empty booster, for its handler to fill."""
        return ["booster"] if type(value) is Booster else None

    def rebuild(self, data: Any) -> Any:
        if data != ["booster"]:
            raise ValueError("unknown LightGBM value")
        return Booster(model_str=_EMPTY)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_held.clear)
            stack.callback(_detached.clear)
            for name in _TRAINING:
                stack.enter_context(around(Booster, name, partial(_train, name)))
            yield
