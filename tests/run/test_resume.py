"""Going on from a checkpoint: exactly, elastically, or not at all."""

import gc
import itertools
import json
import os
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import pytest

from jaxgpt.cli import main
from jaxgpt.config import load_config
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.data.usage import source_usage
from jaxgpt.run.start import find_start
from tests.run.runs import (
    arrays,
    assert_same_state,
    column,
    corpus,
    open_run_data,
    records,
    rewound,
    saved,
    snapshot,
    untimed,
)


@pytest.mark.smoke
def test_a_run_in_three_parts_has_the_same_bits(train, unbroken, tmp_path):
    for step in (7, 13, None):
        train(tmp_path, train__exit_at_iter=step)
    assert source_usage(open_run_data(load_config(tmp_path / "config.json")).order, 160)[0].epochs > 1.2
    assert saved(tmp_path) == ["5", "7", "10", "13", "15", "20"]
    assert untimed(tmp_path) == untimed(unbroken.workdir)
    assert_same_state(tmp_path, unbroken.workdir)
    times = column(tmp_path, "time_step")
    assert times == sorted(times)


def test_the_workdir_alone_resumes_with_its_own_settings(train, unbroken, tmp_path, capsys):
    train(tmp_path, train__exit_at_iter=7)
    assert f"This is a new run, in {tmp_path}." in capsys.readouterr().err
    with train.sharing_trainers():
        assert main(["train", f"--workdir={tmp_path}"]) == 0
    assert "new run" not in capsys.readouterr().err
    assert untimed(tmp_path) == untimed(unbroken.workdir)
    assert_same_state(tmp_path, unbroken.workdir)


def test_a_workdir_as_the_config_needs_a_workdir(halfway, capsys):
    assert main(["train", f"--config={halfway}"]) == 1
    assert f"Add --workdir={halfway} to resume" in capsys.readouterr().err


def test_the_folder_of_checkpoints_is_no_workdir(train, halfway, capsys):
    train(halfway / "checkpoints", status=1)
    assert f"To resume that run, give {halfway}." in capsys.readouterr().err
    assert saved(halfway) == ["5", "10"]


def test_after_a_crash_each_step_is_logged_once(train, unbroken, halfway):
    with (halfway / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "lo')
    train(halfway)
    assert untimed(halfway) == untimed(unbroken.workdir)


def test_a_finished_run_is_left_as_it_is(train, unbroken, tmp_path, capsys):
    workdir = rewound(unbroken.workdir, tmp_path / "run", 20)
    for settings in ({}, {"train__iters": 12}, {"train__iters": 30, "train__exit_at_iter": 20}):
        train(workdir, **settings)
        assert "already" in capsys.readouterr().err
        assert not train.rows
    assert records(workdir, "step") == records(unbroken.workdir, "step")


@pytest.mark.parametrize(("during", "count", "step"), [("step", 8, 8), ("evaluate", 3, 10), ("evaluate", 9, 20)])
def test_a_signal_saves_and_the_resume_is_exact(train, unbroken, tmp_path, capsys, during, count, step):
    calls = itertools.count(1)

    def hook(kind, state):
        if kind == during and next(calls) == count:
            os.kill(os.getpid(), signal.SIGTERM)

    train(tmp_path, hook=hook)
    assert f"Stopped at step {step}: SIGTERM" in capsys.readouterr().err
    assert saved(tmp_path)[-1] == str(step)
    assert "loss" in records(tmp_path, "step")[-1], "an evaluation that was cut short must not be recorded"
    train(tmp_path)
    assert untimed(tmp_path) == untimed(unbroken.workdir)
    assert_same_state(tmp_path, unbroken.workdir)


def test_the_time_limit_saves_and_stops(train, tmp_path):
    assert saved(train(tmp_path, train__exit_after_minutes=1e-6)) == ["1"]


def test_a_chain_of_layouts_follows_the_unbroken_run(train, unbroken, halfway):
    layouts = [
        (12, 8, {"parallel__pipeline": 2, "parallel__tensor": 2, "parallel__zero": 1, "parallel__sequence": True}),
        (14, 4, {"parallel__zero": 3, "train__micro_batch_size": 1}),
        (20, 8, {}),
    ]
    rows, devices = [], jax.devices()
    for step, count, layout in layouts:
        with (
            mock.patch("jax.device_count", return_value=count),
            mock.patch("jax.devices", return_value=devices[:count]),
        ):
            train(halfway, train__exit_at_iter=step, **layout)
        assert train.trainer.mesh.size == count
        rows += train.rows
    assert rows == unbroken.rows[80:]
    np.testing.assert_allclose(column(halfway, "loss"), column(unbroken.workdir, "loss"), rtol=1e-5)
    for ours, theirs in zip(arrays(halfway, "optimizer"), arrays(unbroken.workdir, "optimizer"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max() + 1e-8)


@pytest.mark.long
def test_other_context_degrees_and_zero_groups_train_and_evaluate_as_the_unbroken_run(train, unbroken, halfway):
    def context(degree, method, **more):
        return {"parallel__context": degree, "parallel__context_method": method} | more

    chain = {
        12: context(4, "ring", parallel__zero=3, parallel__zero_group=2),
        14: context(2, "all_to_all", parallel__tensor=2, parallel__zero=1, parallel__zero_group=4),
        16: context(2, "ring", parallel__pipeline=2, parallel__zero=2),
        18: {},
        20: context(8, "ring", parallel__zero=3, parallel__zero_group=4),
    }
    rows = []
    for step, layout in chain.items():
        train(halfway, train__exit_at_iter=step if step < 20 else None, **layout)
        assert train.trainer.strategy.context == layout.get("parallel__context", 1)
        rows += train.rows
    assert rows == unbroken.rows[80:]
    for name in ("loss", "grad_norm", "valid_loss", "test_loss"):
        assert column(halfway, name) == pytest.approx(column(unbroken.workdir, name), rel=1e-5) != []


def test_another_batch_size_keeps_the_samples_and_the_schedule(train, unbroken, halfway, capsys):
    train(halfway, train__global_batch_size=16, train__iters=15, train__eval_iters=0)
    assert train.rows == unbroken.rows[80:]
    assert column(halfway, "lr")[10:] == column(unbroken.workdir, "lr")[10::2]
    assert "The schedule stays as the run first set it" in capsys.readouterr().err


def test_lengths_in_steps_take_those_steps_after_a_change_of_batch(train, halfway):
    lengths = {"optimizer__warmup_iters": 4, "optimizer__decay_iters": 16, "optimizer__wsd_decay_iters": 4}
    shape = {"optimizer__decay_style": "WSD", "optimizer__wsd_decay_style": "linear", "checkpoint__scheduler": "config"}
    for step in (14, 17):
        train(halfway, train__global_batch_size=32, train__eval_iters=0, train__exit_at_iter=step, **lengths, **shape)
    assert column(halfway, "lr")[10:] == pytest.approx([2e-3] * 3 + [1.55e-3, 1.1e-3, 6.5e-4, 2e-4])


def test_a_longer_run_keeps_its_order_and_its_schedule(train, unbroken, halfway, capsys):
    train(halfway, train__iters=32)
    assert train.rows[:80] == unbroken.rows[80:]
    assert column(halfway, "loss")[:20] == column(unbroken.workdir, "loss")
    assert column(halfway, "lr")[20:] == pytest.approx([2e-4] * 12)
    assert (
        "To stretch the decay over the new length, add --config.checkpoint.scheduler=config" in capsys.readouterr().err
    )


def test_changed_scheduler_settings_need_a_winner(train, unbroken, halfway, capsys):
    changes = {"optimizer__lr": 1e-2, "optimizer__decay_style": "linear", "train__iters": 40, "train__eval_iters": 0}
    before = snapshot(halfway)
    train(halfway, status=1, **changes)
    assert "optimizer.lr=0.01 (was 0.002)" in capsys.readouterr().err
    assert snapshot(halfway) == before

    train(halfway, checkpoint__scheduler="checkpoint", train__exit_at_iter=12, **changes)
    assert column(halfway, "lr") == column(unbroken.workdir, "lr")[:12]
    assert json.loads((halfway / "config.json").read_text())["optimizer"]["lr"] == 2e-3
    train(halfway, status=1, **changes)

    train(halfway, checkpoint__scheduler="config", train__exit_at_iter=14, **changes)
    train(halfway, train__exit_at_iter=16, **changes)  # the override is now the checkpoint's own
    assert column(halfway, "lr")[12:] == pytest.approx([1e-2 - 9e-3 * (done - 2) / 38 for done in range(12, 16)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__num_layers": 3}, "model.num_layers is 3 here and 2 there"),
        ({"model__activation": "gelu"}, "model.activation is gelu here and gelu_tanh there"),
        ({"train__seed": 1}, "train.seed was 1234"),
        ({"data__tokenizer": "256", "data__tokenizer_type": "null"}, "is not the tokenizer that"),
    ],
)
def test_what_would_be_another_run_is_refused(train, halfway, capsys, settings, message):
    before = snapshot(halfway)
    train(halfway, status=1, **settings)
    assert message in capsys.readouterr().err
    assert snapshot(halfway) == before


def test_other_blend_weights_are_refused(train, tmp_path, capsys):
    other = corpus(tmp_path / "other.txt", seed=1)
    train(tmp_path / "run", data__path=f"1 {train.text} 1 {other}", train__exit_at_iter=2)
    train(tmp_path / "run", data__path=f"3 {train.text} 1 {other}", status=1)
    assert "blend weights were 0.5 0.5" in capsys.readouterr().err


def test_a_moved_run_goes_on_with_moved_data(train, unbroken, halfway, tmp_path):
    moved = halfway.rename(tmp_path / "another place")
    train(moved, data__path=shutil.copy(train.text, tmp_path / "renamed.txt"), data__cache_dir=tmp_path / "cache")
    assert_same_state(moved, unbroken.workdir)


def test_skipped_samples_are_stepped_over_across_restarts(train, unbroken, halfway):
    rows = []
    for step in (11, 12, 15):
        train(halfway, train__skip_samples="83-90,95-111", train__exit_at_iter=step)
        rows += train.rows
    assert rows == unbroken.rows[80:83] + unbroken.rows[90:95] + unbroken.rows[111:143]
    assert column(halfway, "consumed_samples")[10:] == [95, 119, 127, 135, 143]


def test_resume_from_applies_only_until_the_workdir_has_a_checkpoint(train, unbroken, tmp_path):
    source = unbroken.workdir / "checkpoints" / "10"
    train(tmp_path, checkpoint__save=False, train__exit_at_iter=1)  # another run's lines must not stay
    train(tmp_path, checkpoint__resume_from=source, train__exit_at_iter=13)
    train(tmp_path, checkpoint__resume_from=source, checkpoint__load_optimizer=False)
    assert train.rows == unbroken.rows[104:]
    assert column(tmp_path, "loss") == column(unbroken.workdir, "loss")[10:]
    assert_same_state(tmp_path, unbroken.workdir)


def test_without_the_optimizer_the_schedule_starts_again(train, unbroken, halfway, tmp_path):
    workdir = train(tmp_path / "run", checkpoint__resume_from=halfway, checkpoint__load_optimizer=False)
    assert train.rows == unbroken.rows[80:]
    assert column(workdir, "loss")[0] == column(unbroken.workdir, "loss")[10]
    assert column(workdir, "lr") == column(unbroken.workdir, "lr")[:10]


def test_fine_tuning_starts_from_the_weights_alone(train, unbroken, tmp_path):
    # The preset's own shape, 4 layers of 128, gives way.
    flags = [flag for flag in train.flags() if "model." not in flag or "dropout" in flag]
    flags += [f"--workdir={tmp_path}", f"--config.checkpoint.init_from={unbroken.workdir}"]
    for step in (1, 3):
        with train.sharing_trainers():
            assert (
                main(["train", *flags, "--config.checkpoint.save_initial", f"--config.train.exit_at_iter={step}"]) == 0
            )
    assert column(tmp_path, "lr") == column(unbroken.workdir, "lr")[:3]
    assert train.rows == unbroken.rows[8:24]
    initial = tmp_path / "checkpoints" / "0"
    for ours, theirs in zip(arrays(initial, "params"), arrays(unbroken.workdir, "params"), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert not any(leaf.any() for leaf in arrays(initial, "optimizer") if leaf.size > 2)


def test_fine_tuning_may_change_dropout_and_shorten_the_sequence(unbroken):
    flags = {"checkpoint.init_from": unbroken.workdir, "model.seq_length": 8, "model.attention_dropout": 0.3}
    model = find_start(load_config("llama_7b", flags | {"model.num_layers": 2}), None).config.model
    assert (model.seq_length, model.attention_dropout, model.hidden_dropout) == (8, 0.3, 0)
    assert (model.max_position_embeddings, model.vocab_size, model.ffn_hidden_size, model.bias) == (16, 257, 128, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__hidden_size": 64}, "model.hidden_size=64 (it has 32)"),
        ({"model__seq_length": 32}, "model.seq_length=32 (its context is 16)"),
        ({"data__tokenizer": "256", "data__tokenizer_type": "null"}, "is not the tokenizer that"),
    ],
)
def test_flags_that_contradict_the_model_are_refused(train, unbroken, tmp_path, capsys, settings, message):
    train(tmp_path, checkpoint__init_from=unbroken.workdir, status=1, **settings)
    assert message in capsys.readouterr().err


def test_fine_tuning_may_lengthen_a_rope_context():
    model = load_config("llama_7b").model
    stored = mock.Mock(config=model, tokenizer_source="byte", tokenizer_for_training=lambda: load_tokenizer("byte"))
    stored.branch_point = None
    flags = {"checkpoint.init_from": "llama", "model.seq_length": 8192, "model.rotary_interpolation_factor": 2}
    with mock.patch("jaxgpt.run.models.open_model", return_value=stored):
        longer = find_start(load_config("tiny", flags), None).config.model
    assert (longer.max_position_embeddings, longer.rotary_interpolation_factor, longer.num_layers) == (8192, 2, 32)


def test_a_restart_keeps_its_own_optimizer(halfway):
    flags = {"checkpoint.load_optimizer": False}
    assert find_start(load_config(halfway, flags), halfway).with_optimizer
    assert not find_start(load_config(halfway, flags | {"checkpoint.resume_from": halfway}), halfway).with_optimizer


def test_a_resumed_run_holds_no_more_memory_than_a_fresh_one(train, tmp_path):
    def held_at_first_step(step):
        held = []

        def hook(kind, state):
            if not held:
                gc.collect()
                held.append(sum(array.nbytes for array in jax.live_arrays() if array.dtype == np.float32))

        train(tmp_path, hook=hook, train__exit_at_iter=step)
        return held[0]

    fresh, resumed = held_at_first_step(1), held_at_first_step(2)
    assert fresh >= 3 * sum(weight.nbytes for weight in arrays(tmp_path, "params"))
    assert resumed <= fresh + 100
