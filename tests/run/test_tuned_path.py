"""The main job through the program that an H100 would run, with stand-ins. It shows nothing about a GPU."""

import importlib
import json

import pytest

from jaxgpt.cli import main
from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.explain.inspection import inspect_step
from jaxgpt.train.strategy import strategy_from_config
from tests.conftest import ROOT
from tests.kernels.stand_ins import HOPPER, stand_in_for_gpu

SMALLER = {"model.hidden_size": 64, "model.seq_length": 128, "train.global_batch_size": 16, "train.micro_batch_size": 1}


@pytest.fixture
def training(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_training")


@pytest.fixture
def settings(training):
    return training.SETTINGS | SMALLER | {"compiler.unroll_layers": True}


@pytest.mark.long
def test_shakespeare_trains_saves_and_resumes_to_the_loss_of_the_plain_path(
    training, settings, shared, tmp_path, monkeypatch
):
    # A text file has no end tokens, so half of the samples come from its speeches, where the masks have work to do.
    text, speeches = shared / "text" / "tinyshakespeare.txt", tmp_path / "speeches.jsonl"
    speeches.write_text("".join(json.dumps({"text": each}) + "\n" for each in text.read_text().split("\n\n")))
    words = ["preprocess", f"--input={speeches}", f"--output-prefix={tmp_path}/speeches", "--tokenizer=byte"]
    assert main([*words, "--append-eod", "--workers=1"]) == 0
    stand_in_for_gpu(monkeypatch.setattr)
    data = {"data.path": f"1 {text} 1 {tmp_path}/speeches_text_document"}
    row = training.compare(tmp_path, settings | data, HOPPER)
    assert row.passed and row.text.startswith("flash attention, resumed at step 10"), row.text


@pytest.mark.h100
@pytest.mark.long
def test_the_same_step_compiles_for_an_h100(settings):
    config = load_config("tiny", settings)
    step = inspect_step(config, strategy_from_config(config, 1), Target.parse("h100"))
    kernels = [matmul.kind for matmul in step.program.matmuls if matmul.kind != "dense"]
    assert kernels == ["flash_forward"] * 2 + ["flash_backward"] * 4
