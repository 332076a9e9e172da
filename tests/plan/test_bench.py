import json
import math
import time

import pytest

from jaxgpt.cli import main
from jaxgpt.plan import timing
from tests.support import small_flags

FLAGS = small_flags(model__num_layers=1, model__bias=False, data__path="nowhere")


@pytest.mark.smoke
def test_the_figures_follow_from_the_time_taken(capsys, monkeypatch):
    monkeypatch.setattr(timing, "peak_flops", lambda kind, precision: 1e12)
    start = time.perf_counter()
    assert main(["bench", "train", *FLAGS, "--steps=5", "--json"]) == 0
    elapsed = time.perf_counter() - start
    result = json.loads(capsys.readouterr().out)
    each = result["each_step_seconds"]
    assert len(each) == 5
    assert min(each) > sum(each) / 1000  # no step's time is given to its neighbour
    assert 0 < sum(each) < elapsed - result["compile_seconds"]
    assert result["tokens_per_second"] == pytest.approx(5 * 8 * 16 / sum(each))
    flops_per_token = 6 * (12 * 32**2 + 32 * 257) + 12 * 16 * 32
    assert result["tflops_per_device"] == pytest.approx(result["tokens_per_second"] * flops_per_token / 8 / 1e12)
    assert result["mfu"] == pytest.approx(result["tflops_per_device"])
    assert result["peak_memory_bytes"] > result["compiled_peak_bytes"] > 0
    assert result["loss"] == pytest.approx(math.log(257), abs=0.2)


def test_a_short_time_still_gets_three_steps(capsys):
    assert main(["bench", "train", *FLAGS, "--seconds=1e-9"]) == 0
    text = capsys.readouterr().out
    assert "the mean of 3 " in text
    assert "no peak figure" in text


@pytest.mark.parametrize("words", [["--steps=0"], ["--seconds=nan"], ["--warmup=-1"], ["--steps=2", "--seconds=3"]])
def test_lengths_that_make_no_sense_are_refused(words, capsys):
    assert main(["bench", "train", *words]) == 1
    assert words[0].partition("=")[0] in capsys.readouterr().err
