"""A loader's iterator with workers, where the program holds it and calls `next` itself.

One without workers needs nothing here. It is a plain object around its sampler's generator.
"""

from typing import Any

from resumable.adapter import Handler, Role, Unstorable
from resumable_adapters.torch.data import workers


class WorkersHandler(Handler):
    """The workers start anew with the next batch, by when their dataset has been restored."""

    role = Role.DATA
    target: workers.Workers

    def state(self) -> dict[str, Any]:
        return {"position": self.target.position()}

    def load(self, state: dict[str, Any]) -> None:
        self.target.suspend_at(state["position"])

    def attributes(self) -> dict[str, Any]:
        return {"loader": self.target.loader(), "indices": self.target.indices_to_come}

    def set_attribute(self, name: str, value: Any) -> None:
        if name == "loader":
            self.target.keep_loader(value)
        elif name == "indices":
            self.target.indices_to_come = value

    def blank(self) -> tuple[str, Any]:
        return "torch", ["workers"]

    def settle(self) -> None:
        self.target.settle()

    def concerns(self) -> list[str]:
        loader = self.target.loader()
        return [] if getattr(loader, "in_order", True) else ["with in_order=False its batches come in no fixed order."]


class EarlierWorkersHandler(Handler):
    """Workers that were started before the run do not tell their state. So their batches are loaded again."""

    role = Role.DATA

    def state(self) -> dict[str, Any]:
        if not workers.has_plain_sampler(self.target):
            raise Unstorable("its workers were started before the run, with a sampler of the program's", _INSIDE)
        return {"done": workers.count_of(self.target)}

    def load(self, state: dict[str, Any]) -> None:
        for _ in range(state["done"] - workers.count_of(self.target)):
            next(self.target)


_INSIDE = "Call iter() inside the run"


def handler(value: Any) -> Handler | None:
    if type(value) is workers.Workers:
        return WorkersHandler(value)
    return EarlierWorkersHandler(value) if workers.is_stock_with_workers(value) else None
