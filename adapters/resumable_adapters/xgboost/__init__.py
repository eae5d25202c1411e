"""The adapter for XGBoost. Its scikit-learn estimators are plain objects around a booster."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from xgboost import Booster, DMatrix
from xgboost.core import XGBoostError

from resumable import ResumeError
from resumable.adapter import Adapter, Handler, Role
from resumable_adapters.xgboost import sampling

#: What can be set on a matrix once it is made, by row.
_FIELDS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")


class _Booster(Handler):
    """The model with its parameters, in XGBoost's own format."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        sampling.note_held(target)

    def state(self) -> dict[str, Any]:
        try:
            model = self.target.__getstate__()["handle"]
        except XGBoostError as error:
            if "0 feature is supplied" not in str(error):
                raise
            return {"model": None}  # it has met no data yet
        sampling.note_seed(self.target)
        return {"model": np.frombuffer(model, np.uint8), "has_sampler": sampling.has_sampler(self.target)}

    def load(self, state: dict[str, Any]) -> None:
        if state["model"] is None:
            return
        loaded = Booster.__new__(Booster)
        try:
            loaded.__setstate__({"handle": bytearray(state["model"])})
        except XGBoostError as error:
            raise ResumeError(
                f"XGBoost cannot read the saved booster: {error!s:.200}. Use the version that wrote it.",
                page="library-version",
            ) from error
        self.target.handle, loaded.handle = loaded.handle, self.target.handle  # `loaded` then frees the old one
        sampling.note_restored(self.target, state["has_sampler"])

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.target).items() if name != "handle"}


class _Matrix(Handler):
    """Its features cannot change. Its labels and weights can."""

    role = Role.DATA

    def state(self) -> dict[str, Any]:
        matrix = self.target
        fields = {name: matrix.get_float_info(name) for name in (*_FIELDS, "feature_weights")}
        return fields | {"group": matrix.get_group()}

    def load(self, state: dict[str, Any]) -> None:
        matrix = self.target
        for name, live in self.state().items():
            saved = state[name]
            if saved.tobytes() == live.tobytes():
                continue
            rows = matrix.num_row()
            is_wide = name in _FIELDS and saved.size > rows
            matrix.set_info(**{name: saved.reshape(rows, -1) if is_wide else saved})


class XGBoostAdapter(Adapter):
    name = "xgboost"

    def handler(self, value: Any) -> Handler | None:
        if issubclass(type(value), Booster):
            return _Booster(value)
        return _Matrix(value) if issubclass(type(value), DMatrix) else None

    def allows(self, module: str, name: str) -> bool | None:
        return module in ("xgboost.sklearn", "xgboost.callback") if module.partition(".")[0] == "xgboost" else None

    def reduce(self, value: Any) -> Any | None:
        """An empty booster, for its handler to fill."""
        return ["booster"] if type(value) is Booster else None

    def rebuild(self, data: Any) -> Any:
        if data != ["booster"]:
            raise ValueError("unknown XGBoost value")
        return Booster()

    def running(self) -> AbstractContextManager[object]:
        return sampling.watching()
