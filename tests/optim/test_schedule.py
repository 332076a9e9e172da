import json

import numpy as np
import pytest

from jaxgpt.config import load_config
from jaxgpt.optim.batch_sizes import BatchSizes
from jaxgpt.optim.schedule import Schedule, make_schedule
from jaxgpt.train.progress import Progress, RemainingSteps
from tests.support import small_config

CLOCK = np.arange(50)


def from_megatron(settings):
    return Schedule(
        lr=settings["max_lr"],
        min_lr=settings["min_lr"],
        warmup_init_lr=settings["init_lr"],
        warmup_samples=settings["lr_warmup_steps"],
        decay_style=settings["lr_decay_style"],
        decay_samples=settings["lr_decay_steps"],
        wsd_decay_samples=settings.get("wsd_decay_steps"),
        wsd_decay_style=settings.get("lr_wsd_decay_style", "exponential"),
        start_weight_decay=settings["start_wd"],
        end_weight_decay=settings["end_wd"],
        weight_decay_style=settings["wd_incr_style"],
        weight_decay_samples=settings["wd_incr_steps"],
    )


def assert_matches(settings, rates, decays):
    schedule = from_megatron(settings)
    np.testing.assert_allclose(schedule.learning_rate(CLOCK), rates, rtol=2e-6, atol=1e-10, err_msg=str(settings))
    np.testing.assert_allclose(schedule.weight_decay(CLOCK), decays, rtol=2e-6, atol=1e-8, err_msg=str(settings))


def test_every_reference_schedule(shared):
    cases = json.loads((shared / "megatron" / "schedules.json").read_text())
    assert len(cases) >= 5
    for case in cases:
        assert_matches(case["settings"], case["lr"], case["weight_decay"])


@pytest.mark.peer
def test_random_schedules_against_megatron_core():
    import torch
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    random = np.random.default_rng(0)
    for _ in range(100):
        warmup = int(random.choice([0, 1, 7]))
        end, decay_style = int(random.integers(warmup + 2, 45)), str(random.choice(["constant", "linear", "cosine"]))
        settings = {
            "init_lr": float(random.choice([0, 1e-5])),
            "max_lr": 6e-4,
            "min_lr": float(random.choice([0, 6e-5])),
            "lr_warmup_steps": warmup,
            "lr_decay_steps": end,
            "lr_decay_style": str(random.choice(["constant", "linear", "cosine", "inverse-square-root", "WSD"])),
            "wsd_decay_steps": int(random.integers(1, end - warmup)),
            "lr_wsd_decay_style": str(random.choice(["linear", "cosine", "exponential", "minus_sqrt"])),
            "start_wd": 0.1 if decay_style == "constant" else 0.01,
            "end_wd": 0.1,
            "wd_incr_steps": int(random.integers(1, 60)),
            "wd_incr_style": decay_style,
        }
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0)
        theirs, rates, decays = OptimizerParamScheduler(optimizer, **settings), [], []
        for _ in CLOCK:
            rates.append(float(optimizer.param_groups[0]["lr"]))
            decays.append(optimizer.param_groups[0]["weight_decay"])
            theirs.step(1)
        assert_matches(settings, rates, decays)


def test_a_final_decay_that_is_a_share_follows_the_length_and_gives_way_to_steps():
    share = load_config("tiny", {"optimizer.decay_style": "WSD", "optimizer.wsd_decay_fraction": 0.25})
    steps = share.override({"optimizer.wsd_decay_iters": 10})
    assert [make_schedule(each.optimizer, BatchSizes(8), 800, 16).wsd_decay_samples for each in (share, steps)] == [
        200,
        80,
    ]


def test_lengths_become_samples():
    def lengths(**flags):
        config = load_config("tiny", {f"optimizer.{key}": value for key, value in flags.items()})
        schedule = make_schedule(config.optimizer, sizes=BatchSizes(8), total_samples=800, seq_length=16)
        return schedule.warmup_samples, schedule.decay_samples, schedule.wsd_decay_samples

    assert lengths(warmup_iters=3) == (24, 800, None)
    assert lengths(warmup_iters=0) == (0, 800, None)
    assert lengths(warmup_fraction=0.1, decay_iters=50, wsd_decay_iters=5) == (40, 400, 40)
    assert lengths(warmup_samples=7, decay_samples=2**33) == (7, 2**33, None)


@pytest.mark.parametrize("trained", [0, 14])
def test_under_a_ramp_up_lengths_in_steps_take_those_steps(trained):
    lengths = {"optimizer__warmup_iters": 5, "optimizer__decay_iters": 16, "optimizer__wsd_decay_iters": 6}
    config = small_config(train__iters=30, train__rampup_batch_size="2 2 60", optimizer__decay_style="WSD", **lengths)
    remaining = RemainingSteps(config, Progress(0, trained, trained))
    schedule = make_schedule(config.optimizer, remaining.sizes, remaining.total_samples, 16)
    rates = np.array([schedule.learning_rate(before - trained) for before, _ in remaining])
    assert np.flatnonzero(np.isclose(rates, config.optimizer.lr)).tolist() == list(range(5, 11))
    assert np.flatnonzero(np.isclose(rates, config.optimizer.min_lr)).tolist() == list(range(16, 30))


@pytest.mark.parametrize(("batch", "length"), [(8, 16), (2, 64), (24, 8)])
def test_lengths_in_tokens_mean_the_same_at_any_batch_and_sequence(batch, length):
    lengths = {"optimizer__warmup_tokens": 640, "optimizer__decay_tokens": 6400, "optimizer__wsd_decay_tokens": 1280}
    config = small_config(optimizer__decay_style="WSD", optimizer__wsd_decay_style="linear", **lengths)
    schedule = make_schedule(config.optimizer, BatchSizes(batch), 10**6, length)
    rates = schedule.learning_rate(np.array([320, 640, 5120, 5760, 6400]) // length)
    np.testing.assert_allclose(rates, [1e-3, 2e-3, 2e-3, 1.1e-3, 2e-4], rtol=1e-6)
