"""Charts as inline SVG. They hold no text of the user's: names and legends are the page's, in HTML."""

import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgpt.parallel.schedules import IDLE, MICRO_BATCH, Timetable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#b8a900")
POINTS = 400
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxgpt",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
    "axes.labelcolor": "#555555",
    "grid.color": "#ebebeb",
}


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    colour: str


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Where each of a few hundred buckets lies, and its mean, least and greatest value. So a spike always shows."""
    starts = np.unique(np.linspace(0, len(x), POINTS, endpoint=False).astype(int))
    counts = np.add.reduceat(np.isfinite(y).astype(int), starts)
    mean = np.where(counts, np.add.reduceat(np.nan_to_num(y), starts) / np.maximum(counts, 1), np.nan)
    middle = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
    return middle, mean, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)


def line_chart(curves: Sequence[Curve], x_name: str, x_range: tuple[float, float], scale: str) -> str:
    """`scale` is `linear`, `zero` (linear from 0), `percent`, `log` or `log2`."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = Figure((4.6, 2.7), layout="constrained").subplots()
        for curve in curves:
            x, mean, least, greatest = thinned(curve.x, curve.y)
            axes.plot(x, mean, color=curve.colour, linewidth=1.3, marker="o" if len(x) <= 25 else "", markersize=3)
            if len(x) < len(curve.x):
                axes.fill_between(x, least, greatest, color=curve.colour, alpha=0.3, linewidth=1)
            if (lost := np.isnan(curve.y)).any():  # marked along the top
                places = np.unique(x[np.minimum(np.searchsorted(x, curve.x[lost]), len(x) - 1)])
                top = np.full(len(places), 0.98)
                axes.plot(places, top, "x", color=curve.colour, markersize=4, transform=axes.get_xaxis_transform())
        _scale(axes, scale, np.concatenate([curve.y for curve in curves]))
        margin = 0.03 * (x_range[1] - x_range[0]) or 1
        axes.set(xlabel=x_name, xlim=(x_range[0] - margin, x_range[1] + margin))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda value, _: short_number(value))
        axes.grid(True)
        return _svg(axes)


def pipeline_chart(table: Timetable) -> str:
    """A row for each stage. Forward passes are blue, and backward ones orange and twice as long."""
    works = [part[..., MICRO_BATCH] != IDLE for part in (table.forward, table.backward)]
    stages = works[0].shape[1]
    starts = np.cumsum(np.append(0, (works[0] + 2 * works[1]).max(axis=1)))[:-1]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = Figure((13.8, 0.5 + 0.22 * min(stages, 16)), layout="constrained").subplots()
        for stage in range(stages):
            forward, backward = (work[:, stage] for work in works)
            for begins, length, colour in ((starts[forward], 1, 0), ((starts + forward)[backward], 2, 1)):
                bars = [(begin, 0.85 * length) for begin in begins]
                axes.broken_barh(bars, (stage - 0.4, 0.8), color=COLOURS[colour], linewidth=0)
        axes.set(ylabel="stage", xlabel="time", xticks=[], ylim=(stages - 0.5, -0.5), xmargin=0.005)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        return _svg(axes)


def short_number(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"


def _scale(axes: Axes, scale: str, values: np.ndarray) -> None:
    positive = values[values > 0]
    if scale == "log2" and len(positive):
        axes.set_yscale("log", base=2)
        return
    if scale == "log" and len(positive) and positive.max() > 20 * positive.min():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif scale in ("zero", "percent"):
        axes.set_ylim(0, 1.08 * positive.max() if len(positive) else 1)
    percent = ticker.PercentFormatter(1)
    axes.yaxis.set_major_formatter(percent if scale == "percent" else lambda value, _: short_number(value))


def _svg(axes: Axes) -> str:
    buffer = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # about the axes of a run with nothing finite to show
        cast(Figure, axes.figure).savefig(
            buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    text = buffer.getvalue()
    return text[text.index("<svg") :]
