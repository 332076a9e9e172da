"""Predicted against measured step time on the devices at hand, from profiles that are measured there too.

    JAX_NUM_CPU_DEVICES=4 python benchmarks/plan_time.py FOLDER

The plans are the planner's own choice and a fixed spread of others. They take turns, so that a change in the
machine's speed touches all alike. The profiles and the times are kept in FOLDER, and a second run only predicts again,
unless the planner has made another choice. Take a new folder for a fresh run.

On a CPU this shows that the model counts the right work. It says nothing of a GPU's kernels, overlap or network, nor
of the price of a pipeline's bubble: an idle virtual device gives its core to the others.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import numpy as np

from jaxgpt.cli.plan import read_profiles
from jaxgpt.cluster.profile import devices_at_hand
from jaxgpt.cluster.runtime import configure
from jaxgpt.config import Config, load_config
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import estimate
from jaxgpt.plan.profiles.files import apply_profiles, write_profile
from jaxgpt.plan.profiles.measure_hardware import Ladders, measure_hardware
from jaxgpt.plan.profiles.measure_model import Cases, measure_model
from jaxgpt.plan.profiles.timing import without_drift
from jaxgpt.plan.search.search import Search
from jaxgpt.plan.search.space import space_of
from jaxgpt.train.step import Trainer
from jaxgpt.train.strategy import strategy_from_config

SHAPE = {"model.num_layers": 4, "model.hidden_size": 256, "model.seq_length": 128, "model.vocab_size": 2048}
# Micro-batches in a step, and `parallel` keys.
LAYOUTS = [
    (1, ""),
    (4, "zero=1"),
    (4, "zero=2"),
    (1, "zero=3"),
    (4, "zero=3 recompute=full"),
    (1, "zero=1 recompute=full"),
    (1, "tensor=2 zero=1"),
    (8, "tensor=2 sequence=true zero=3"),
    (2, "tensor=4"),
    (16, "tensor=4 sequence=true recompute=full"),
    (2, "pipeline=2 zero=1"),
    (8, "pipeline=4 schedule=gpipe"),
    (4, "pipeline=2 tensor=2 recompute=selective"),
]
LADDERS = Ladders([2**14, 2**18, 2**21], [64, 256, 512], ["fp32"], rounds=3)
CASES = Cases((1, 4), max_tensor=4, rounds=5)


def profiled(config: Config, folder: Path) -> CostModel:
    hardware, model, built_in = folder / "hardware.json", folder / "model.json", devices_at_hand()
    if not hardware.exists():
        write_profile(measure_hardware(LADDERS), hardware)
    if not model.exists():
        write_profile(measure_model(config, CASES, None), model)
    return CostModel(config, *apply_profiles(built_in, config, read_profiles([hardware, model], built_in)))


def time_steps(config: Config, strategies: list[Strategy], rounds: int) -> dict[str, list[float]]:
    trainers = {str(strategy): Trainer(config, strategy) for strategy in strategies}
    random, shapes = np.random.default_rng(0), trainers[str(strategies[0])].storage.gpt.logical_shapes()
    tokens = random.integers(0, config.model.vocab_size, (config.train.global_batch_size, config.model.seq_length + 1))
    weights = jax.tree.map(lambda leaf: random.normal(0, 0.05, leaf.shape), shapes)
    states = {name: trainer.init_state(weights) for name, trainer in trainers.items()}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds + 1):
        for name, trainer in trainers.items():
            batch, start = trainer.place_batch(tokens, 0), time.perf_counter()
            states[name], _ = jax.block_until_ready(trainer.step(states[name], batch))
            times[name].append(time.perf_counter() - start)
    return {name: each[1:] for name, each in times.items()}  # the first compiles


def rank_correlation(first: list[float], second: list[float]) -> float:
    return np.corrcoef(np.argsort(np.argsort([first, second])))[0, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    config = load_config("tiny", SHAPE)
    configure(config.compiler)
    parts = profiled(config, args.folder)

    strategies = [Search(parts, space_of(config)).best(2**40)[0].strategy]
    for count, keys in LAYOUTS:
        flags = dict(f"parallel.{word}".split("=") for word in keys.split()) | {"train.accumulation_steps": count}
        strategies.append(strategy_from_config(config.override(flags), jax.device_count()))
    strategies, kept = list(dict.fromkeys(strategies)), args.folder / "steps.json"
    times = json.loads(kept.read_text()) if kept.exists() else {}
    if any(str(strategy) not in times for strategy in strategies):
        times = time_steps(config, strategies, args.rounds)
        kept.write_text(json.dumps(times, indent=1))

    steps = list(zip(*(times[str(strategy)] for strategy in strategies), strict=True))
    measured = without_drift(steps)
    predicted = [estimate(parts, strategy).step_seconds for strategy in strategies]
    print("predicted measured  (ms)")
    for number in np.argsort(measured):
        mark = " " if number else "*"
        print(f"{1e3 * predicted[number]:9.0f} {1e3 * measured[number]:8.0f} {mark} {strategies[number]}")
    print(f"Rank correlation over {len(strategies)} plans: {rank_correlation(predicted, measured):.2f}.")
    if len(steps) > 1:
        halves = (without_drift(steps[first::2]) for first in (0, 1))
        print(f"The timings' own, odd rounds against even: {rank_correlation(*halves):.2f}.")
    errors = np.abs(np.divide(predicted, measured) - 1)
    print(f"Median error {np.median(errors):.1%}, worst {errors.max():.1%}.")
    print(f"The chosen plan (*) is {measured[0] / min(measured) - 1:.1%} slower than the fastest.")


if __name__ == "__main__":
    main()
