"""Draws what runs have shown: in the terminal with plotext, or to a picture with Matplotlib."""

from __future__ import annotations

import io
import math
import shutil
import textwrap
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from resumable._errors import ResumeError, listed
from resumable._storage.directory.history import History, Series

ENDINGS = (".png", ".svg", ".pdf")
MOST_PANELS = 12
_COLOURS = ("blue", "orange", "green", "magenta", "cyan", "gray")
_MARKERS = "*o+x#@"


class Curve(NamedTuple):
    run: str
    steps: list[int]
    values: list[float]
    #: The steps at which the run went on after a kill or a stop: with nothing changed, and with what was.
    resumed: list[int]
    changed: list[tuple[int, str]]


class Panel(NamedTuple):
    metric: str
    loop: str
    curves: list[Curve]


def panels(histories: dict[str, History], metrics: list[str]) -> list[Panel]:
    found: defaultdict[tuple[str, str], list[Curve]] = defaultdict(list)
    for run, history in histories.items():
        for series in history.series:
            if any(value is not None for value in series.values):
                found[series.name, series.loop].append(_curve(run, series, history))
    names = list(dict.fromkeys(name for name, _ in found))
    if not names:
        raise ResumeError(
            "no numbers have been shown. Pass them to resumable.show(loss=...), or to a bar's set_postfix",
            page="not-found",
        )
    if unknown := [name for name in metrics if name not in names]:
        raise ResumeError(f"no metric is named {unknown[0]!r}; there are: {listed(names)}", page="not-found")
    wanted = ((name, loop, curves) for (name, loop), curves in found.items() if name in (metrics or names))
    return [Panel(printable(name), printable(loop), curves) for name, loop, curves in wanted]


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _curve(run: str, series: Series, history: History) -> Curve:
    points = [(step, value) for step, value in zip(series.steps, series.values) if value is not None]
    marks = [(it.steps.get(series.loop, 0), it.changes) for it in history.resumes]
    resumed = [step for step, changes in marks if not changes]
    changed = [(step, printable("; ".join(changes))) for step, changes in marks if changes]
    return Curve(printable(run), [step for step, _ in points], [value for _, value in points], resumed, changed)


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise ResumeError(f"this plot needs {package}: pip install 'resumable-training[plot]'", page="missing-package")


def _legend(curves: list[Curve]) -> list[str]:
    return [f"{curve.run}, step {step}: {said}" for curve in curves for step, said in curve.changed]


def as_text(found: list[Panel], has_colour: bool) -> list[str]:
    _require("plotext")
    import plotext

    lines: list[str] = []
    runs = list(dict.fromkeys(curve.run for panel in found for curve in panel.curves))
    for panel in found:
        plotext.clear_figure()
        plotext.theme("clear")
        plotext.limit_size(False, False)
        plotext.plot_size(min(shutil.get_terminal_size().columns, 120), 16)
        for curve in panel.curves:
            place = runs.index(curve.run) % len(_COLOURS)
            marker = "braille" if has_colour or len(runs) == 1 else _MARKERS[place]
            plotext.plot(curve.steps, curve.values, marker=marker, color=_COLOURS[place], label=curve.run)
            for step in [*curve.resumed, *(step for step, _ in curve.changed)]:
                plotext.vertical_line(step, "gray" if step in curve.resumed else "red")
        last = max(curve.steps[-1] for curve in panel.curves)
        plotext.xticks(sorted({round(last * part / 4) for part in range(5)}))
        drawn = plotext.build()
        lines += [f"{panel.metric}, by step of {panel.loop}"]
        lines += (drawn if has_colour else plotext.uncolorize(drawn)).splitlines()
        resumed = [f"{it.run} resumed at {listed(list(map(str, it.resumed)))}" for it in panel.curves if it.resumed]
        lines += [*resumed, *_legend(panel.curves), ""]
    return lines


def as_picture(found: list[Panel], target: Path) -> bytes:
    if target.suffix.lower() not in ENDINGS:
        raise ResumeError(f"{target} must end in one of {', '.join(ENDINGS)}", page="bad-option")
    _require("matplotlib")
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(len(found), 2)
    rows = math.ceil(len(found) / columns)
    runs = list(dict.fromkeys(curve.run for panel in found for curve in panel.curves))
    with matplotlib.rc_context({"text.parse_math": False}):  # a name with dollars in it is no formula
        figure = Figure(figsize=(5.5 * columns, 3.2 * rows + 0.6), layout="constrained")
        named: dict[str, Any] = {}
        for place, panel in enumerate(found):
            _draw(figure.add_subplot(rows, columns, place + 1), panel, runs, named, columns)
        figure.legend(named.values(), list(named), loc="outside lower center", frameon=False, fontsize="small")
        picture = io.BytesIO()
        figure.savefig(picture, format=target.suffix[1:].lower(), dpi=110)
    return picture.getvalue()


def _draw(axes: Any, panel: Panel, runs: list[str], named: dict[str, Any], columns: int) -> None:
    for curve in panel.curves:
        colour = f"C{runs.index(curve.run) % 10}"
        marker = "." if len(curve.steps) < 30 else ""
        (named[curve.run],) = axes.plot(curve.steps, curve.values, color=colour, marker=marker, linewidth=1.2)
        for step in curve.resumed:
            named[f"{curve.run}: resumed"] = axes.axvline(step, color=colour, linestyle=":", linewidth=1)
        for number, (step, said) in enumerate(curve.changed, 1):
            line = axes.axvline(step, color=colour, linestyle="--", linewidth=1)
            named[f"{curve.run}, change {number}: {textwrap.shorten(said, 55 * columns, placeholder=' ...')}"] = line
            axes.annotate(f" {number}", (step, 0.97), xycoords=("data", "axes fraction"), color=colour, va="top")
    axes.set(title=panel.metric, xlabel=f"step of {panel.loop}")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.25)


def short_names(paths: list[str]) -> list[str]:
    """The last part of each, where that tells them apart."""
    ends = [path.rstrip("/\\").rpartition("/")[2] for path in paths]
    counts = Counter(ends)
    return [end if counts[end] == 1 else path for end, path in zip(ends, paths)]
