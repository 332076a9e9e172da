"""A sweep's rows as a table, as CSV and as a plot."""

import csv
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxgpt.plan.sizing.sweep import FIGURES, Row
from jaxgpt.util.text import columns

_MOST_NAMED_LINES = 10


def as_table(rows: Sequence[Row]) -> str:
    heading = [name.replace("_tflops", " TFLOP/s").replace("_", " ") for name in rows[0]]
    cells = [
        ["-" if v is None else f"{v:.4g}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows
    ]
    return columns([heading, *cells])


def write_csv(rows: Sequence[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_plot(rows: Sequence[Row], path: Path, title: str) -> None:
    """A panel for each block, along the axis that has most values, with a colour for each setting of the others."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    values = {name: sorted({row[name] for row in rows}) for name in rows[0] if name not in ("block", *FIGURES)}
    along = max(values, key=lambda name: len(values[name]))
    others = [name for name in values if name != along and len(values[name]) > 1]
    settings = list(itertools.product(*(values[name] for name in others)))
    blocks = list(dict.fromkeys(row["block"] for row in rows))
    across = math.ceil(math.sqrt(len(blocks)))
    down = math.ceil(len(blocks) / across)
    figure = Figure(figsize=(max(3.6 * across, 7), max(2.6 * down + 1, 4.5)), layout="constrained")
    styles: dict[str, Any] = {"forward": ("-", "o"), "backward": ("--", "s")}
    for number, block in enumerate(blocks):
        panel, own = figure.add_subplot(down, across, number + 1), [row for row in rows if row["block"] == block]
        unit, label = ("tflops", "TFLOP/s") if own[0]["forward_tflops"] else ("ms", "ms")
        for colour, setting in enumerate(settings):
            line = sorted((row for row in own if tuple(map(row.get, others)) == setting), key=lambda row: row[along])
            for name, (dashes, marker) in styles.items():
                points = [row[along] for row in line], [row[f"{name}_{unit}"] for row in line]
                panel.plot(*points, linestyle=dashes, marker=marker, markersize=4, color=f"C{colour}")
        panel.set(title=block, xlabel=along.replace("_", " "), ylabel=label, ylim=(0, 1.1 * panel.dataLim.ymax))
        if len(values[along]) <= 5:
            panel.set_xticks(values[along])
        panel.grid(alpha=0.3)
    keys = [
        Line2D([], [], linestyle=dashes, marker=m, color="grey", label=name) for name, (dashes, m) in styles.items()
    ]
    if 1 < len(settings) <= _MOST_NAMED_LINES:
        for colour, setting in enumerate(settings):
            label = ", ".join(f"{name} {value}" for name, value in zip(others, setting, strict=True))
            keys.append(Line2D([], [], color=f"C{colour}", label=label))
    figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 2 + across), frameon=False)
    fixed = ", ".join(f"{name.replace('_', ' ')} {each[0]}" for name, each in values.items() if len(each) == 1)
    figure.suptitle(f"{title}\n{fixed}".strip(), fontsize=11)
    figure.savefig(path, dpi=110)
