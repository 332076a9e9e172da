"""Which of a run's settings hold for a later start, and for a branch."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from jaxgpt import default_config
from jaxgpt.config import load_config
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.plan.search.space import space_of
from jaxgpt.run.settings import config_for
from jaxgpt.run.start import find_start
from jaxgpt.run.workdir import describe
from tests.run.runs import column, corpus, flip, largest, saved

ONE_START = {
    "checkpoint.scheduler": "config",
    "checkpoint.resume_from": "parent",
    "checkpoint.load_optimizer": False,
    "data.allow_new_order": True,
    "train.exit_at_iter": 10,
}


@contextlib.contextmanager
def opening(stored):
    with (
        mock.patch("jaxgpt.run.models.open_model", return_value=stored),
        mock.patch("jaxgpt.run.vocabulary.from_model", lambda config, *rest: (config, None)),
    ):
        yield


def test_a_workdirs_own_config_keeps_its_flags(halfway):
    latest = load_config("tiny", {"parallel.strategy": "auto", "parallel.tensor": 1})
    describe(halfway, latest, load_tokenizer("byte"), {})
    config = config_for(halfway, halfway, {"train.samples": 99})
    assert (config.name, config.train.samples, config.train.iters) == ("tiny", 99, None)
    assert space_of(config).tensor == (1,)
    assert "parallel.tensor" not in config_for(halfway, halfway, {"parallel.strategy": "plan.json"}).chosen


def test_a_branch_takes_only_the_one_start_keys_that_it_is_given(halfway, tmp_path, caplog):
    describe(halfway, load_config("tiny", ONE_START), load_tokenizer("byte"), {})
    with caplog.at_level("INFO"):
        assert config_for(tmp_path / "branch", halfway, {}) == load_config("tiny")
    assert all(key in caplog.text for key in ONE_START)
    assert config_for(tmp_path / "branch", halfway, ONE_START) == load_config("tiny", ONE_START)
    copy = shutil.copy(halfway / "config.json", tmp_path / "mine.json")
    assert config_for(tmp_path / "branch", copy, {}).chosen == set(ONE_START)


def test_a_departure_holds_until_a_whole_checkpoint_has_recorded_it(train, halfway, tmp_path):
    def in_force():
        config = find_start(config_for(halfway, halfway, {}), halfway).config
        return config.checkpoint.scheduler, config.data.allow_new_order, config.train.exit_at_iter

    changes = {"train__iters": 40, "train__eval_iters": 0, "data__path": corpus(tmp_path / "new.txt", seed=1)}
    train(halfway, checkpoint__scheduler="config", data__allow_new_order=True, train__exit_at_iter=13, **changes)
    rates, losses = column(halfway, "lr"), column(halfway, "loss")
    assert in_force() == ("check", False, None)
    flip(largest(halfway / "checkpoints" / "13"))  # as good as a crash before the save
    assert in_force() == ("config", True, 13)
    train.again(halfway)
    assert (len(train.rows), column(halfway, "lr"), column(halfway, "loss")) == (24, rates, losses)


def test_a_file_sets_the_context_of_a_model_as_flags_do(tmp_path):
    stored = mock.Mock(branch_point=None, config=load_config("llama_7b", {"model.rotary_base": 5e5}).model)
    settings = {"model": {"seq_length": 8192, "rotary_base": 10000.0}, "checkpoint": {"init_from": "llama"}}
    (tmp_path / "mine.json").write_text(json.dumps(settings))
    edited = default_config("tiny")
    edited.update(settings)
    for source in (edited, tmp_path / "mine.json"):
        with opening(stored):
            model = find_start(load_config(source), None).config.model
        assert (model.seq_length, model.rotary_base, model.num_layers) == (8192, 10000, 32)


def test_another_rope_scaling_does_not_inherit_the_details_of_the_models(tmp_path):
    stored = mock.Mock(branch_point=None, config=load_config("llama3_8b", {"model.rotary_fast_turns": 4}).model)
    tuning = {"checkpoint.init_from": "llama"}
    yarn = {"model.rotary_scaling": "yarn", "model.rotary_original_length": 131072}
    with opening(stored):
        describe(tmp_path, find_start(load_config("tiny", tuning), None).config, load_tokenizer("byte"), {"run": {}})
        for config in load_config("modern_tiny", tuning | yarn), load_config(tmp_path, yarn):
            model = find_start(config, None).config.model
            assert (model.rotary_scaling, model.rotary_turns, model.rotary_base) == ("yarn", (1, 32), 5e5)


def test_unsetting_an_option_of_the_model_counts_as_setting_it():
    stored = mock.Mock(
        branch_point=None,
        config=load_config("llama_7b", {"model.sliding_window": 8, "model.local_rotary_base": 9}).model,
    )

    def without(key):
        return find_start(load_config("tiny", {"checkpoint.init_from": "llama", key: None}), None).config.model

    with opening(stored):
        assert without("model.local_rotary_base").local_rotary_base is None
        assert without("model.ffn_hidden_size").ffn_hidden_size == 11008
        with pytest.raises(UserError, match=r"model.sliding_window=None \(it has 8\)"):
            without("model.sliding_window")


def test_steps_at_a_rate_of_zero_are_warned_of(train, tmp_path, capsys):
    settings = {"optimizer__min_lr": 0, "train__eval_iters": 0}
    train(tmp_path, train__iters=2, **settings)
    assert "The rate is 0" not in capsys.readouterr().err
    train(tmp_path, train__iters=4, **settings)
    assert "The rate is 0 after step 2, so the steps from there to 4" in capsys.readouterr().err
    assert column(tmp_path, "lr")[2:] == [0, 0]


@pytest.mark.parametrize("own_rate", [{}, {"optimizer__lr": 2e-3}])
def test_fine_tuning_at_a_presets_rate_is_warned_of(train, unbroken, tmp_path, capsys, own_rate):
    train(tmp_path, checkpoint__init_from=unbroken.workdir, train__exit_at_iter=1, checkpoint__save=False, **own_rate)
    assert ("0.002, comes from the config tiny" in capsys.readouterr().err) == (not own_rate)


def test_the_workdir_alone_takes_up_a_first_start_that_ended_early(train, tmp_path):
    train(tmp_path / "run", data__path=tmp_path / "late.txt", train__exit_at_iter=1, status=1)
    shutil.copy(train.text, tmp_path / "late.txt")
    assert saved(train.again(tmp_path / "run")) == ["1"]
    assert not (tmp_path / "run" / "config.superseded.jsonl").exists()


def test_spent_keys_stay_spent_when_the_checkpoints_are_archived(train, halfway, tmp_path, capsys):
    once = {"checkpoint__resume_from": halfway, "checkpoint__load_optimizer": False, "train__exit_at_iter": 11}
    run = train(tmp_path / "run", **once)
    assert "set optimizer.decay_iters=10" in capsys.readouterr().err
    archive = (run / "checkpoints").rename(tmp_path / "archive")
    start = find_start(config_for(run, run, {"checkpoint.resume_from": archive / "11"}), run)
    assert start.with_optimizer and start.config.train.exit_at_iter is None


def test_a_branch_of_a_fine_tuning_run_keeps_its_context(tmp_path):
    stored = mock.Mock(branch_point=None, config=load_config("llama_7b", {"model.rotary_base": 5e5}).model)
    flags = {"checkpoint.init_from": "llama", "model.seq_length": 8192, "model.rotary_base": 1e4, "optimizer.lr": 1e-5}
    with opening(stored):
        first = find_start(load_config("tiny", flags), None).config
        describe(tmp_path, first, load_tokenizer("byte"), {"run": {}})
        for source in (tmp_path, shutil.copy(tmp_path / "config.json", tmp_path / "copy.json")):
            branch = find_start(config_for(tmp_path / "branch", source, {}), None).config
            assert branch == first and "optimizer.lr" in branch.chosen
        assert config_for(tmp_path / "branch", tmp_path, {"checkpoint.init_from": "x"}).chosen == {
            "checkpoint.init_from"
        }


def test_a_run_that_began_without_its_files_settings_goes_on_without_them(tmp_path, caplog):
    """As version 0.1.0 began one, beside checkpoint.init_from."""
    run = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "run")
    dropped = {"model": {"seq_length": 512, "num_layers": 7, "qk_norm": "head"}, "checkpoint": {"init_from": "gone"}}
    (tmp_path / "mine.json").write_text(json.dumps(dropped))
    assert (
        find_start(load_config(tmp_path / "mine.json"), run).config.model.num_layers
        == load_config(run).model.num_layers
    )
    assert "model.num_layers=7 has no effect" in caplog.text and "model.seq_length=512 has no effect" in caplog.text
    assert "model.qk_norm=head has no effect: the run began with none" in caplog.text
