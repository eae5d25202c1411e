"""Describes a run and a checkpoint, as data and as text."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import wcwidth

from resumable._arrays import Array
from resumable._consent import HOW_TO_CONSENT, way_back
from resumable._errors import Damaged, ResumeError, listed
from resumable._progress import Metric, Progress, describe
from resumable._state.checks.report import size_text
from resumable._storage.directory.history import MEMO, History, from_text, read_history
from resumable._storage.directory.status import STATUS, read_status
from resumable._storage.directory.store import SNAPSHOTS, Store
from resumable._storage.format.format import Manifest
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._tools import compare

#: How far below a folder its runs are looked for.
_DEEPEST = 4


def _is_run(store: Store) -> bool:
    has_status = STATUS in store.volume.list("") or read_status(store) is not None
    return bool(has_status or store.names() or store.snapshots() or store.volume.writer())


def require_run(store: Store) -> None:
    if not store.volume.list(""):
        raise ResumeError(f"{store} is missing or empty; give the directory of a run", page="not-found")
    if not _is_run(store):
        raise ResumeError(f"{store} is not a run's directory: it holds no checkpoint and no status", page="not-found")


def _runs_below(store: Store, depth: int = 1) -> Iterator[Store]:
    for name in sorted(store.volume.list("")) if depth <= _DEEPEST else ():
        with suppress(PermissionError):  # someone else's folder
            if not name.startswith(".") and store.volume.list(name):
                inner = Store(f"{store}/{name}")
                yield from [inner] if _is_run(inner) else _runs_below(inner, depth + 1)


def runs_in(store: Store) -> list[Store]:
    """The run itself, or those below a folder."""
    runs = [] if not store.volume.list("") or _is_run(store) else list(_runs_below(store))
    if not runs:
        require_run(store)
    return runs or [store]


def folder_status(store: Store) -> dict[str, Any] | None:
    """Returns the status of every run below a folder. Returns None if the folder is itself a run, or holds none."""
    runs = [] if not store.volume.list("") or _is_run(store) else list(map(run_status, _runs_below(store)))
    return {"folder": str(store), "runs": runs} if runs else None


def _last_in(manifest: Manifest) -> dict[str, Metric]:
    with suppress(Damaged):  # it is only for show
        series = from_text(manifest.ranks[0].record.memos.get(MEMO, "{}")).series
        return {it.name: it.last for it in series if it.last is not None}
    return {}


def _entry(store: Store, name: str) -> dict[str, Any]:
    try:
        manifest = store.manifest(name)
    except Damaged as error:
        return {"name": name, "damage": str(error)}
    return {
        "name": name,
        "age": max(time.time() - manifest.created, 0),
        "bytes": sum(seal.size for seal in manifest.files.values()),
        "progress": [loop.to_dict() for loop in manifest.progress],
        "metrics": _last_in(manifest) | _shown(manifest.progress) if name.startswith(SNAPSHOTS) else {},
        "non_finite": list(manifest.non_finite),
        "is_exact": not any(rank.record.lost for rank in manifest.ranks),
        "lost": list(dict.fromkeys(lost.message for rank in manifest.ranks for lost in rank.record.lost)),
    }


def _history(store: Store) -> History:
    with suppress(Damaged):  # the list of checkpoints says so
        return read_history(store)
    return History()


def run_status(store: Store) -> dict[str, Any]:
    require_run(store)
    writer, posted = store.volume.writer(), read_status(store)
    checkpoints = [_entry(store, name) for name in store.names()]
    if writer:  # it may have deleted one since they were listed
        checkpoints = [entry for entry in checkpoints if "damage" not in entry or entry["name"] in store.names()]
    state = "running" if writer else "finished" if posted and posted.state == "finished" else "stopped"
    saved: list[Any] = next((entry["progress"] for entry in reversed(checkpoints) if "progress" in entry), [])
    progress = [loop.to_dict() for loop in posted.progress] if posted and (state != "stopped" or not saved) else saved
    history = _history(store)
    return {
        "run": str(store),
        "metrics": {series.name: series.last for series in history.series if series.last is not None},
        "changes": [{"where": it.where, "changes": it.changes} for it in history.resumes if it.changes],
        "state": state,
        "writer": writer,
        "failure": posted and posted.failure,
        "progress": [loop | {"eta": Progress(**loop).eta} for loop in progress],
        "checkpoints": checkpoints,
        "snapshots": [_entry(store, name) for name in store.snapshots()],
    }


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _progress(loop: dict[str, Any]) -> Progress:
    return Progress(**{key: value for key, value in loop.items() if key != "eta"})


def _metrics(metrics: Mapping[str, Metric]) -> list[str]:
    return [f"{name}={it:.4g}" if type(it) is float else f"{name}={it}" for name, it in metrics.items()]


def _shown(loops: list[Progress]) -> dict[str, Metric]:
    return {name: value for loop in loops for name, value in loop.metrics.items()}


def _last_shown(status: dict[str, Any]) -> dict[str, Metric]:
    """The loops of a run that has not finished have their own."""
    return status["metrics"] if status["state"] == "finished" else {}


def _row(status: dict[str, Any], folder: str) -> list[str]:
    loops, newest = list(map(_progress, status["progress"])), dict(*status["checkpoints"][-1:])
    troubles = {
        "last save failed": status["failure"],
        "damaged": "damage" in newest,
        "NOT FINITE": newest.get("non_finite"),
        "inexact": newest.get("is_exact") is False,
    }
    return [
        status["run"].removeprefix(folder).lstrip("/\\"),
        ", ".join([status["state"], *(name for name, is_so in troubles.items() if is_so)]),
        describe(loops),
        _duration(loops[0].eta) if loops and loops[0].eta and status["state"] != "finished" else "",
        f"{_duration(newest['age'])} ago" if "age" in newest else "",
        size_text(newest["bytes"]) if "bytes" in newest else "",
        ", ".join(_metrics(_last_shown(status) | _shown(loops))),
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(wcwidth.width, column)) for column in zip(*rows)]
    return ["  ".join(map(wcwidth.ljust, row, widths)).rstrip() for row in rows]


def table_lines(status: dict[str, Any]) -> list[str]:
    header = ["run", "state", "position", "left", "saved", "size", "metrics"]
    return _aligned([header, *(_row(run, status["folder"]) for run in status["runs"])])


def status_lines(status: dict[str, Any]) -> list[str]:
    lines = [f"{status['run']}: {status['state']}" + (f" ({status['writer']})" if status["writer"] else "")]
    lines += [f"  the last save failed: {status['failure']}"] if status["failure"] else []
    for loop in status["progress"]:
        progress = _progress(loop)
        parts = [str(progress), f"{_duration(progress.elapsed)} elapsed"]
        parts += [f"{_duration(progress.eta)} left"] if progress.eta else []
        lines.append("  " + ", ".join([*parts, *_metrics(progress.metrics)]))
    if last := _last_shown(status):
        lines.append(f"last shown: {', '.join(_metrics(last))}")
    lines += [f"changed at {it['where']}: {'; '.join(it['changes'])}" for it in status["changes"]]
    for title in ("checkpoints", "snapshots"):
        lines += [f"{title}:"] if status[title] else []
        for entry in status[title]:
            if "damage" in entry:
                lines.append(f"  {entry['name']}  damaged: {entry['damage']}")
            else:
                loops = [Progress(**loop) for loop in entry["progress"]]
                where = ", ".join([describe(loops), *_metrics(entry["metrics"])])
                where += f"  NOT FINITE: {listed(entry['non_finite'])}" * bool(entry["non_finite"])
                where += "  inexact" * (not entry["is_exact"])
                lines.append(f"  {entry['name']}  {_duration(entry['age'])} ago  {size_text(entry['bytes'])}  {where}")
    return lines + _refusal_lines(status)


def _refusal_lines(status: dict[str, Any]) -> list[str]:
    newest = dict(*status["checkpoints"][-1:])
    if not newest.get("lost"):
        return []
    exact = [entry["name"] for entry in status["checkpoints"] if entry.get("is_exact")]
    return [
        f"A resume from {newest['name']} will be refused unless you {HOW_TO_CONSENT}:",
        *(f"  {message}" for message in newest["lost"]),
        way_back(status["run"], exact),
    ]


def _arrays_in(tree: Any) -> tuple[list[Array], int]:
    """Returns the arrays in a tree, and the tree's whole size in bytes, with its plain values counted as JSON."""
    arrays: list[Array] = []
    text = json.dumps(tree, default=arrays.append)
    return arrays, (0 if isinstance(tree, Array) else len(text)) + sum(array.nbytes for array in arrays)


def checkpoint_contents(checkpoint: Checkpoint) -> dict[str, Any]:
    objects: dict[str, dict[str, int]] = {}
    variables: dict[str, Any] = {}
    sizes: Counter[str] = Counter()
    for leaf, tree in compare.contents(checkpoint).items():
        arrays, size = _arrays_in(tree)
        sizes[leaf.owner] += size
        if leaf.kind == "object":
            entry = objects.setdefault(leaf.owner, {"tensors": 0, "bytes": 0})
            entry["tensors"] += len(arrays)
            entry["bytes"] += sum(array.nbytes for array in arrays)
        elif leaf.kind == "variable":
            variables[leaf.owner] = tree if isinstance(tree, int | float | str | None) else compare.shown(tree)
    return {
        "name": checkpoint.name,
        "ranks": len(checkpoint.ranks),
        "progress": [loop.to_dict() for loop in checkpoint.progress],
        "objects": objects,
        "variables": variables,
        "sizes": dict(sizes),
    }


def contents_lines(contents: dict[str, Any]) -> list[str]:
    where = describe([Progress(**loop) for loop in contents["progress"]]) or "no open loop"
    ranks = f", {contents['ranks']} ranks" if contents["ranks"] > 1 else ""
    sizes, objects, variables = contents["sizes"], contents["objects"], contents["variables"]
    return [
        f"{contents['name'] or 'checkpoint'}: {where}{ranks}",
        "objects:",
        *(f"  {name}  {it['tensors']} tensors  {size_text(sizes[name])}" for name, it in objects.items()),
        "variables:",
        *(f"  {name} = {value}  ({size_text(sizes[name])})" for name, value in variables.items()),
        *(f"{name}: {size_text(size)}" for name, size in sizes.items() if name not in objects | variables),
        f"in all: {size_text(sum(sizes.values()))}",
    ]
