"""The generators of the CPU, CUDA and MPS."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from resumable.adapter import Handler, Role, warn


def _tensor(state: Any) -> torch.Tensor:
    return torch.from_numpy(state.copy())


class GeneratorHandler(Handler):
    role = Role.GENERATOR

    def state(self) -> dict[str, Any]:
        return {"device": self.target.device.type, "state": self.target.get_state().numpy()}

    def load(self, state: dict[str, Any]) -> None:
        if state["device"] == self.target.device.type:
            self.target.set_state(_tensor(state["state"]))
        else:
            warn(f"a generator was saved on {state['device']} and is now on {self.target.device.type}; not restored")


def global_state() -> dict[str, Any]:
    state: dict[str, Any] = {"cpu": torch.get_rng_state().numpy(), "hooks": RemovableHandle.next_id}
    if torch.cuda.is_initialized():
        state["cuda"] = [device.numpy() for device in torch.cuda.get_rng_state_all()]
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state().numpy()
    return state


def set_global_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(_tensor(state["cpu"]))
    # A hook is kept under its number, so one that is added later must not get that of one that was restored.
    RemovableHandle.next_id = max(RemovableHandle.next_id, int(state.get("hooks", 0)))
    if "cuda" in state and not torch.cuda.is_available():
        warn("the run was saved with CUDA and goes on without it, so its random numbers and sums will differ")
    elif "cuda" in state:
        torch.cuda.init()  # or a seed that is still queued would be applied after this state
        torch.cuda.set_rng_state_all([_tensor(device) for device in state["cuda"][: torch.cuda.device_count()]])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(_tensor(state["mps"]))
