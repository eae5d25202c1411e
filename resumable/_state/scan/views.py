"""Arrays that share memory. One that the loops made comes back as a view of the array under it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from resumable._arrays import LiveArray, Span
from resumable._plugins import array_of, live_array
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.windows import as_seen, bytes_before
from resumable._state.scan.graph import Scan


class View(NamedTuple):
    base: Node
    offset: int  # in bytes, from the start of the base's memory to the view's first element


class _Placed(NamedTuple):
    span: Span
    node: Node
    array: LiveArray


def find_views(scan: Scan, is_old: Callable[[Node], bool]) -> dict[Node, View]:
    """Finds the base of each new array that shares memory with others.

    A base may be a node that the scan does not have: an object's tensor, or the memory under several views.
    """
    arrays = [node for node in scan.nodes if node.array is not None]
    if all(node.kind is Kind.PART or is_old(node) for node in arrays):
        return {}
    for owner, key, part in scan.parts():
        if scan.node(part) is None and (array := live_array(part)) is not None:
            arrays.append(Node(f"{owner.path}.{key}", part, Kind.PART, array=array, owner=(owner, key)))
    views: dict[Node, View] = {}
    for cluster in _overlapping(_placed(arrays)):
        views |= _views_in(cluster, is_old)
    return views


def _views_in(cluster: list[_Placed], is_old: Callable[[Node], bool]) -> dict[Node, View]:
    """For `row = weights[0]` the base is an array that stays. For `a, b = np.split(new, 2)` it is their memory."""
    old = [array for array in cluster if is_old(array.node)]
    new = [array for array in cluster if not is_old(array.node)]
    fixed = old + [array for array in new if array.node.kind is Kind.PART]
    views, rest = {}, []
    for view in (array for array in new if array.node.kind is not Kind.PART):
        if base := next((array for array in fixed if _covers(array.span, view.span)), None):
            views[view.node] = _view(view, base)
        else:
            rest.append(view)
    for group in _overlapping(rest):
        base = _under(group)
        views |= {view.node: _view(view, base) for view in group if view.node is not base.node}
    return views


def _placed(nodes: list[Node]) -> list[_Placed]:
    found = [_Placed(span, node, node.array) for node in nodes if node.array and (span := node.array.span())]
    return sorted(found, key=lambda it: it.span)


def _covers(outer: Span, inner: Span) -> bool:
    return outer.start <= inner.start and inner.end <= outer.end


def _view(view: _Placed, base: _Placed) -> View:
    return View(base.node, view.span.start - base.span.start + bytes_before(view.array))


def clusters(nodes: list[Node]) -> list[list[Node]]:
    """The arrays that overlap, in groups."""
    return [[it.node for it in cluster] for cluster in _overlapping(_placed(nodes))]


def _overlapping(placed: list[_Placed]) -> Iterator[list[_Placed]]:
    cluster: list[_Placed] = []
    end = 0
    for it in placed:
        if cluster and (it.span.device != cluster[0].span.device or it.span.start >= end):
            if len(cluster) > 1:
                yield cluster
            cluster, end = [], 0
        cluster.append(it)
        end = max(end, it.span.end)
    if len(cluster) > 1:
        yield cluster


def _under(group: list[_Placed]) -> _Placed:
    """One of these new arrays that covers the others, or else a flat one over all their memory."""
    first = group[0]
    span = Span(first.span.device, first.span.start, max(it.span.end for it in group))
    for it in group:
        # Only one in row-major order is sure to come back with the strides that it had.
        strides = it.array.strides()
        is_row_major = strides == sorted(strides, reverse=True) and min(strides, default=1) > 0
        if it.span == span and as_seen(it.array).nbytes == span.end - span.start and is_row_major:
            return it
    memory = first.array.memory(span)
    array = array_of(memory)
    return _Placed(span, Node(f"{first.node.path}.<memory>", memory, Kind.ARRAY, parent=first.node, array=array), array)
