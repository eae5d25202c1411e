"""The adapter for MuJoCo, whose simulation lives in C."""

from typing import Any

import mujoco

from resumable.adapter import Adapter, Handler, Mismatch


class _Data(Handler):
    """Saves all of `MjData`. `mj_getState` omits the last step's contacts and positions, which environments read."""

    def state(self) -> dict[str, Any]:
        return {"sizes": self._sizes(), "bytes": self.target.__getstate__()}

    def _sizes(self) -> list[int]:
        model = self.target.model
        return [model.nq, model.nv, model.nu, model.nbody, model.nbuffer, model.narena]

    def check(self, state: dict[str, Any]) -> None:
        if state["sizes"] != self._sizes():
            raise Mismatch("model", f"one of the sizes {state['sizes']}", self._sizes())

    def load(self, state: dict[str, Any]) -> None:
        self.check(state)
        saved = mujoco.MjData.__new__(mujoco.MjData)
        saved.__setstate__(state["bytes"])
        mujoco.mj_copyData(self.target, self.target.model, saved)


class MujocoAdapter(Adapter):
    name = "mujoco"

    def handler(self, value: Any) -> Handler | None:
        return _Data(value) if type(value) is mujoco.MjData else None
