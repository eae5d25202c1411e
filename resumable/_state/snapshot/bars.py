"""The counts of the script's own progress bars.

A bar is harmless, so adding or removing one never stops a resume. Its count goes to the bar that has the same path.
"""

from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base.nodes import Kind
from resumable._state.scan.graph import Scan

#: By path: the count, and the seconds that have elapsed.
Positions = dict[str, tuple[int | float, float]]


def read_bars(scan: Scan) -> Positions:
    bars = (node for node in scan.nodes if node.kind is Kind.HARMLESS)
    return {node.path: position for node in bars if (position := ask(Adapter.bar_position, node.value)) is not None}


def move_bars(scan: Scan, positions: Positions) -> None:
    for path, (count, elapsed) in positions.items():
        if (node := scan.paths.get(path)) is not None and node.kind is Kind.HARMLESS:
            ask(Adapter.move_bar, node.value, count, elapsed)
