"""The figures by layer, under each layout, against the network written out plainly."""

import collections
import functools

import jax
import numpy as np
import pytest

from jaxgpt.model import loss
from jaxgpt.util.trees import named_leaves
from tests.layouts import EOD, GEMMA, GPT2, make_trainer, random_tokens, random_weights
from tests.model.test_gpt import WITHOUT_DROPOUT, plain_loss
from tests.parallel.test_same_gradients import EACH_LAYOUT, MIXED_STAGES, case
from tests.support import small_config

KEYS = ("grad_norm_by_layer", "update_norm_by_layer", "activation_rms_by_layer", "max_logit")
COMMON = WITHOUT_DROPOUT | {f"log__{key}": True for key in KEYS} | {"optimizer__warmup_iters": 0}
COMMON |= {"optimizer__groups": "*.mlp.up.*: frozen"}
SHAPES = {
    "gpt2": GPT2 | COMMON | {"model__tie_embeddings": False},
    # Two kinds of layer, with the last period cut short, and a cap on the logits.
    "gemma": GEMMA | COMMON | {"model__rotary_scaling": "linear"},
}
ROWS = 5  # of 48: the largest logit of all is then in a row that does not count


def norms(prefix, tree):
    squares, stacks = collections.Counter(), [name for name in sorted(tree) if name.startswith("layers")]
    for name, array in named_leaves(tree).items():
        part = name.split(".")[0]
        for row, values in enumerate(array if part in stacks else [array]):
            owner = f"layer_{row * len(stacks) + stacks.index(part)}" if part in stacks else part
            squares[owner] += 0 if ".up." in name else np.square(values, dtype=np.float64).sum()
    return {f"{prefix}/{owner}": total**0.5 for owner, total in squares.items()}


@functools.cache
def plainly(shape):
    config = small_config(**SHAPES[shape])
    tokens = random_tokens(config)[:ROWS]

    def run(weights):
        seen = {}
        return plain_loss(weights, tokens, config, seen.__setitem__)[0], seen

    gradients, seen = jax.device_get(jax.jit(jax.grad(run, has_aux=True))(random_weights(make_trainer(config))))
    live = {name: x[tokens[:, :-1] != EOD] for name, x in seen.items()}
    largest = live.pop("logits").max()
    rms = {f"activation_rms/{name}": np.square(x, dtype=np.float64).mean() ** 0.5 for name, x in live.items()}
    return rms | norms("grad_norm", gradients) | {"max_logit": largest}


def check(shape, devices, settings, strategy, tolerance=1e-5):
    trainer = make_trainer(small_config(**SHAPES[shape] | settings), devices, **strategy)
    before = random_weights(trainer)
    batch = trainer.place_batch(random_tokens(trainer.config), 0, ROWS)
    state, metrics = trainer.step(trainer.init_state(before), batch)
    change = jax.tree.map(np.subtract, jax.device_get(trainer.export_state(state)["params"]), before)
    expected = plainly(shape) | norms("update_norm", change)
    found = {name: float(x) for name, x in metrics.items() if not x.ndim and ("/" in name or name == "max_logit")}
    found |= {
        f"{name}_{n}": x for name, vector in metrics.items() if vector.ndim for n, x in enumerate(vector.tolist())
    }
    assert len(expected) == 22 and min(expected.values()) > 0
    assert found == pytest.approx(expected, rel=tolerance)


CASES = [
    case(
        "unrolled", "gemma", 4, steps=2, tensor=2, sequence=True, zero=3, domino=2, unroll=True, marks=pytest.mark.long
    ),
    case("interleaved", "gpt2", 8, steps=4, pipeline=2, virtual_stages=2, tensor=2, sequence=True, zero=1),
]
LONG = {
    "uneven": (6, {"steps": 4, "pipeline": 2, "virtual_stages": 2, "stage_layers": "2,1,1,1", "schedule": "gpipe"}),
    "per-layer-pipeline": (8, {"steps": 3, "pipeline": 2, "strategy": MIXED_STAGES}),
    "vocabulary-apart": (8, {"steps": 4, "pipeline": 2, "tensor": 2, "sequence": True, "vocab_tensor": 1}),
}
CASES += [
    case(name, shape, devices, marks=pytest.mark.long, **how)
    for shape, layouts in {"gpt2": EACH_LAYOUT | LONG, "gemma": EACH_LAYOUT}.items()
    for name, (devices, how) in layouts.items()
]


@pytest.mark.parametrize(("shape", "devices", "settings", "strategy"), CASES)
def test_the_figures_are_those_of_the_plain_network(shape, devices, settings, strategy, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 2**12)  # several chunks
    check(shape, devices, settings, strategy)


@pytest.mark.long
def test_a_ramping_batch_leaves_out_whole_micro_batches():
    check("gpt2", 2, {"train__rampup_batch_size": "6 6 100", "train__accumulation_steps": 4}, {})


@pytest.mark.long
def test_the_loss_scale_is_divided_out():
    check("gpt2", 2, {"train__precision": "fp16", "optimizer__loss_scale": 1024}, {}, tolerance=5e-3)
