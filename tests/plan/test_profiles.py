"""Measuring, writing and reading profiles."""

import json
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest

from jaxgpt.cli import main
from jaxgpt.cli.plan import read_profiles
from jaxgpt.cluster.profile import Group, data_sheet, nominal_cpu
from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.errors import UserError
from jaxgpt.explain.hlo import parse_module
from jaxgpt.model.counts import layer_flops_per_token
from jaxgpt.parallel.strategy import LayerStrategy
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.traffic import Traffic
from jaxgpt.plan.profiles import measure_model
from jaxgpt.plan.profiles.files import apply_profiles
from jaxgpt.plan.profiles.measure_hardware import fit
from jaxgpt.plan.profiles.timing import Workload, without_drift
from tests.cluster.support import environment, finish, free_port, started
from tests.support import small_config, small_flags

FIXTURES = Path(__file__).with_name("fixtures")
A100S = data_sheet(Target.parse("a100:2x8"))
QUICK = ["--start-mb=0.01", "--end-mb=0.01", "--matmul-sizes=32", "--precision=fp32", "--rounds=1"]


def read(*paths, config=None, hardware=A100S):
    return apply_profiles(hardware, config or load_config("gpt3_6_7b"), read_profiles(list(paths), hardware))


def test_a_ladder_gives_back_its_latency_and_rate():
    assert fit(tuple((size, 2e-5 + size / 3e9) for size in (1e3, 1e5, 1e7))) == pytest.approx((2e-5, 3e9))
    assert fit(((1e6, 1e-3),)) == pytest.approx((0, 1e9))
    latency, rate = fit(((1e3, 2e-3), (1e6, 1e-3)))  # noise
    assert latency > 0
    assert rate == 1e9


@pytest.mark.smoke
def test_timed_work_is_not_hoisted_out_of_its_loop():
    square, mesh = jax.ShapeDtypeStruct((64, 64), "float32"), jax.make_mesh((1,), ("device",))
    workload = Workload(lambda _, x: x[0] @ x[1], square, (square, square), mesh, repeats=8).compile({})
    module = parse_module(workload.compiled.as_text())
    (loop,) = (each for inside in module.computations.values() for each in inside.values() if each.opcode == "while")
    assert any("dot_general" in each.scope for each in module.computations[loop.called("body")[0]].values())


def test_a_change_of_the_machines_speed_does_not_reorder_cases():
    rounds = [[1.0, 1.1, 5.0], [2.0, 2.2, 10.0], [3.0, 3.3, 15.0]]
    rounds[1][0] = 2.9  # one that was disturbed
    assert without_drift(rounds) == pytest.approx([2.0, 2.2, 10.0], rel=0.2)
    assert without_drift(rounds)[1] / without_drift(rounds)[0] == pytest.approx(1.1)
    assert without_drift([[3.0], [1.0], [2.0]]) == [2.0]


@pytest.mark.long
def test_two_processes_measure_together_and_plan_alike(tmp_path):
    path, port = tmp_path / "hardware.json", free_port()
    script = (
        "import sys; from jaxgpt.cli import main; from jaxgpt.plan.auto import auto_strategy;"
        "from tests.support import small_config; assert main(sys.argv[1:]) == 0; print(auto_strategy(small_config()))"
    )
    command = [sys.executable, "-c", script, "profile", "hardware", *QUICK, "--group=mean", "--output", path]
    launch = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "JAX_NUM_CPU_DEVICES": 2}
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(*command, env=environment(RANK=rank, **launch))) for rank in range(2)]
        first, second = map(finish, ranks)
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert "bus GB/s" in first.stdout
    assert "bus GB/s" not in second.stdout
    assert first.stdout.splitlines()[-1] == second.stdout.splitlines()[-1]
    assert second.stdout.splitlines()[-1].startswith("4 devices")

    content = json.loads(path.read_text())
    places = {(link["devices"], link["per_host"], link["strided"]) for link in content["links"]}
    assert places == {(2, 2, False), (2, 1, True), (4, 2, False)}
    assert len(content["links"]) == 12
    hardware, _ = read(path, hardware=nominal_cpu(2, 2))
    link = next(x for x in content["links"] if (x["collective"], x["devices"]) == ("all_reduce", 4))
    ((size, seconds),) = link["ladder"]
    assert Traffic(hardware).seconds("all_reduce", size, Group(4)) == pytest.approx(seconds)


def test_a_model_profile_has_the_real_stash_and_sets_the_predicted_time(tmp_path, capsys):
    path = tmp_path / "model.json"
    flags = ["--max-tensor=2", "--recompute", "selective", "--micro-batch=2", "--rounds=1"]
    assert main(["profile", "model", *small_flags(), *flags, f"--output={path}"]) == 0
    assert "kept MiB" in capsys.readouterr().out
    config = small_config(model__num_layers=6)
    hardware, measurements = read(path, config=config, hardware=nominal_cpu(1, 8))
    assert {(m.part, m.tensor) for m in measurements} == {
        (p, t) for p in ("layer", "embedding", "head") for t in (1, 2)
    }
    plain, informed = CostModel(config, hardware), CostModel(config, hardware, measurements)
    for found in measurements:
        share = plain.shard(LayerStrategy(found.tensor, recompute=found.recompute), found.tensor, 2)
        assert informed.seconds(found.part, share) == pytest.approx(found.seconds)
        assert found.part != "layer" or plain.layer(share).kept == found.kept_bytes
    with pytest.raises(UserError, match=r"made with model\.hidden_size=32, and this config has 64"):
        read(path, config=small_config(model__hidden_size=64))
    with pytest.raises(UserError, match=r"made with model\.attention_dropout=0"):
        read(path, config=small_config(model__attention_dropout=0.1))


def test_a_split_layer_is_profiled_by_the_difference_of_two_depths(monkeypatch):
    monkeypatch.setattr(measure_model, "seconds_in_turns", lambda *_: [0.7, 0.8, 0.01, 0.02])
    config = small_config()
    cases = measure_model.Cases(max_tensor=1, recompute=["none"], depths=[3, 2], zero3=True)
    layer, embedding, head = measure_model.measure_model(config, cases, None).measurements
    assert [part.seconds for part in (layer, embedding, head)] == pytest.approx([0.1, 0.01, 0.02])
    assert (layer.zero3_devices, head.zero3_devices) == (8, 1)
    parts = CostModel(config, nominal_cpu(1, 8))
    assert layer.kept_bytes == parts.layer(parts.shard(LayerStrategy(), 1, 1)).kept


@pytest.mark.h100
def test_the_compiler_profiles_a_layer_for_a_target(capsys):
    flags = ["--config=gpt3_1_3b", "--target=h100", "--max-tensor=1", "--recompute", "none", "--micro-batch=4"]
    assert main(["profile", "model", *flags, "--json"]) == 0
    content = json.loads(capsys.readouterr().out)
    layer = content["measurements"][0]
    assert "not measured" in content["source"]
    assert layer["kept_bytes"] == pytest.approx(4 * 2048 * 2048 * 2 * 10, rel=0.01)
    assert 0.35 < 4 * 2048 * layer_flops_per_token(load_config("gpt3_1_3b").model) / layer["seconds"] / 989.4e12 < 0.75


def test_a_data_sheet_is_marked_and_reads_back_the_same(tmp_path):
    path = tmp_path / "sheet.json"
    assert main(["profile", "hardware", "--target=a100:2x8", f"--output={path}"]) == 0
    assert "not measured" in json.loads(path.read_text())["source"]
    hardware, _ = read(path, hardware=data_sheet(Target.parse("h100:2x8")))
    assert hardware.matmul == A100S.matmul
    for group in (Group(2), Group(16), Group(4, 4)):
        assert Traffic(hardware).seconds("all_gather", 1e8, group) == Traffic(A100S).seconds("all_gather", 1e8, group)


def test_format_1_stays_readable():
    hardware, (layer, head) = read(FIXTURES / "hardware-1.json", FIXTURES / "model-1.json")
    assert (hardware.matmul["bf16"].flops_per_second, hardware.overlap_slowdown) == (2e14, 1.2)
    assert hardware.matmul["fp32"] == A100S.matmul["fp32"]
    assert Traffic(hardware).seconds("all_reduce", 1e9, Group(2)) == pytest.approx(1e-5 + 1e9 / 1e11)
    # One host was measured, so the network between hosts is still the data sheet's.
    assert Traffic(hardware).seconds("all_reduce", 1e9, Group(16)) == Traffic(A100S).seconds(
        "all_reduce", 1e9, Group(16)
    )
    assert (layer.seconds, layer.kept_bytes, head.working_bytes) == (0.012, 168e6, 1.3e9)


def test_a_profile_that_was_edited_by_hand_is_read_as_meant(tmp_path):
    quoted = re.sub(r": ([\d.e]+)", r': "\1"', (FIXTURES / "model-1.json").read_text())
    (tmp_path / "model.json").write_text(quoted)
    assert read(tmp_path / "model.json") == read(FIXTURES / "model-1.json")
    content = json.loads((FIXTURES / "hardware-1.json").read_text())
    for source, shown in {"": "profile", "my\n\x1b[2Jrack": "my \N{REPLACEMENT CHARACTER}[2Jrack"}.items():
        (tmp_path / "hardware.json").write_text(json.dumps(content | {"source": source}))
        assert read(tmp_path / "hardware.json")[0].source == f"{shown}, over the {A100S.source}"


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("hardware", '"version": 1', '"version": 2', "format version 2"),
        ("hardware", "jaxgpt-hardware-profile", "jaxgpt-strategy", "neither a profile"),
        ("hardware", '"bytes_per_second": 1e11', '"bytes_per_second": 0', "entry 0 of links: bytes_per_second must be"),
        ("hardware", "overlap_slowdown", "overlap_slodown", "Did you mean overlap_slowdown"),
        ("hardware", '"per_host": 2', '"per_host": 4', "no more per_host"),
        ("hardware", '"bf16"', '"int8"', "matmul: the key 'int8'"),
        ("model", '"part": "head"', '"part": "tail"', "entry 1 of measurements: part must be one of"),
        ("model", '"bf16"', '"fp32"', "train.precision=fp32"),
    ],
)
def test_a_faulty_profile_is_refused_by_name(tmp_path, name, old, new, words):
    path = tmp_path / "edited.json"
    path.write_text((FIXTURES / f"{name}-1.json").read_text().replace(old, new))
    with pytest.raises(UserError, match=f"edited.json: .*{words}"):
        read(path)


def test_galvatrons_profiles_give_its_figures(shared, tmp_path):
    folder = shared / "galvatron"
    files = sorted([*folder.glob("hardware/*"), *folder.glob("models/*hidden4096*")], reverse=True)
    hardware, measurements = read(*files)
    bandwidths = json.loads((folder / "hardware/allreduce_bandwidth_2nodes_8gpus_per_node.json").read_text())
    for devices in (2, 4, 8):
        seconds = Traffic(hardware).seconds("all_reduce", 1e12, Group(devices, 16 // devices))
        rate = 1e9 * bandwidths[f"allreduce_size_{devices}_consec_0"]
        assert seconds == pytest.approx(2 * (devices - 1) / devices * 1e12 / rate, rel=1e-3)
    assert Traffic(hardware).seconds("send", 1e12, Group(2, 8)) == pytest.approx(1e3 / 7.96595, rel=1e-3)
    assert hardware.overlap_slowdown == pytest.approx(1.146, abs=1e-3)
    parts = CostModel(load_config("gpt3_6_7b"), hardware, measurements)
    assert parts.layer(parts.shard(LayerStrategy(), 1, 2)).compute == pytest.approx(2 * 3 * 4.62435e-3, rel=1e-4)
    assert parts.layer(parts.shard(LayerStrategy(2), 2, 3)).kept == pytest.approx(3 * 176.1565 * 2**20, rel=1e-4)

    _, usable = read(*folder.glob("models/memory*hidden1600*"), config=load_config("gpt2_1558m"))  # with 25 heads
    assert {found.tensor for found in usable} == {1}
    with pytest.raises(UserError, match=r"made with model\.hidden_size=2560"):
        read(*folder.glob("models/computation*hidden2560*"))
    shutil.copy(next(folder.glob("models/memory*hidden2560*")), tmp_path / "renamed.json")
    with pytest.raises(UserError, match="made with layer_parameters"):
        read(tmp_path / "renamed.json")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"allreduce_size_2_consec_1": -1}, "must be above 0"),
        ({"allreduce_size_2_consec_1": 1, "allreduce_size_two": 1}, "is none of"),
        ({"layernum[6]_bsz2": 80}, "no layertype_0"),
        ({"layertype_0": 1, "layertype_1": 2}, "one type of layer"),
        ({"layertype_0": {"parameter_size": 768, "tp_activation_per_bsz_dict": [1]}}, "each tensor degree"),
    ],
)
def test_a_faulty_galvatron_profile_is_refused_by_name(tmp_path, content, words):
    (tmp_path / "theirs.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"theirs.json: .*{words}"):
        read(tmp_path / "theirs.json")
