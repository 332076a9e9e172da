import json

import pytest

from jaxgpt.config import load_config
from jaxgpt.model.unrolling import choose_unrolling
from tests.conftest import ROOT
from tests.layouts import make_trainer
from tests.support import dotted, small_config


@pytest.mark.parametrize(
    ("preset", "settings", "stages", "is_gpu", "unrolled"),
    [
        ("llama_7b", {}, 1, True, True),
        ("llama_7b", {}, 1, False, False),
        ("llama_7b", {}, 2, True, False),
        ("llama_7b", {"compiler__unroll_layers": False}, 1, True, False),
        ("gpt2_124m", {}, 1, False, True),
        ("gpt2_124m", {"parallel__recompute": "full"}, 1, False, False),
        ("gpt2_124m", {"parallel__recompute": "full"}, 1, True, True),
        ("gpt_52b", {}, 1, True, False),
        ("gpt_52b", {"compiler__unroll_layers": True}, 2, True, True),
        ("tiny", {}, 1, True, False),
    ],
)
def test_it_follows_depth_and_layout_unless_the_user_has_chosen(preset, settings, stages, is_gpu, unrolled):
    assert choose_unrolling(load_config(preset, dotted(settings)), stages, 2, is_gpu).is_on == unrolled


@pytest.mark.parametrize(
    ("asked", "pool", "scanned_peak", "unrolled"),
    [(None, 100, 90, False), (None, 100, 110, True), (None, 200, 90, True), (True, 100, 90, True)],
)
def test_a_step_that_leaves_too_little_memory_is_scanned_if_that_helps(
    asked, pool, scanned_peak, unrolled, monkeypatch
):
    def peak(compiled):
        return 99 if "/layer_1/" in compiled.as_text() else scanned_peak

    monkeypatch.setattr("jaxgpt.model.unrolling._LEAST_VALUES", 0)
    monkeypatch.setattr("jaxgpt.train.step_memory.pool_bytes", lambda device: pool)
    monkeypatch.setattr("jaxgpt.train.step_memory.compiled_peak_bytes", peak)
    trainer = make_trainer(small_config(compiler__unroll_layers=asked))
    assert (peak(trainer.compile_step()) == 99) == trainer.unrolling.is_on == unrolled


def test_a_released_runs_defaults_are_not_taken_for_its_users_choice(tmp_path):
    content = json.loads((ROOT / "tests/run/format1/config.json").read_text())
    assert (content["compiler"]["unroll_layers"], content["compiler"]["packed_documents"]) == (False, 32)
    for flags, expected in ([], None), (["compiler.unroll_layers"], False):
        (tmp_path / "config.json").write_text(json.dumps(content | {"flags": flags}))
        compiler = load_config(tmp_path).compiler
        assert (compiler.unroll_layers, compiler.packed_documents) == (expected, None)
