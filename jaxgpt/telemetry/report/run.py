"""A workdir as the report reads it."""

import array
import codecs
import collections
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgpt.config.load import WORKDIR_FORMAT
from jaxgpt.config.schema import flatten
from jaxgpt.errors import UserError
from jaxgpt.telemetry.records import Record, parse_record
from jaxgpt.util.json_files import check_format, read_json_object

logger = logging.getLogger(__name__)


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """NaN where the run's value was not finite."""


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    """As `group.key` values, with the library versions."""
    facts: dict[str, Any]
    """The `run` part of config.json."""
    series: dict[str, Series]
    seconds: dict[str, float]
    """By activity."""
    sample: str | None

    def finite(self, metric: str) -> np.ndarray:
        values = self.series[metric].values if metric in self.series else np.empty(0)
        return values[np.isfinite(values)]

    def last(self, metric: str) -> float | None:
        return float(self.series[metric].values[-1]) if metric in self.series else None

    @property
    def step(self) -> int:
        return max((int(series.steps[-1]) for series in self.series.values()), default=0)

    def tokens_at(self, steps: np.ndarray) -> np.ndarray:
        logged, samples = self.series.get("consumed_samples", Series(np.empty(0), np.empty(0)))
        logged, samples = np.append(0, logged), np.append(0, samples)
        # Evaluations fall between log lines, or after the last.
        beyond = np.maximum(steps - logged[-1], 0) * self.settings["train.global_batch_size"]
        return (np.interp(steps, logged, samples) + beyond) * self.settings["model.seq_length"]


def read_runs(workdirs: Sequence[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(workdir.resolve() for workdir in workdirs))
    common = os.path.commonpath([path.parent for path in paths])
    return [_read_run(path, str(path.relative_to(common))) for path in paths]


def _read_run(workdir: Path, name: str) -> Run:
    if not workdir.is_dir():
        raise UserError(f"There is no folder {workdir}. Give the workdir that `jaxgpt train` wrote.")
    content = read_json_object(workdir / "config.json") if (workdir / "config.json").is_file() else {}
    check_format(content, WORKDIR_FORMAT, workdir)
    if not all(isinstance(content.get(part), dict) for part in ("run", "model", "train")):
        inside = sorted(str(file.parent) for file in workdir.glob("*/metrics.jsonl"))
        hint = f" These are: {', '.join(inside)}." if inside else " Give the folder that `jaxgpt train` wrote."
        raise UserError(f"{workdir} is not a workdir: it has no run's config.json.{hint}")
    series, last = _read_metrics(metrics) if (metrics := workdir / "metrics.jsonl").exists() else ({}, {})
    sample = workdir / "sample.txt"
    return Run(
        name,
        flatten({group: keys for group, keys in content.items() if isinstance(keys, dict) and group != "run"}),
        content["run"],
        series,
        {key.removeprefix("time_"): float(spent or 0) for key, spent in last.items() if key.startswith("time_")},
        sample.read_text(encoding="utf-8", errors="replace") if sample.is_file() else None,
    )


def _read_metrics(path: Path) -> tuple[dict[str, Series], Record]:
    """Lines with the same fields share one packed table, which keeps a million steps small and quick."""
    tables: dict[tuple[str, ...], array.array] = collections.defaultdict(lambda: array.array("d"))
    last: Record = {}
    unreadable = []
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            record = parse_record(line.removeprefix(codecs.BOM_UTF8) + b"\n")
            values = [math.nan if value is None else value for value in record.values()]
            try:
                row = array.array("d", values)
            except (TypeError, OverflowError):
                record = {}
            if record:
                tables[tuple(record)].extend(row)
                last = record
            elif line.strip() and line.endswith(b"\n"):  # with no line end, it is still being written
                unreadable.append(number)
    if unreadable and not tables:
        raise UserError(f"{path} has no line of metrics. It must be JSON Lines in UTF-8, as the run wrote it.")
    if unreadable:
        logger.warning(
            "%s: left out %d lines that are not metrics, from line %d.", path, len(unreadable), unreadable[0]
        )
    pieces = collections.defaultdict(list)
    for fields, packed in tables.items():
        table = np.frombuffer(packed).reshape(-1, len(fields))
        for index, field in enumerate(fields):
            if field != "step" and not field.startswith("time_"):
                pieces[field].append((table[:, fields.index("step")], table[:, index]))
    return {field: _in_order(parts) for field, parts in pieces.items()}, last


def _in_order(parts: list[tuple[np.ndarray, np.ndarray]]) -> Series:
    steps, values = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(steps, kind="stable")
    return Series(steps[order], values[order])
