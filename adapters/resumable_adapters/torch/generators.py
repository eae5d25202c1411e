"""The generators of the CPU and of the accelerator."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from resumable.adapter import Handler, Role
from resumable_adapters.torch import devices


def _tensor(state: Any) -> torch.Tensor:
    return torch.from_numpy(state.copy())


class GeneratorHandler(Handler):
    role = Role.GENERATOR

    def state(self) -> dict[str, Any]:
        return {"device": self.target.device.type, "state": self.target.get_state().numpy()}

    def check(self, state: dict[str, Any]) -> None:
        saved, live = state["device"], self.target.device.type
        if saved != live:
            devices.refuse_move(f"a generator was saved on {saved} and is now on {live}")

    def load(self, state: dict[str, Any]) -> None:
        self.check(state)  # one that only a data source holds has not been checked
        if state["device"] == self.target.device.type:
            self.target.set_state(_tensor(state["state"]))


def global_state() -> dict[str, Any]:
    state: dict[str, Any] = {"cpu": torch.get_rng_state().numpy(), "hooks": RemovableHandle.next_id}
    if (kind := devices.started_kind()) is not None:
        module = torch.get_device_module(kind)
        live = (torch.device(kind, index) for index in range(module.device_count()))
        state["devices"] = {devices.saved_name(device): module.get_rng_state(device).numpy() for device in live}
    return state


def set_global_state(state: dict[str, Any]) -> None:
    saved = state.get("devices") or _of_format_1(state)
    if saved and not any(map(devices.present, saved)):
        kind = devices.kind_of(next(iter(saved)))
        devices.refuse_move(f"the run was saved with {kind}, which this process lacks")
    torch.set_rng_state(_tensor(state["cpu"]))
    # Hooks are keyed by id, so a hook that is added later must not get the id of a restored one.
    RemovableHandle.next_id = max(RemovableHandle.next_id, int(state.get("hooks", 0)))
    for name, generator in saved.items():
        if (device := devices.present(name)) is not None:
            module = torch.get_device_module(device)
            if hasattr(module, "init"):
                module.init()  # or a seed that is still queued would be applied after this state
            module.set_rng_state(_tensor(generator), device)


def _of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    found = {f"cuda:{index}": generator for index, generator in enumerate(state.get("cuda", ()))}
    return found | ({"mps:0": state["mps"]} if "mps" in state else {})
