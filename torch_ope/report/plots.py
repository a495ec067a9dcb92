"""Figures of one evaluation."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from torch_ope.errors import printable
from torch_ope.observations import Array
from torch_ope.report.curves import curves_of
from torch_ope.results import PolicyResult, Results

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_MOST_LABELS = 12


@contextmanager
def drawing() -> Iterator[None]:
    """Our style, whatever the caller's. Names stay text, and a PDF embeds the fonts that journals ask for."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update({"text.parse_math": False, "pdf.fonttype": 42, "font.size": 9})
        mpl.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
        warnings.filterwarnings("ignore", "Glyph .* missing|.*collapsed to zero")
        yield


def label(text: str, most: int = 48) -> str:
    """A legend would leave out a name that starts with an underscore."""
    text = printable(text)
    return (text if len(text) <= most else f"…{text[1 - most :]}").replace(
        "_", "\u200b_", text.startswith("_")
    )


def save(figure: Figure, path: Path) -> None:
    with drawing():
        figure.savefig(path, dpi=200)


def pixels(figure: Figure) -> Array:
    with drawing():
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _numbers(policies: Sequence[PolicyResult]) -> Array:
    """Each one's value, lower and upper end, true value and its standard error, as [5, K]. NaN if unknown."""
    truths = [(p.truth.value, p.truth.stderr) if p.truth else (None, None) for p in policies]
    rows = [
        (p.value, *(p.interval or (None, None)), *truth) for p, truth in zip(policies, truths, strict=True)
    ]
    return np.array(rows, float).T


def _marks(axes: Axes, places: Array, policies: Sequence[PolicyResult], colour: str, upright: bool) -> None:
    """Each policy's point, by its verdict, and its true value. `upright` puts values on the y axis."""
    values, _, _, truths, noise = _numbers(policies)
    trusts, order = np.array([policy.trust for policy in policies]), slice(None, None, 1 if upright else -1)
    for trust, face in (("ok", colour), ("weak", "white")):
        where = (places[trusts == trust], values[trusts == trust])[order]
        axes.plot(*where, "o", color=colour, markerfacecolor=face, markersize=4, zorder=3)
    lost = places[trusts == "unsupported"]
    edge = axes.get_xaxis_transform() if upright else axes.get_yaxis_transform()
    axes.plot(*(lost, np.full(len(lost), 0.02))[order], "v", color=colour, markersize=5, transform=edge)
    if np.isfinite(truths).any():
        x, y = (places, truths)[order]
        bars = {"yerr" if upright else "xerr": noise} if np.isfinite(noise).any() else {}
        axes.errorbar(x, y, fmt="x", color="black", markersize=4, lw=0.7, zorder=4, **cast(Any, bars))


def _over_steps(axes: Axes, curves: dict[str, dict[int, PolicyResult]]) -> None:
    for number, (name, points) in enumerate(curves.items()):
        steps, colour = np.array(sorted(points)), COLOURS[number % len(COLOURS)]
        policies = [points[step] for step in sorted(points)]
        values, lower, upper, *_ = _numbers(policies)
        named = label(name, 32) if 1 < len(curves) <= _MOST_LABELS else None
        axes.plot(steps, values, color=colour, lw=1.2, label=named)
        axes.fill_between(steps, lower, upper, color=colour, alpha=0.18, lw=0)
        axes.vlines(steps, lower, upper, color=colour, alpha=0.5, lw=0.8)
        _marks(axes, steps, policies, colour, upright=True)
    axes.set_xlabel("Training step")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _by_name(axes: Axes, policies: Sequence[PolicyResult]) -> None:
    places, (_, lower, upper, *_) = np.arange(len(policies)), _numbers(policies)
    axes.hlines(places, lower, upper, color=COLOURS[0], lw=1.2)
    _marks(axes, places, policies, COLOURS[0], upright=False)
    axes.set_yticks(places, [label(policy.name, 36) for policy in policies])
    axes.set_ylim(len(policies) - 0.5, -0.5)


def estimates(results: Results) -> Figure:
    """Over training steps where the policies form runs, and otherwise side by side."""
    curves = curves_of(results)
    as_runs = len(curves) < len(results) and all(policy.step is not None for policy in results)
    quantity = results.quantity.capitalize().replace("gamma", "γ =")
    with drawing():
        figure = Figure((5.5, 3.4 if as_runs else min(1.1 + 0.22 * len(results), 100)), layout="constrained")
        axes, trusts = figure.subplots(), {policy.trust for policy in results}
        level = f"{100 * (1 - results.settings['delta']):g}%"
        keys = [
            (f"estimate, {level} interval", "o-", COLOURS[0], None, True),
            ("weak", "o", COLOURS[0], "white", "weak" in trusts),
            ("unsupported", "v", COLOURS[0], None, "unsupported" in trusts),
            ("true value", "x", "black", None, any(policy.truth for policy in results)),
        ]
        for name, style, colour, face, used in keys:
            if used:
                axes.plot([], [], style, color=colour, markerfacecolor=face, markersize=4, label=name)
        if as_runs:
            _over_steps(axes, curves)
        else:
            _by_name(axes, results.policies)
        (axes.set_ylabel if as_runs else axes.set_xlabel)(quantity)
        figure.legend(loc="outside upper center", ncols=2 if as_runs and len(curves) > 1 else 4)
    return figure


def eigenvalues(policies: Sequence[PolicyResult]) -> Figure:
    """The leading ones of each M̂, coloured by the training step, inside the unit circle if all is well."""
    steps = [policy.step or 0 for policy in policies]
    found = [policy.diagnostics.eigenvalues if policy.diagnostics else () for policy in policies]
    points = np.array([(*value, step) for values, step in zip(found, steps, strict=True) for value in values])
    with drawing():
        figure = Figure((4.4, 3.6), dpi=100)
        figure.subplots_adjust(left=0.17, bottom=0.14)
        axes, scale = figure.subplots(), ScalarMappable(Normalize(min(steps), max(steps)), "viridis")
        axes.scatter(points[:, 0], points[:, 1], 8, scale.to_rgba(points[:, 2]))
        circle = np.exp(1j * np.linspace(0, 2 * np.pi, 721))
        axes.plot(circle.real, circle.imag, color="gray", lw=0.8, scalex=False, scaley=False)
        axes.set(xlabel="Real part", ylabel="Imaginary part", title="Leading eigenvalues of M")
        if len(set(steps)) > 1:
            figure.colorbar(scale, ax=axes, label="Training step", format=EngFormatter(sep=""))
    return figure
