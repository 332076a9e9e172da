"""The manual's errors on published runs are those of today's cost model."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_the_manual_has_the_benchmarks_errors():
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "plan_published.py"))
    manual = (ROOT / "docs" / "planning.md").read_text().replace("*", "")
    for run in benchmark["RUNS"]:
        stated = re.search(rf"\| {run.tokens_per_second:,} \| (\S+)% \| (\S+)% \|", manual).groups()
        errors = [100 * (benchmark["price"](run, as_run)[0] / run.tokens_per_second - 1) for as_run in (False, True)]
        assert errors == pytest.approx(list(map(float, stated)), abs=0.6), run
        assert abs(errors[1]) < 20 or run.source == "torchtitan" or "175B" in run.model  # the manual explains those
