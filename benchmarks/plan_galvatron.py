"""Our plans beside Galvatron's examples for 16 GPUs of 40 GB, all priced by our cost model from its profiles.

    python benchmarks/plan_galvatron.py FOLDER

FOLDER has Galvatron's files in `hardware`, `models` and `strategies`. They don't name the GPU, so what they leave
out comes from the A100's data sheet. Each of our plans has the global batch of the example beside it.
The files come from PKU-DAIR/Hetu-Galvatron (Apache-2.0). The comparison favours ours: they are chosen by the model
that prices them, and its examples were made for another step.
"""

import argparse
import logging
from pathlib import Path

from jaxgpt.cli.plan import read_profiles
from jaxgpt.cluster.profile import data_sheet
from jaxgpt.cluster.targets import Target
from jaxgpt.config import Config, load_config
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import Estimate, estimate
from jaxgpt.plan.profiles.files import apply_profiles
from jaxgpt.plan.search.limits import GALVATRON_FORMAT
from jaxgpt.plan.search.search import Search
from jaxgpt.plan.search.space import Space
from jaxgpt.run.strategy import load_strategy
from jaxgpt.util.text import GIB

MODELS = {"1.5b": "gpt2_1558m", "2.7b": "gpt3_2_7b", "6.7b": "gpt3_6_7b"}
BUDGET_GIB = 36
TIGHT_BATCH, TIGHT_GIB = 48, (32, 20, 16)


def parts_for(config: Config, folder: Path) -> CostModel:
    sheet = data_sheet(Target("a100", 2, 8))
    files = [*folder.glob("hardware/*2nodes*"), *folder.glob("hardware/overlap*")]
    files += folder.glob(f"models/*hidden{config.model.hidden_size}_*")
    return CostModel(config, *apply_profiles(sheet, config, read_profiles(sorted(files), sheet)))


def show(name: str, plan: Estimate) -> None:
    rate = plan.strategy.global_batch_size / plan.step_seconds
    print(f"  {name:<22}{rate:6.1f} samples/s {plan.peak_bytes / GIB:5.1f} GiB  {plan.strategy}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    logging.disable(logging.INFO)
    for size, preset in MODELS.items():
        for path in sorted(folder.glob(f"strategies/*gpt-{size}_*"), reverse=True):
            config = load_config(preset, {"model.num_attention_heads": 32, "parallel.strategy": str(path)})
            config, theirs = load_strategy(config, 16)
            parts, space = parts_for(config, folder), Space(batches=(theirs.global_batch_size,))
            print(f"GPT {size}, batch {theirs.global_batch_size}, {BUDGET_GIB} GiB")
            show("Galvatron's example", estimate(parts, theirs))
            stated = space.only(**GALVATRON_FORMAT, zero=(2, 3), vocab_zero=(2, 3))
            show("ours, in its format", Search(parts, stated).best(BUDGET_GIB * GIB)[0])
            show("ours", Search(parts, space).best(BUDGET_GIB * GIB)[0])
    uniform, by_layer = (Search(parts, Space(batches=(TIGHT_BATCH,), most_runs=runs)) for runs in (1, 3))
    for budget in TIGHT_GIB:
        print(f"GPT {size}, batch {TIGHT_BATCH}, {budget} GiB")
        show("best uniform", uniform.best(budget * GIB)[0])
        show("best by layer", by_layer.best(budget * GIB)[0])


if __name__ == "__main__":
    main()
