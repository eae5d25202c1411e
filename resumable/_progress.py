"""One loop's place, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from resumable._cpython.looking import is_huge
from resumable._credentials.known import hide

Metric = float | int | str
UNNAMED = "loop"
_LONGEST_NAME = 40


@dataclass
class Progress:
    """Where a loop stands. It holds no bar and no stream, so it pickles.

    `index` counts the finished items of this pass and `step` those of all passes. `elapsed` is the
    seconds spent in this pass, without the time that the job was down.
    """

    name: str
    index: int = 0
    step: int = 0
    total: int | None = None
    elapsed: float = 0.0
    metrics: dict[str, Metric] = field(default_factory=dict)
    desc: str | None = None
    text: str | None = None
    #: tqdm's `initial=`, which `index` then includes. It is set only in the copy that a bar draws.
    initial: int = 0

    @property
    def eta(self) -> float | None:
        """Seconds left in this pass at its mean rate, if that can be told."""
        if self.total is None or self.index <= self.initial:
            return None
        return max(self.total - self.index, 0) * self.elapsed / (self.index - self.initial)

    @property
    def label(self) -> str:
        """What a bar calls this loop."""
        return self.desc or self.name

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON data; `Progress(**data)` is the inverse. A run's credentials are left out."""
        data = {name: _hidden(value) for name, value in asdict(self).items() if name != "initial" or value}
        return data | {"metrics": {_hidden(name): _hidden(value) for name, value in data["metrics"].items()}}

    def __str__(self) -> str:
        return f"{short_name(self.name, self.desc)} {self.index}" + ("" if self.total is None else f"/{self.total}")


def _hidden(value: Any) -> Any:
    return hide(value) if isinstance(value, str) else value


def short_name(name: str, desc: str | None) -> str:
    """What messages call a loop: its name, or its description if it was given no name."""
    return " ".join(hide(desc or "").split()).rstrip(": ")[:_LONGEST_NAME] or name if name == UNNAMED else name


def describe(loops: list[Progress]) -> str:
    """The position of nested loops, as in `epoch 2/10, train 109/391`."""
    return ", ".join(map(str, loops))


def to_metric(value: Any) -> Metric:
    """Converts a value given to `show` to a number or a text. For a tensor, this waits for its device."""
    try:
        return _as_metric(value)
    except Exception as error:  # it is only for show, and the bar says what went wrong
        return f"<{type(error).__name__}>"


def _as_metric(value: Any) -> Metric:
    if type(value) in (float, str) or (type(value) is int and not is_huge(value)):
        return value  # type: ignore[no-any-return]
    if hasattr(value, "shape") and all(size == 1 for size in value.shape):
        return _as_metric(value.item() if hasattr(value, "item") else value.numpy().item())
    return str(value)


def is_time_to_look(index: int) -> bool:
    """After 1, 2, 4, 8 items and so on: often at first, and ever more rarely."""
    return index.bit_count() == 1


def next_time_to_look(index: int) -> int:
    return 1 << index.bit_length()


class HandPass(NamedTuple):
    """A pass that no `for` statement drives, as a save sees it."""

    iterator: Any
    taken: int
    total: int | None
    label: str
    #: None if the program has not kept it.
    loop: Any
    has_a_limit: bool = False
