"""The rule alone, on made-up losses and gradient norms."""

import functools
import statistics

import jax
import numpy as np
import pytest

from jaxgpt.config import OptimizerConfig, TrainConfig
from jaxgpt.train.spike_rule import initial_spike_counters, judge_step
from jaxgpt.train.state import Counters, initial_counters

CONFIG = TrainConfig(skip_spikes=True)


@jax.jit
def judge_all(values):
    start = Counters(**initial_counters(OptimizerConfig()), **initial_spike_counters(CONFIG.spike_window))
    judge = functools.partial(judge_step, CONFIG)
    return jax.lax.scan(lambda counters, pair: judge(pair[0], counters, pair[1]), start, values)[1]


def skipped(values):
    return np.flatnonzero(judge_all(values)["spike"]).tolist()


def steady(seed=0, noise=1.0):
    """[1000 steps, (loss, gradient norm)]"""
    return np.float32([3, 1] + noise * np.random.default_rng(seed).normal(size=(1000, 2)) * [0.02, 0.05])


def test_the_limit_is_six_deviations_above_the_last_128_steps_once_64_are_known():
    values = steady() * np.linspace(2, 1, 1000, dtype=np.float32)[:, None]
    verdicts = judge_all(values)
    assert not verdicts["spike"].any()
    for column, limits in enumerate([verdicts["loss_limit"], verdicts["grad_norm_limit"]]):
        assert np.isinf(limits[:64]).all()
        for step in (64, 128, 129, 999):
            window = values[max(step - 128, 0) : step, column].tolist()
            assert limits[step] == pytest.approx(statistics.mean(window) + 6 * statistics.pstdev(window), rel=1e-5)


def test_either_value_makes_a_spike_a_fall_does_not_and_one_spike_hides_no_other():
    values = steady()
    values[200, 0], values[201, 1], values[205, 0], values[210, 1], values[500] = 1e6, 1e12, 3.3, 2, (2, 0.1)
    assert skipped(values) == [200, 201, 205, 210]


def test_steps_that_are_not_finite_are_passed_over():
    values = steady()
    values[300, 0] = 4
    broken = np.insert(values, [100, 299, 299], [[np.nan, np.nan], [3, np.inf], [np.inf, 1]], axis=0)[:1000]
    assert skipped(broken) == [303]
    assert judge_all(broken)["loss_limit"][303] == judge_all(values)["loss_limit"][300]


def test_a_level_that_rises_for_good_costs_five_steps_and_the_rule_goes_on():
    values = steady()
    values[300:] *= 3
    values[400, 0] += 1
    assert skipped(values) == [300, 301, 302, 303, 304, 400]


@pytest.mark.parametrize("seed", range(3))
def test_noisier_steps_soon_widen_the_limit(seed):
    values = np.concatenate([steady(seed)[:300], steady(seed, noise=8)[300:]])
    assert 0 < len(skipped(values)) < 10 and max(skipped(values)) < 350
    values = steady(seed)
    values[300::3, 0] += 1  # every third step, so never several in a row
    assert 0 < len(skipped(values)) < 20 and max(skipped(values)) < 360


def test_rounding_in_a_flat_run_is_no_spike():
    values = steady(noise=0)
    values[500] *= 1 + 1e-5
    assert skipped(values) == []
