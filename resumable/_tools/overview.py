"""Describes a run and a checkpoint, as data and as text."""

import time
from datetime import timedelta
from typing import Any

from resumable._arrays import Array
from resumable._errors import Damaged, ResumeError
from resumable._progress import Progress, describe
from resumable._state.report import listed, size_text
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.status import STATUS, read_status
from resumable._storage.store import Store
from resumable._tools import compare


def require_run(store: Store) -> None:
    if not store.volume.list(""):
        raise ResumeError(f"{store} is missing or empty; give the directory of a run")
    if not (store.names() or store.snapshots() or STATUS in store.volume.list("") or store.volume.writer()):
        raise ResumeError(f"{store} is not a run's directory: it holds no checkpoint and no status")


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
        "non_finite": list(manifest.non_finite),
        "is_exact": not any(rank.record.lost for rank in manifest.ranks),
    }


def run_status(store: Store) -> dict[str, Any]:
    require_run(store)
    writer, posted = store.volume.writer(), read_status(store)
    checkpoints = [_entry(store, name) for name in store.names()]
    if writer:  # it may have deleted one since they were listed
        checkpoints = [entry for entry in checkpoints if "damage" not in entry or entry["name"] in store.names()]
    state = "running" if writer else "finished" if posted and posted.state == "finished" else "stopped"
    saved: list[Any] = next((entry["progress"] for entry in reversed(checkpoints) if "progress" in entry), [])
    progress = [loop.to_dict() for loop in posted.progress] if posted and (state != "stopped" or not saved) else saved
    return {
        "run": str(store),
        "state": state,
        "writer": writer,
        "failure": posted and posted.failure,
        "progress": [loop | {"eta": Progress(**loop).eta} for loop in progress],
        "checkpoints": checkpoints,
        "snapshots": [_entry(store, name) for name in store.snapshots()],
    }


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def status_lines(status: dict[str, Any]) -> list[str]:
    lines = [f"{status['run']}: {status['state']}" + (f" ({status['writer']})" if status["writer"] else "")]
    lines += [f"  the last save failed: {status['failure']}"] if status["failure"] else []
    for loop in status["progress"]:
        progress = Progress(**{key: value for key, value in loop.items() if key != "eta"})
        parts = [str(progress), f"{_duration(progress.elapsed)} elapsed"]
        parts += [f"{_duration(progress.eta)} left"] if progress.eta else []
        parts += [
            f"{name}={value:.4g}" if type(value) is float else f"{name}={value}"
            for name, value in progress.metrics.items()
        ]
        lines.append("  " + ", ".join(parts))
    for title in ("checkpoints", "snapshots"):
        lines += [f"{title}:"] if status[title] else []
        for entry in status[title]:
            if "damage" in entry:
                lines.append(f"  {entry['name']}  damaged: {entry['damage']}")
            else:
                where = describe([Progress(**loop) for loop in entry["progress"]])
                where += f"  NOT FINITE: {listed(entry['non_finite'])}" * bool(entry["non_finite"])
                where += "  inexact" * (not entry["is_exact"])
                lines.append(f"  {entry['name']}  {_duration(entry['age'])} ago  {size_text(entry['bytes'])}  {where}")
    return lines


def checkpoint_contents(checkpoint: Checkpoint) -> dict[str, Any]:
    objects: dict[str, dict[str, int]] = {}
    variables = {}
    for leaf, tree in compare.contents(checkpoint).items():
        if leaf.kind == "object":
            entry = objects.setdefault(leaf.owner, {"tensors": 0, "bytes": 0})
            entry["tensors"] += isinstance(tree, Array)
            entry["bytes"] += tree.nbytes if isinstance(tree, Array) else 0
        elif leaf.kind == "variable":
            variables[leaf.owner] = tree if isinstance(tree, int | float | str | None) else compare.shown(tree)
    return {
        "name": checkpoint.name,
        "ranks": len(checkpoint.ranks),
        "progress": [loop.to_dict() for loop in checkpoint.progress],
        "objects": objects,
        "variables": variables,
    }


def contents_lines(contents: dict[str, Any]) -> list[str]:
    where = describe([Progress(**loop) for loop in contents["progress"]]) or "no open loop"
    ranks = f", {contents['ranks']} ranks" if contents["ranks"] > 1 else ""
    return [
        f"{contents['name'] or 'checkpoint'}: {where}{ranks}",
        "objects:",
        *(f"  {name}  {it['tensors']} tensors  {size_text(it['bytes'])}" for name, it in contents["objects"].items()),
        "variables:",
        *(f"  {name} = {value}" for name, value in contents["variables"].items()),
    ]
