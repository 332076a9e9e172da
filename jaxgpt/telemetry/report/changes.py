"""The page's table of what changed and when: each run's branch from its parent, and its later phases."""

from collections.abc import Iterator, Sequence

from jaxgpt.data.order import first_change, phases_of
from jaxgpt.telemetry.report.charts import short_number
from jaxgpt.telemetry.report.markup import label, note, table, text
from jaxgpt.telemetry.report.run import Run

_LISTED_KEYS = 6
_LONGEST_VALUE = 120
# They bear on nothing that a run learns, or change in every branch.
_UNTOLD = ("checkpoint.", "log.", "versions.", "data.allow_new_order", "data.tokenizer", "train.exit_")
# What a phase or a context is about comes first.
_GROUPS = ("data.", "model.", "optimizer.", "train.", "")


def changes(runs: Sequence[Run]) -> str:
    rows = [(label(runs, run), cells) for run in runs for cells in (*_branch(runs, run), *_phases(run))]
    caveat = "A branch's settings are compared with its parent's latest." * any(run.parent for run in runs)
    return table(["Began from", "At step", "At tokens", "By", "What changed"], rows) + note(caveat) if rows else ""


def _branch(runs: Sequence[Run], run: Run) -> Iterator[list[str]]:
    if origin := run.origin:
        source = label(runs, run.parent) if run.parent else text(run.lost_parent or origin["workdir"])
        is_run = origin["step"] is not None
        place = [f"{origin['step']:,.0f}", short_number(origin["consumed_tokens"])] if is_run else ["", ""]
        how = f"branch {origin['move']}" if "move" in origin else origin["key"]
        yield [source, *place, text(how), _differences(run.parent, run) if run.parent else ""]


def _phases(run: Run) -> Iterator[list[str]]:
    for back, phase in enumerate(run.phases, -len(run.phases)):
        orders = phases_of(run.facts["data_order"])
        change = first_change(orders[back - 1], orders[back]) if len(orders) > -back else None
        yield ["", f"{phase['step']:,.0f}", short_number(phase["consumed_tokens"]), "a new phase", text(change or "")]


def _differences(parent: Run, child: Run) -> str:
    def shown(value: object) -> str:
        words = "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
        return words if len(words) <= _LONGEST_VALUE else f"{words[:_LONGEST_VALUE]}…"

    was, now = parent.settings, child.settings
    keys = [key for key in now if was.get(key, now[key]) != now[key] and not key.startswith(_UNTOLD)]
    keys.sort(key=lambda key: (now[key] is None, [*map(key.startswith, _GROUPS)].index(True)))
    lines = [f"{key}: {shown(was[key])} → {shown(now[key])}" for key in keys[:_LISTED_KEYS]]
    lines += [f"and {len(keys) - _LISTED_KEYS} more"] * (len(keys) > _LISTED_KEYS)
    return "<br>".join(map(text, lines))
