"""The generators of the CPU and of the accelerator."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from resumable.adapter import Handler, Role, warn
from resumable_adapters.torch import devices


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
            warn(
                f"a generator was saved on {state['device']} and is now on {self.target.device.type}; not restored",
                page="other-device",
            )


def global_state() -> dict[str, Any]:
    state: dict[str, Any] = {"cpu": torch.get_rng_state().numpy(), "hooks": RemovableHandle.next_id}
    if (kind := devices.started_kind()) is not None:
        module = torch.get_device_module(kind)
        live = (torch.device(kind, index) for index in range(module.device_count()))
        state["devices"] = {devices.saved_name(device): module.get_rng_state(device).numpy() for device in live}
    return state


def set_global_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(_tensor(state["cpu"]))
    # Hooks are keyed by id, so a hook that is added later must not get the id of a restored one.
    RemovableHandle.next_id = max(RemovableHandle.next_id, int(state.get("hooks", 0)))
    saved = state.get("devices") or _of_format_1(state)
    for name, generator in saved.items():
        if (device := devices.present(name)) is not None:
            module = torch.get_device_module(device)
            if hasattr(module, "init"):
                module.init()  # or a seed that is still queued would be applied after this state
            module.set_rng_state(_tensor(generator), device)
    if saved and not devices.refuge() and not any(map(devices.present, saved)):
        kind = devices.kind_of(next(iter(saved)))
        warn(
            f"the run was saved with {kind} and goes on without it, so its random numbers and sums will differ",
            page="other-device",
        )


def _of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    found = {f"cuda:{index}": generator for index, generator in enumerate(state.get("cuda", ()))}
    return found | ({"mps:0": state["mps"]} if "mps" in state else {})
