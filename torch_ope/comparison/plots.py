"""Figures of a comparison of representations."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from torch_ope.comparison.results import Comparison, Row, mean
from torch_ope.report.plots import COLOURS, drawing, label

_NAMES = {
    "error": "True error",
    "half_width": "Interval half-width",
    "chi2": "χ²",
    "effective_rank": "Effective rank",
    "condition_number": "Condition number",
    "spectral_radius": "Spectral radius",
    "reward_error": "Held-out reward error",
    "incompleteness": "Bellman incompleteness",
    "pairwise": "Pairwise Bellman loss",
    "tournament": "LSTD tournament loss",
    "seconds": "Seconds",
}
_SWEEPS = {"dims": ("dim", "Features"), "ridges": ("ridge", "Ridge"), "sizes": ("transitions", "Transitions")}
_MARKERS = "osD^v"


def _look(number: int) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": _MARKERS[number // len(COLOURS) % len(_MARKERS)],
    }


def _logarithmic(axes: Axes, which: str, values: list[float | None]) -> None:
    """If the values are all above 0, and span more than a factor of ten."""
    known = [value for value in values if value is not None]
    if known and 0 < 10 * min(known) < max(known):
        axes.set(**{f"{which}scale": "log"})
        if max(known) < 300 * min(known):
            axis = axes.xaxis if which == "x" else axes.yaxis
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())


def _by_family(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    """By the name that a legend shows."""
    families: dict[tuple[str, bool], list[Row]] = {}
    for row in rows:
        families.setdefault((row["family"], row["imagine"]), []).append(row)
    return [(label(name, 28) + ", imagined" * imagine, own) for (name, imagine), own in families.items()]


def _legend(figure: Figure) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")


def _candidates(comparison: Comparison, measures: list[str]) -> Figure:
    found = comparison.candidates
    figure = Figure((9, min(1.0 + 0.24 * len(found), 100)), layout="constrained")
    colours = [COLOURS[candidate is comparison.recommended] for candidate in found]
    for axes, name in zip(figure.subplots(1, len(measures), sharey=True), measures, strict=True):
        axes.barh(range(len(found)), np.array([each.measures[name] for each in found], float), color=colours)
        axes.set_xlabel(_NAMES[name])
    figure.axes[0].set_yticks(range(len(found)), [label(candidate.label) for candidate in found])
    figure.axes[0].set_ylim(len(found) - 0.5, -0.5)
    return figure


def _diagnostics(rows: list[Row], outcome: str) -> Figure:
    """One point for each trial and policy."""
    names = [name for name in _NAMES if name not in ("error", "seconds", outcome)]
    figure = Figure((11, 7), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(3, 3, place, xlabel=_NAMES[name], ylabel=_NAMES[outcome])
        for number, (family, own) in enumerate(_by_family(rows)):
            x, y = np.array([(row[name], row[outcome]) for row in own], float).T
            axes.plot(x, y, ls="", markersize=3, alpha=0.7, label=family, **_look(number))
        _logarithmic(axes, "x", [row[name] for row in rows])
        _logarithmic(axes, "y", [row[outcome] for row in rows])
    _legend(figure)
    return figure


def _sweep(rows: list[Row], key: str, column: str, title: str, measures: list[str]) -> Figure:
    """Means over the policies and over whatever else was swept. Rows that share `key` make one point."""
    figure = Figure((10, 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(measures)), measures, strict=True):
        drawn: list[tuple[float | None, float | None]] = []
        for number, (family, own) in enumerate(_by_family(rows)):
            groups = [[row for row in own if row[key] == at] for at in dict.fromkeys(row[key] for row in own)]
            points = [(mean(row[column] for row in some), mean(row[name] for row in some)) for some in groups]
            x, y = np.array(sorted(points, key=lambda point: point[0] or 0), float).T
            axes.plot(x, y, markersize=4, label=family, **_look(number))
            drawn += points
        axes.set(xlabel=title, ylabel=_NAMES[name])
        _logarithmic(axes, "x", [x for x, _ in drawn])
        _logarithmic(axes, "y", [y for _, y in drawn])
    _legend(figure)
    return figure


FILE_NAMES = tuple(f"{name}.png" for name in ("candidates", "diagnostics", *_SWEEPS))


def figures(comparison: Comparison) -> dict[str, Figure]:
    """By their files' names. Without true values, the interval's width stands in for the error."""
    rows = comparison.rows
    measures = list(dict.fromkeys([comparison.outcome, "half_width", "seconds"]))
    with drawing():
        found = {
            "candidates": _candidates(comparison, measures),
            "diagnostics": _diagnostics(rows, measures[0]),
        }
        for name, (column, title) in _SWEEPS.items():
            if len(comparison.settings[name]) > 1:
                found[name] = _sweep(rows, "features" if name == "dims" else column, column, title, measures)
    return {f"{name}.png": figure for name, figure in found.items()}
