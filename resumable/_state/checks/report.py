"""What a run tells the user about its saves."""

import json
import re
from collections import Counter
from collections.abc import Hashable

from resumable._arrays import Array
from resumable._errors import listed
from resumable._records import ObjectRecord, Record, ScopeRecord, Tree, content_of
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.capture import Captured

_WORTH_A_SIZE = 1000  # bytes
#: Trailing indexes are cut from a path. A tuple has no node, so its items would otherwise be listed one by one.
_INDEXES = re.compile(r"(\[\d+\])+$")


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def contents(scan: Scan, captured: Captured) -> tuple[int, str]:
    """The size of a save, and the names under which the user knows what is in it, the largest first."""
    sizes: Counter[str] = Counter()
    counted: set[Hashable] = set()

    def size(tree: Tree) -> int:
        arrays: list[Array] = []
        text = json.dumps(tree, default=arrays.append)
        fresh = {it.identity or it: it.nbytes for it in arrays if (it.identity or it) not in counted}
        counted.update(fresh)
        return len(text) + sum(fresh.values())

    nodes = {captured.names[id(node.value)]: node for node in scan.nodes if id(node.value) in captured.names}
    # Objects come first, so that an array which they share with a variable counts as theirs.
    for record in sorted(captured.saved.nodes, key=lambda record: not isinstance(record, ObjectRecord)):
        node = nodes.get(record.name)
        if _holds_variables(record, node):
            for place, tree in record.slots:
                if not (isinstance(tree, dict) and "ref" in tree):
                    sizes[slots.join(record.path, place)] += size(tree)
        elif node is not None:
            sizes[_known_as(node)] += size([content_of(record), record.slots])
        else:
            sizes[record.path.partition(".<")[0]] += size(content_of(record))
    names = [name + f" ({size_text(count)})" * (count >= _WORTH_A_SIZE) for name, count in sizes.most_common()]
    return sizes.total(), listed(names) or "only the position"


def _holds_variables(record: Record, node: Node | None) -> bool:
    """A scope does, and so does an object from set-up such as `self` or `args`."""
    if isinstance(record, ScopeRecord):
        return True
    is_variable = node is not None and node.kind is Kind.SLOTS and len(node.head) == 2
    return is_variable and record.old and all(how == "attr" for (how, _), _ in record.slots)


def _known_as(node: Node) -> str:
    """The outermost object that holds the node; else its variable, or the variable's attribute."""
    line = [it for it in node.head if it.kind is not Kind.SCOPE]
    if outermost := next((it for it in line[:3] if it.handler is not None), None):
        return outermost.path
    is_attribute = len(line) > 1 and line[1].place is not None and line[1].place[0] == "attr"
    path = line[1 if is_attribute and not str(line[1].place[1]).startswith("_") else 0].path  # type: ignore[index]
    return _INDEXES.sub("", path)


def ignored(scan: Scan) -> str:
    """What `ignore=` has matched, as a clause of the first report."""
    return f"ignored: {listed(list(scan.ignored)) or 'nothing'}; " if scan.ignore else ""
