"""Finding the runs that others began from. A folder counts as a parent only if it still holds that run."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from jaxgpt.data.order import first_change, phases_of
from jaxgpt.errors import UserError
from jaxgpt.telemetry.records import parse_record
from jaxgpt.telemetry.report.run import Run, name_runs, read_run

logger = logging.getLogger(__name__)

_SHAPE = ("model.num_layers", "model.hidden_size", "model.vocab_size")


def with_ancestors(given: Sequence[Run]) -> list[Run]:
    """The runs, linked to their parents, and each after its own."""
    known = {run.workdir: run for run in given}
    ordered: dict[Path, Run] = {}
    for first in given:
        line: list[Run] = []
        run: Run | None = first
        while run is not None and run.workdir not in ordered:
            line.append(run)
            _find_parent(run, known, {descendant.workdir for descendant in line})
            run = run.parent
        ordered |= {run.workdir: run for run in reversed(line)}
    return name_runs(list(ordered.values()))


def _find_parent(child: Run, known: dict[Path, Run], descendants: set[Path]) -> None:
    if (origin := child.origin).get("step") is None:  # it began from a seed, or from a model that is no run
        return
    fault = "is gone"
    for place in filter(None, (origin.get("relative"), origin["workdir"])):
        folder = Path(os.path.realpath(child.workdir / place))
        try:
            run = known.get(folder) or read_run(folder)
        except (UserError, OSError):
            fault = "can't be read as a run" if os.path.lexists(folder) else fault
            continue
        if folder not in descendants and _is_parent(run, child):
            child.parent = known[folder] = run
            return
        fault = "now holds another run"
    child.lost_parent = f"{origin['workdir']}, which {fault}"
    logger.warning("%s began from %s. The report goes back no further.", child.workdir, child.lost_parent)


def _is_parent(run: Run, child: Run) -> bool:
    """Whether all that the child knows of its parent is true of this run."""
    step = child.origin["step"]
    if not run.start[0] <= step <= run.step + run.settings["train.log_interval"]:
        return False
    if any(run.settings[key] != child.settings[key] for key in _SHAPE):
        return False
    if run.value_at("consumed_tokens", step) not in (None, child.origin["consumed_tokens"]):
        return False
    line = parse_record(child.origin.get("metrics_line", "").encode())
    if any(run.value_at(name, line["step"]) != line[name] for name in ("loss", "valid_loss") if line.get(name)):
        return False
    # A child that has gone on in its parent's data has kept that order's first phase.
    return not child.start[0] or not first_change(*(phases_of(each.facts["data_order"])[0] for each in (run, child)))
