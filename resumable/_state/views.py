"""Arrays that share memory. One that the loops made comes back as a view of the array under it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from resumable._plugins import ask
from resumable._state.arrays import LiveArray, Span
from resumable._state.graph import Scan
from resumable._state.nodes import Kind, Node


class View(NamedTuple):
    base: Node
    offset: int  # of its first element


class _Placed(NamedTuple):
    span: Span
    node: Node
    array: LiveArray


def find_views(scan: Scan, is_old: Callable[[Node], bool]) -> dict[Node, View]:
    """A base may be a node that the scan does not have: an object's tensor, or the memory under several views."""
    arrays = [node for node in scan.nodes if node.array is not None]
    if all(node.kind is Kind.PART or is_old(node) for node in arrays):
        return {}
    for owner, key, part in scan.parts():
        if scan.node(part) is None and (array := ask("array", part)) is not None:
            arrays.append(Node(f"{owner.path}.{key}", part, Kind.PART, array=array, owner=(owner, key)))
    placed = [_Placed(span, node, node.array) for node in arrays if node.array and (span := node.array.span())]
    views = {}
    for cluster in _overlapping(sorted(placed, key=lambda it: it.span)):
        fixed = [it for it in cluster if it.node.kind is Kind.PART or is_old(it.node)]
        loose = [it for it in cluster if it.node.kind is not Kind.PART and not is_old(it.node)]
        # A new array can be a base only if it comes back with the same strides, which a gapless one does.
        gapless = [it for it in loose if it.array.nbytes == it.span.end - it.span.start]
        bases = [*sorted(fixed, key=lambda it: not is_old(it.node)), *sorted(gapless, key=lambda it: -it.array.nbytes)]
        for view in loose:
            base = next((it for it in bases if it.span.start <= view.span.start and view.span.end <= it.span.end), None)
            if base is None:
                bases.append(base := _under(view, loose))
            if base.node is not view.node:
                backwards = sum(min((size - 1) * step, 0) for size, step in zip(view.array.shape, view.array.strides()))
                views[view.node] = View(base.node, view.span.start - base.span.start - backwards)
    return views


def sharing_memory(scan: Scan) -> set[Node]:
    placed = [_Placed(span, node, node.array) for node in scan.nodes if node.array and (span := node.array.span())]
    return {it.node for cluster in _overlapping(sorted(placed, key=lambda it: it.span)) for it in cluster}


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


def _under(view: _Placed, cluster: list[_Placed]) -> _Placed:
    spans = [it.span for it in cluster if it.array.storage == view.array.storage]
    span = Span(view.span.device, min(it.start for it in spans), max(it.end for it in spans))
    memory = view.array.memory(span)
    array = ask("array", memory)
    return _Placed(span, Node(f"{view.node.path}.<memory>", memory, Kind.ARRAY, view.node, array=array), array)
