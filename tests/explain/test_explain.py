import dataclasses
import importlib.util
import json
import math
import os
import re
import subprocess
import sys

import pytest

from jaxgpt.cli import main
from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.explain.inspection import inspect_step
from jaxgpt.explain.memory import memory_limit
from jaxgpt.explain.output import as_json, as_text, schedule_picture
from jaxgpt.explain.structure import is_layer_scope
from jaxgpt.kernels.blockwise import block_size
from jaxgpt.parallel.schedules import timetable
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.plan.without_data import settle_shape
from jaxgpt.train.strategy import strategy_from_config
from jaxgpt.train.strategy_file import write_strategy
from tests.support import small_config, small_flags

# With no padding in the vocabulary, the dense FLOPs are exactly the model's.
PLAIN = {"model__bias": False, "model__vocab_size": 512}


@pytest.fixture(scope="module")
def piped():
    layout = {"parallel__pipeline": 2, "parallel__tensor": 2, "parallel__zero": 1, "train__accumulation_steps": 4}
    config = small_config(model__num_layers=3, **layout, **PLAIN)
    return inspect_step(config, strategy_from_config(config, 8))


@pytest.mark.smoke
def test_an_uneven_pipeline_executes_the_models_flops(piped):
    assert piped.flops.executed_dense == pytest.approx(piped.flops.model_dense, rel=1e-9)
    # One block holds the whole square, and the backward pass finds the scores again: seven products for six.
    assert piped.flops.executed_attention == pytest.approx(piped.flops.model_attention * 7 / 6, rel=1e-9)


@pytest.mark.smoke
def test_collectives_are_placed_on_their_axes_and_in_their_loops(piped):
    collectives = piped.program.collectives
    in_layers = [each for each in collectives if any(is_layer_scope(loop.name) for loop in each.loops)]
    activation = 1 * 16 * 32 * 4
    assert [(each.kind, each.axes, each.bytes, each.runs) for each in in_layers] == [
        ("all-reduce", ("tensor",), activation, 4 * 3 / 2)
    ] * 4
    sends = [each for each in collectives if each.kind == "collective-permute"]
    ticks = len(timetable("1f1b", 2, 4).forward)
    assert [(each.axes, each.runs, each.in_conditional) for each in sends] == [(("stage",), ticks, False)] * 2
    assert {(each.axes, each.loops) for each in collectives if each.kind == "reduce-scatter"} == {(("data",), ())}


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel__context_method": "ring", "parallel__pipeline": 2},
        pytest.param({"parallel__context_method": "all_to_all", "parallel__pipeline": 2}, marks=pytest.mark.long),
        pytest.param({"parallel__context_method": "ring", "model__seq_length": 8192}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_context_parallelism_executes_the_models_flops_and_a_ring_those_of_idle_stages_too(layout):
    config = small_config(model__num_layers=4, parallel__context=4, train__accumulation_steps=4, **layout, **PLAIN)
    step = inspect_step(config, strategy := strategy_from_config(config, 8))
    flops, more = step.flops, 5 / 4 if strategy.masks_layers else 1  # two stages take five ticks for four micro-batches
    head = 6 * 512 * 32 * 8 * config.model.seq_length
    assert flops.executed_dense - head == pytest.approx((flops.model_dense - head) * more)
    blocks = config.model.seq_length // 4 // block_size(config.model.seq_length // 4)
    assert flops.executed_attention == pytest.approx(flops.model_attention * 7 / 6 * more * (blocks + 1) / 2 / blocks)
    kinds = {each.kind for each in step.program.collectives if each.in_layer and each.serves == "context"}
    assert kinds == {"collective-permute" if strategy.context_method == "ring" else "all-to-all"}


def test_the_state_is_what_the_compiler_was_given(piped):
    header = piped.text[: piped.text.index("\n")]
    arguments = header.partition("entry_computation_layout=")[2].partition("->")[0]
    shapes = [part.partition("]")[0] for part in arguments.split("f32[")[1:]]
    sizes = [math.prod(map(int, shape.split(","))) for shape in shapes if shape]
    assert piped.memory.weights + piped.memory.optimizer == 4 * sum(sizes) + 4  # and Adam's count of steps
    assert min(vars(piped.memory).values()) > 0


def test_parameters_show_their_placements(piped):
    qkv = next(each for each in as_json(piped)["parameters"] if each["name"] == "layers_0-2.attention.qkv.weight")
    assert qkv["placement"] == {"stage": "S(0)", "data": "S(1)", "tensor": "S(2)"}
    assert (qkv["shape"], qkv["device_shape"]) == ((3, 32, 96), (2, 16, 48))


def test_the_text_has_every_part_and_the_verdict(piped):
    text = as_text(piped)
    for part in ("attention.qkv.weight", "collective-permute", "stage 1 F", "dense matmuls", "needs an NVIDIA GPU"):
        assert part in text
    assert "It fits" in text.splitlines()[-1]
    assert dataclasses.replace(piped, limit_bytes=piped.peak_bytes).fits
    tight, hopeless = (dataclasses.replace(piped, limit_bytes=limit) for limit in (piped.peak_bytes - 1, 1000))
    assert not as_json(tight)["fits"]
    assert "does NOT fit" in as_text(tight)
    assert "micro_batch_size" in as_text(tight)
    assert "parallel.zero" in as_text(hopeless)
    unsavable = dataclasses.replace(piped, saving_bytes=piped.limit_bytes + 1)
    assert not as_json(unsavable)["fits"]
    assert "The step fits, but a save" in as_text(unsavable)


def test_the_picture_of_a_schedule():
    assert schedule_picture(timetable("1f1b", 2, 3)) == [
        "stage 0 F 0 1 2 . .",
        "        B . . 0 1 2",
        "stage 1 F . 0 1 2 .",
        "        B . 0 1 2 .",
    ]
    long = schedule_picture(timetable("1f1b", 16, 256, 2))
    assert {len(line) for line in long} == {len(long[0])}
    assert len(long[0]) <= 120
    assert long[1].endswith("255a")


def test_a_strategy_file_with_no_data_or_tokenizer(tmp_path, capsys):
    layers = (LayerStrategy(tensor=4), *[LayerStrategy(zero=3, recompute="full")] * 2)
    write_strategy(Strategy(8, layers, LayerStrategy(), 16, 2, (3,)), tmp_path / "mixed.json")
    flags = small_flags(
        data__path="nowhere", data__tokenizer="no/such", parallel__strategy=tmp_path / "mixed.json", **PLAIN
    )
    flags.remove("--config.train.global_batch_size=8")
    flags += ["--config.model.num_layers=3", "--config.optimizer.groups=*.up.weight: optimizer=muon, lr_scale=2"]
    assert main(["explain", *flags, "--json", f"--hlo={tmp_path / 'step.txt'}"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["fits"], result["attention"], result["pipeline"]) == (True, "blockwise", None)
    assert (result["modelled_step_seconds"], result["modelled_mfu"]) == (None, None) and "cpu" in result["unpriced"][0]
    assert result["peak_bytes"] == sum(result["memory_bytes"].values())
    assert (tmp_path / "step.txt").read_text().startswith("HloModule")
    groups = {each["name"]: (each["group"]["optimizer"], each["group"]["lr_scale"]) for each in result["parameters"]}
    assert (groups["layers_1-2.mlp.up.weight"], groups["layer_0.mlp.down.weight"]) == (("muon", 2), ("adamw", 1))

    # The same devices are a tensor group for one layer and data replicas for the next.
    def axes_of(kind, layer):
        return {tuple(c["axes"]) for c in result["collectives"] if c["kind"] == kind and f"/{layer}/" in c["scope"]}

    assert axes_of("all-reduce", "layer_0") == {("tensor",)}
    assert axes_of("all-gather", "layers_1-2") == {("data",)}
    # Recomputation runs two layers forward again, but for their last matmuls.
    model = small_config(**PLAIN).model
    again = 2 * 2 * model.hidden_size * (4 * model.hidden_size + model.ffn_hidden_size) * 16 * 16
    assert result["flops"]["executed_dense"] == result["flops"]["model_dense"] + again


def test_a_vocabulary_that_is_not_at_hand_is_assumed_aloud(caplog):
    for preset, size in {"tiny": 50257, "llama_7b": 32000}.items():
        assert settle_shape(load_config(preset, {"data.tokenizer": "no/such"})).model.vocab_size == size
        assert f"taken to be {size:,}" in caplog.text
    null = load_config("tiny", {"data.tokenizer": "1000", "data.tokenizer_type": "null"})
    assert 1000 <= settle_shape(null).model.vocab_size <= 1001


def test_the_limit_is_the_share_that_jax_takes(monkeypatch):
    target = Target.parse("h100")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    assert memory_limit(target) / 2**30 == pytest.approx(71.2, abs=0.05)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert memory_limit(target) == target.gpu.memory_bytes // 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target=h10:2x8"], "Did you mean h100"),
        (["--target="], "such as h100:2x8"),
        (["--target=h100:1x3", "--config.parallel.tensor=2"], "does not divide"),
        (["--hlo=."], "it is a folder"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    assert main(["explain", *words]) == 1
    assert message in capsys.readouterr().err


def test_without_the_cuda_packages_it_says_what_to_install(monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if "cuda" in name else find(name, *rest))
    assert main(["explain", "--target=h100"]) == 1
    assert "pip install" in capsys.readouterr().err


@pytest.mark.h100
@pytest.mark.long
def test_a_cluster_is_explained_quietly_with_no_gpu(tmp_path):
    shape = {"model__hidden_size": 256, "model__seq_length": 128, "train__precision": "bf16", "parallel__tensor": 2}
    words = ["explain", "--target=h100:2x2", "--json", *small_flags(**shape, **PLAIN)]
    environment = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "XLA_FLAGS")}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run([sys.executable, "-m", "jaxgpt", *words], env=environment, capture_output=True, text=True)
    assert not re.search("cuda|driver|plugin|warning|error", done.stderr, re.IGNORECASE), done.stderr
    assert not list(tmp_path.glob("*step*"))  # it could not be read back
    result = json.loads(done.stdout)
    assert (result["attention"], result["fits"], result["devices"]) == ("cudnn", True, 4)
    flops, seconds = result["flops"], result["modelled_step_seconds"]
    assert seconds == pytest.approx(sum(result["modelled_seconds"].values())) and result["unpriced"] == []
    assert result["modelled_mfu"] == pytest.approx(flops["model"] / 4 / seconds / 989.4e12)
    assert flops["executed_dense"] == flops["model_dense"]
    assert flops["executed_attention"] == pytest.approx(flops["model_attention"] * 7 / 6)
    assert {each["dtype"] for each in result["matmuls"]} == {"bf16"}
    links = {(*each["axes"], each["between_hosts"]) for each in result["collectives"] if len(each["axes"]) == 1}
    assert links == {("tensor", False), ("data", True)}
