"""Charts as inline SVG. They hold no text of the user's: names and legends are the page's, in HTML."""

import io
import warnings
from collections.abc import Mapping, Sequence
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
_LAYER_POINTS = 150
_NAMED_LAYERS = 4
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
    peaks: "Curve | None" = None
    """The largest values between its points."""
    fork: tuple[float, float] | None = None
    """Where it leaves another curve."""


class XAxis(NamedTuple):
    name: str
    low: float
    high: float
    phases: Sequence[tuple[float, str]] = ()
    """Where each begins, and its colour."""


def thinned(
    x: np.ndarray, y: np.ndarray, points: int = POINTS
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Where each of a few hundred buckets lies, and its mean, least and greatest value. So a spike always shows."""
    starts = np.unique(np.linspace(0, len(x), points, endpoint=False).astype(int))
    counts = np.add.reduceat(np.isfinite(y).astype(int), starts)
    mean = np.where(counts, np.add.reduceat(np.nan_to_num(y), starts) / np.maximum(counts, 1), np.nan)
    middle = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
    return middle, mean, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)


def line_chart(curves: Sequence[Curve], x_axis: XAxis, scale: str) -> str:
    """`scale` is `linear`, `zero` (linear from 0), `percent`, `log` or `log2`."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = Figure((4.6, 2.7), layout="constrained").subplots()
        for curve in curves:
            x, mean, least, greatest = thinned(curve.x, curve.y)
            axes.plot(x, mean, color=curve.colour, linewidth=1.3, marker="o" if len(x) <= 25 else "", markersize=3)
            if len(x) < len(curve.x):
                axes.fill_between(x, least, greatest, color=curve.colour, alpha=0.3, linewidth=1)
            _mark_lost(axes, curve)
            if curve.fork:
                axes.plot(*zip(curve.fork, (x[0], mean[0]), strict=True), color=curve.colour, linewidth=0.8)
                axes.plot(*curve.fork, "o", color=curve.colour, markerfacecolor="white", markersize=5, zorder=3)
            if curve.peaks:
                x, _, _, greatest = thinned(curve.peaks.x, curve.peaks.y)
                axes.plot(x, greatest, color=curve.colour, linewidth=0.8, alpha=0.45)
                _mark_lost(axes, curve.peaks)
        _scale(axes, scale, np.concatenate([(curve.peaks or curve).y for curve in curves] + [c.y for c in curves]))
        _set_x(axes, x_axis)
        return _svg(axes)


def layer_chart(layers: Sequence[tuple[np.ndarray, np.ndarray]], ends: Mapping[str, tuple[np.ndarray, ...]]) -> str:
    """Steps and values for each layer, coloured by depth, and for the embedding and the head. Buckets show peaks."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = Figure((4.6, 2.7), layout="constrained").subplots()
        colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(layers)))
        named = np.linspace(0, len(layers) - 1, _NAMED_LAYERS).round()
        styles = [{"color": c, "label": f"layer {n}" if n in named else None} for n, c in enumerate(colours)]
        styles += [{"color": COLOURS[6 if end == "embedding" else 1], "label": end, "linestyle": "--"} for end in ends]
        for (steps, values), style in zip([*layers, *ends.values()], styles, strict=True):
            x, _, _, greatest = thinned(steps, values, _LAYER_POINTS)
            axes.plot(x, greatest, linewidth=0.9, marker="." if len(x) == 1 else "", **style)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, handlelength=1.4)
        _scale(axes, "log", np.concatenate([line.get_ydata() for line in axes.lines]))
        _set_x(axes, XAxis("step", layers[0][0][0], layers[0][0][-1]))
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


def _mark_lost(axes: Axes, curve: Curve) -> None:
    """Values that were not finite get a cross along the top, one at most for each bucket."""
    if (lost := np.isnan(curve.y)).any():
        x = thinned(curve.x, curve.y)[0]
        places = np.unique(x[np.minimum(np.searchsorted(x, curve.x[lost]), len(x) - 1)])
        top = np.full(len(places), 0.98)
        axes.plot(places, top, "x", color=curve.colour, markersize=4, transform=axes.get_xaxis_transform())


def _set_x(axes: Axes, x_axis: XAxis) -> None:
    for place, colour in x_axis.phases:
        axes.axvline(place, color=colour, linewidth=0.8, linestyle="--", alpha=0.7)
    margin = 0.03 * (x_axis.high - x_axis.low) or 1
    axes.set(xlabel=x_axis.name, xlim=(x_axis.low - margin, x_axis.high + margin))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: short_number(value))
    axes.grid(True)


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
