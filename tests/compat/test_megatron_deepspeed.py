"""DeepSpeed's JSON file beside Megatron's flags."""

import json
import math

import pytest

from jaxgpt.cli import main
from jaxgpt.errors import UserError
from jaxgpt.optim.batch_sizes import BatchSizes
from jaxgpt.optim.schedule import make_schedule
from tests.compat.test_megatron_flags import assert_has, job_of

LINEAR = {"warmup_type": "linear", "warmup_num_steps": 10}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adam(kind="Adam", **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def deepspeed_job(tmp_path, content, line=""):
    (tmp_path / "ds.json").write_text(json.dumps(content), "utf-16")
    return job_of(f"--deepspeed --deepspeed_config ds.json {line}")


@pytest.mark.parametrize(
    ("content", "line", "expected", "overruled"),
    [
        ({"train_batch_size": 32}, "--global-batch-size 16", {"train.global_batch_size": 32}, "--global-batch-size"),
        ({"train_micro_batch_size_per_gpu": 3}, "", {"train.global_batch_size": 24}, None),
        (
            {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3},
            "--global-batch-size 16",
            {"train.global_batch_size": 48, "train.accumulation_steps": 3},
            "--global-batch-size",
        ),
        (
            {"train_batch_size": 32, "gradient_accumulation_steps": 2},
            "--micro-batch-size 1",
            {"train.micro_batch_size": None},
            "--micro-batch-size",
        ),
        ({"train_batch_size": "auto"}, "--global-batch-size 16", {"train.global_batch_size": 16}, None),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 4}}, "", {"parallel.zero_group": 4}, None),
        ({"zero_optimization": {"stage": 2, "mics_shard_size": 4}}, "", {"parallel.zero_group": None}, None),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": -1}}, "", {"parallel.zero_group": None}, None),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 4}}, "", {"parallel.zero_group": None}, None),
        ({"steps_per_print": 2000}, "--log-interval 7", {"train.log_interval": 7}, None),
        ({"fp16": {"enabled": True}}, "--loss-scale 12", {"optimizer.loss_scale": None}, "--loss-scale"),
        ({}, "--fp16 --initial-loss-scale 8", {"optimizer.initial_loss_scale": 65536}, "--initial-loss-scale"),
        (
            {"fp16": {"loss_scale": "auto"}},
            "--fp16 --loss-scale 8",
            {"optimizer.loss_scale": 8},
            None,
        ),
        ({}, "--fp16 --config.optimizer.loss_scale=8", {"optimizer.loss_scale": 8}, None),
        ({"wall_clock_breakdown": True}, "", {"log.time_breakdown": True, "parallel.zero": 0}, None),
        ({"zero_optimization": {"stage": 3}}, "--zero-stage 1", {"parallel.zero": 3}, "--zero-stage"),
        ({"gradient_clipping": 0.5}, "", {"optimizer.clip_grad": 0.5}, None),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": False}}, "--fp16", {"train.precision": "bf16"}, "--fp16"),
        ({"fp16": {"enabled": False}}, "--fp16", {"train.precision": "fp32"}, "--fp16"),
        ({"fp16": {"enabled": False, "hysteresis": 5}}, "--bf16", {"optimizer.hysteresis": 2}, None),
        ({"fp16": {"enabled": True}}, "", {"train.precision": "fp16", "optimizer.initial_loss_scale": 65536}, None),
        ({"fp16": {"enabled": True, "loss_scale": 8}}, "", {"optimizer.loss_scale": 8}, None),
        ({"fp16": {"loss_scale": 0}}, "--fp16 --loss-scale 12", {"optimizer.loss_scale": None}, "--loss-scale"),
        (
            {"fp16": {"initial_scale_power": 5, "loss_scale_window": 9, "hysteresis": 3, "min_loss_scale": 4}},
            "--fp16",
            {
                "optimizer.initial_loss_scale": 32,
                "optimizer.loss_scale_window": 9,
                "optimizer.hysteresis": 3,
                "optimizer.min_loss_scale": 4,
            },
            None,
        ),
    ],
)
def test_deepspeeds_file_wins_and_says_so(tmp_path, content, line, expected, overruled):
    job = deepspeed_job(tmp_path, content, f"--save out {line}")
    assert_has(job.config, expected)
    assert [warning.split(":")[0] for warning in job.warnings] == [f"ds.json wins over {overruled}"] * bool(overruled)


@pytest.mark.parametrize(
    ("params", "line", "expected"),
    [
        ({"lr": 0.5}, "", {"lr": 0.5, "groups": None, "muon_momentum": 0.95, "beta2": 0.95, "weight_decay": 0}),
        ({}, "--lr 0.5", {"groups": None, "muon_nesterov": True, "muon_coefficients": "simple", "muon_scale": 1}),
        ({"muon_lr": 2, "lr": 0.5}, "", {"lr": 0.5, "groups": "matrix: lr_scale=4.0"}),
        ({"adam_lr": 0.5, "lr": 1}, "", {"lr": 0.5, "groups": "matrix: lr_scale=2.0"}),
        ({"adam_lr": 0.01}, "", {"lr": 0.01, "groups": "matrix: lr_scale=2.0", "muon_scale_mode": "shape_scaling"}),
        ({"adam_lr": 0.5, "momentum": 0.8}, "--lr 4", {"groups": "matrix: lr_scale=8.0", "muon_momentum": 0.8}),
    ],
)
def test_deepspeeds_muon_has_deepspeeds_defaults(tmp_path, params, line, expected):
    job = deepspeed_job(tmp_path, adam("Muon", **params), line)
    assert_has(vars(job.config.optimizer), expected | {"name": "muon"})
    assert any("a fused matrix whole" in warning for warning in job.warnings)
    assert not any("ds.json wins over" in warning and "--lr" not in warning for warning in job.warnings)


def test_the_files_adam_wins_over_muon(tmp_path):
    job = deepspeed_job(tmp_path, adam(), "--optimizer muon --muon-no-split-qkv")
    assert job.config.optimizer.name == "adamw"
    assert any("ds.json wins over --optimizer" in warning for warning in job.warnings)


def test_deepspeed_keys_with_no_effect_are_listed(tmp_path):
    content = {"prescale_gradients": True, "zero_optimization": {"overlap_comm": True}, "amp": {"enabled": False}}
    content["data_efficiency"] = {"enabled": True, "seed": 1, "data_sampling": {"enabled": False}}
    content["compression_training"] = {"row_pruning": {"shared_parameters": {"enabled": False}, "different_groups": {}}}
    listing = deepspeed_job(tmp_path, content | {"fp16": {"consecutive_hysteresis": False}}).notes[1]
    names = ("prescale_gradients", "zero_optimization.overlap_comm", "amp", "fp16.consecutive_hysteresis")
    assert all(name in listing for name in names)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train_batchsize": 8}, "Did you mean train_batch_size"),
        ({"train_batch_size": 1.5}, "train_batch_size must be a whole number"),
        ({"train_batch_size": None}, "train_batch_size must be a whole number"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning asks for curriculum"),
        (adam("Lamb") | scheduler("OneCycle"), "'Lamb' asks for.*\n.*'OneCycle' asks for"),
        (adam(adam_w_mode=False, weight_decay=0.1), "adam_w_mode: false asks for"),
        (adam(amsgrad=True, bias_correction=False), "bias_correction: false asks for.*\n.*amsgrad: true asks for"),
        (adam("Muon", nesterov=False), "'nesterov' is unknown"),
        (adam("Muon", lr=1, adam_lr=0), "Raise adam_lr"),
        (adam("Muon", lr=1, muon_lr=2) | scheduler("WarmupLR", **LINEAR), "one rate for all parameters"),
        (adam(betas=0.9), "betas must be two numbers"),
        (adam(learning_rate=1), "'learning_rate' is unknown"),
        ({"optimizer": "Adam"}, "optimizer must be an object"),
        (scheduler("WarmupLR"), "DeepSpeed's default, asks for a logarithmic warm-up"),
        (scheduler("WarmupDecayLR", **LINEAR), "total_num_steps must be given"),
        (scheduler("WarmupLR", **LINEAR, last_batch_iteration=5), "last_batch_iteration must be"),
        ({"compression_training": {"row_pruning": {"shared_parameters": {"enabled": True}}}}, "asks for compression"),
        ({"zero_optimization": {"stge": 1}}, r"Did you mean stage\?"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights asks for"),
        ({"fp16": True}, "fp16 must be an object"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
    ],
)
def test_a_bad_deepspeed_file_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=f"ds.json: .*{message}"):
        deepspeed_job(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        (adam(lr=0.5, betas=[0.1, 0.2], eps=0.3, weight_decay=0.4), "", (0.5, 0.1, 0.2, 0.3, 0.4)),
        (adam("AdamW"), "", (1e-3, 0.9, 0.999, 1e-8, 0)),
        (adam("adamw", torch_adam=True, adam_w_mode=False), "", (1e-3, 0.9, 0.999, 1e-8, 0.01)),
        (adam(adam_w_mode=False, max_grad_norm=1), "--lr 0.5", (0.5, 0.9, 0.999, 1e-8, 0)),
        (adam(lr="auto", betas="auto", weight_decay="auto"), "--lr 0.5 --adam-beta2 0.2", (0.5, 0.9, 0.2, 1e-8, 0.01)),
        (adam(lr=0.5), "--lr 0.1 --weight-decay 0.4", (0.5, 0.9, 0.999, 1e-8, 0.4)),
    ],
)
def test_the_optimizer_section_is_adamw(tmp_path, content, line, expected):
    found = deepspeed_job(tmp_path, content, line).config.optimizer
    assert (found.lr, found.beta1, found.beta2, found.eps, found.weight_decay) == expected


@pytest.mark.parametrize(
    ("content", "warm_up_from", "peak", "after"),
    [
        (scheduler("WarmupLR", **LINEAR, warmup_min_lr=0.1), 0.1, 0.5, lambda done: 0.5),
        (scheduler("WarmupDecayLR", **LINEAR, total_num_steps=30), 0, 1e-3, lambda done: 1e-3 * (1 - done)),
        (
            scheduler("WarmupDecayLR", **LINEAR, total_num_steps=30, warmup_min_lr=0.1, warmup_max_lr=0.3),
            *(0.1, 0.3, lambda done: 0.3 - 0.2 * done),
        ),
        (
            scheduler("WarmupCosineLR", **LINEAR, total_num_steps=30, warmup_min_ratio=0.2, cos_min_ratio=0.4),
            *(0.1, 0.5, lambda done: 0.2 + 0.15 * (1 + math.cos(math.pi * done))),
        ),
    ],
)
def test_the_scheduler_section_replaces_the_flags_schedule(tmp_path, content, warm_up_from, peak, after):
    line = "--lr 0.9 --min-lr 0.8 --lr-decay-style cosine --lr-warmup-fraction 0.5 --lr-decay-tokens 99"
    job = deepspeed_job(tmp_path, adam(lr=0.5) | content, line)
    schedule = make_schedule(job.config.optimizer, BatchSizes(8), 400, 16)
    expected = [warm_up_from + (peak - warm_up_from) * step / 10 for step in range(10)]
    expected += [after(min(step / 20, 1)) for step in range(30)]
    assert list(schedule.learning_rate([8 * step for step in range(40)])) == pytest.approx(expected, rel=1e-5, abs=1e-9)
    assert "ds.json wins over --lr: optimizer.lr is 0.5, not 0.9." in job.warnings
    assert "--lr-warmup-fraction" in job.notes[1]


def test_auto_leaves_the_schedule_to_the_flags(tmp_path):
    names = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    content = scheduler("WarmupDecayLR", **dict.fromkeys(names, "auto"))
    assert_has(
        deepspeed_job(tmp_path, content, "--lr 0.5").config, {"optimizer.lr": 0.5, "optimizer.decay_iters": None}
    )
    with pytest.raises(UserError, match="a logarithmic warm-up"):
        deepspeed_job(tmp_path, content, "--lr-warmup-fraction 0.1")


def test_print_config_leaves_a_zero_group_unchecked_on_fewer_devices(tmp_path, capsys):
    path = tmp_path / "deepspeed.json"
    path.write_text(json.dumps({"zero_optimization": {"stage": 3, "mics_shard_size": 16}}))
    sizes = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 1"
    assert main(["megatron", *sizes.split(), "--deepspeed", f"--deepspeed_config={path}", "--print-config"]) == 0
    assert "The layout is unchecked" in capsys.readouterr().err
