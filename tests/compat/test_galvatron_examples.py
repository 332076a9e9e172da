"""Galvatron's own example strategies, on the 16 devices that they were made for."""

import json
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxgpt.cluster.runtime import configure
from jaxgpt.config import load_config
from jaxgpt.run.strategy import load_strategy
from jaxgpt.train.step import Trainer

# Layers, stages, tensor degree, ZeRO stage, batch, micro-batches.
EXAMPLES = {
    "1.5b 3D_example": (48, 2, 2, 2, 448, 8),
    "1.5b example": (48, 1, 1, 2, 144, 1),
    "2.7b 3D_example": (32, 2, 2, 2, 320, 16),
    "2.7b example": (32, 1, 1, 2, 64, 1),
    "6.7b 3D_example": (32, 2, 2, 2, 256, 32),
    "6.7b example": (32, 1, 1, 3, 48, 1),
}


def load(folder, example):
    size, ending = example.split()
    path = f"{folder}/galvatron/strategies/galvatron_config_gpt-{size}_2nodes_8gpus_per_node_40GB_bf16_{ending}.json"
    narrow = {"model.hidden_size": 8, "model.num_attention_heads": 2, "model.seq_length": 4, "model.vocab_size": 16}
    settings = {"model.num_layers": EXAMPLES[example][0], "parallel.strategy": path, "optimizer.warmup_iters": 0}
    return load_strategy(load_config("tiny", narrow | settings | {"optimizer.lr": 1e-2}), 16)


@pytest.mark.parametrize("example", EXAMPLES)
def test_it_loads_as_written(shared, example, caplog):
    strategy = load(shared, example)[1]
    (layer,) = set(strategy.layers)
    found = (len(strategy.layers), strategy.pipeline, layer.tensor, layer.zero)
    assert (*found, strategy.global_batch_size, strategy.micro_batches) == EXAMPLES[example]
    assert (strategy.schedule, caplog.messages) == ("1f1b", [])


@pytest.mark.long
def test_each_trains_a_narrow_model_of_its_depth(shared):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "16"}
    result = subprocess.run([sys.executable, __file__, shared], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    losses = json.loads(result.stdout)
    assert losses.keys() == EXAMPLES.keys()
    for first, second in losses.values():
        assert first == pytest.approx(math.log(16), abs=0.1)
        assert second < first - 0.01
    # Every row is the same, so models of one depth have the same losses under any layout and batch.
    for example, pair in losses.items():
        assert pair == pytest.approx(losses["1.5b example" if "1.5b" in example else "2.7b example"], rel=1e-4)


def two_losses(folder, example):
    config, strategy = load(folder, example)
    configure(config.compiler)
    trainer = Trainer(config, strategy)
    batch = trainer.place_batch(np.tile(np.arange(5, dtype=np.int32), (strategy.global_batch_size, 1)), 0)
    generator, shapes = np.random.RandomState(0), trainer.abstract_export()["params"]
    weights = jax.tree.map(lambda leaf: generator.normal(0, 0.1, leaf.shape).astype(np.float32), shapes)
    state, losses = trainer.init_state(weights), []  # the seeded initialisation would take as long again to compile
    while len(losses) < 2:
        state, metrics = trainer.step(state, batch)
        losses.append(float(metrics["loss"]))
    return losses


if __name__ == "__main__":
    print(json.dumps({example: two_losses(sys.argv[1], example) for example in EXAMPLES}))
