"""The graphs that `torch.compile` has made in a run, as plain data.

Dynamo compiles for fixed sizes until it meets a second one, and tunes each graph to the sizes that it met first. Such
graphs round differently. So what a step computes depends on the steps before it, and this history is state.
"""

import re
from types import CellType, CodeType
from typing import Any

import msgspec
import xxhash

#: By the name of each input: its value if it is a number, its sizes and its strides. "?" stands for what varies.
Shapes = dict[str, list[Any]]
VARIES = "?"
_LINE_IN_NAME = re.compile(r"_at_\d+")


class Graph(msgspec.Struct):
    #: Of its operations and its inputs' shapes.
    digest: str
    #: What Dynamo knew of the function's inputs as it made this graph.
    shapes: Shapes
    #: The values that its varying sizes had then, for which it is tuned.
    sizes: dict[str, int]
    #: What its sizes must meet. A back end adds its own: Inductor sums in another way past 4,096 elements.
    conditions: list[Any] = []


class Function(msgspec.Struct):
    shapes: Shapes = {}
    graphs: list[Graph] = []


class History:
    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}
        self._text: str | None = None
        #: Of a restored history, what this process has yet to give to Dynamo.
        self._owed: dict[str, Function] = {}

    def text(self) -> str:
        """One text, so that a scan has next to nothing to compare."""
        if self._text is None:
            self._text = msgspec.json.encode(self._functions).decode()
        return self._text

    def restore(self, text: str) -> list[str]:
        """Returns the functions that have gained a graph of varying sizes, which may supersede those made so far."""
        before = self._functions
        self._functions = msgspec.json.decode(text, type=dict[str, Function])
        self._text = text
        self._owed = {key: Function(it.shapes, list(it.graphs)) for key, it in self._functions.items()}
        superseded = []
        for key, function in self._functions.items():
            known = before.get(key, Function()).graphs
            if any(graph.sizes and graph not in known for graph in function.graphs):
                superseded.append(key)
        return superseded

    def owed(self, key: str) -> Function | None:
        return self._owed.get(key)

    def note(self, key: str, shapes: Shapes, graph: Graph | None) -> None:
        function = self._functions.setdefault(key, Function())
        function.shapes = shapes
        if graph is not None:
            function.graphs.append(graph)
        if key in self._owed:
            self._owed[key].shapes = shapes
        self._text = None

    def clear(self) -> None:
        self._functions, self._owed, self._text = {}, {}, None


def code_key(code: CodeType) -> str:
    """A name for a function that holds in a moved script, and after an edit elsewhere in its file."""
    name = _LINE_IN_NAME.sub("", code.co_qualname)
    return f"{name}#{xxhash.xxh3_64_hexdigest(code.co_code)}"


def function_key(code: CodeType, closure: tuple[CellType, ...] | None) -> str:
    """Like Dynamo, it tells wrappers apart by the functions that they close over."""
    inner = (getattr(_content(cell), "__code__", None) for cell in closure or ())
    return " ".join(code_key(it) for it in (code, *inner) if isinstance(it, CodeType))


def _content(cell: CellType) -> Any:
    try:
        content = cell.cell_contents
    except ValueError:  # a variable that has not been set yet
        return None
    return content if callable(content) else None


def has_varying_sizes(shapes: Shapes) -> bool:
    return any(map(_varies, shapes.values()))


def _varies(shape: list[Any]) -> bool:
    number, sizes, _ = shape
    return VARIES in sizes if isinstance(sizes, list) else number == VARIES


def has_widened(before: Shapes, now: Shapes) -> bool:
    return any(now.get(name, shape) != shape for name, shape in before.items())
