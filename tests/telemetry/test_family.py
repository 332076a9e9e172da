"""The report on a family of runs, on phases, spikes and sources of data."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

from jaxgpt.telemetry.report import curves
from jaxgpt.telemetry.report.family import with_ancestors
from jaxgpt.telemetry.report.run import read_runs
from tests.telemetry.test_report import HOSTILE, RUN, Page, copy, report

ORDER = json.loads((RUN / "config.json").read_text())["run"]["data_order"]


def lines(first, last, tokens=0, each=64):
    steps = range(first + 1, last + 1)
    return [{"step": step, "loss": 10.0 - step, "consumed_tokens": tokens + (step - first) * each} for step in steps]


def parent(folder, step, tokens, key="resume_from", **more):
    place = {"workdir": str(folder), "relative": f"../{folder.name}"}
    return {"parent": {"key": key, **place, "step": step, "consumed_tokens": tokens, **more}}


def after(page, heading, count):
    return page.texts[page.texts.index(heading) + 1 :][:count]


@pytest.fixture
def drawn():
    """The arguments of each chart, which is left blank."""
    with mock.patch.object(curves, "line_chart", return_value="") as chart:
        yield chart.call_args_list


def test_branches_leave_their_parents_on_one_axis_of_tokens(tmp_path, drawn):
    old = tmp_path / "old"
    trunk = copy(old / "trunk", lines(0, 6))
    long = copy(old / "long", lines(4, 7, 256, 128), model={"seq_length": 16}, run=parent(trunk, 4, 256))
    chat = copy(old / "chat", lines(0, 2), run=parent(long, 6, 512, "init_from"), data={"path": HOSTILE})
    copy(old / "more", lines(1, 3, 64), run=parent(chat, 1, 64, move="cooldown --steps=2"))
    copy(old / "other", lines(2, 3, 128), run=parent(trunk, 2, 128))
    new = old.rename(tmp_path / "new")
    page = report(new / "more", new / "other")
    losses, axis, _ = drawn[0].args
    assert (axis.name, axis.low, axis.high) == ("tokens", 64, 704)
    assert [(curve.x.tolist(), curve.fork) for curve in losses] == [
        ([64, 128, 192, 256, 320, 384], None),
        ([384, 512, 640], (256, 6.0)),
        ([576, 640], (512, 4.0)),
        ([640, 704], (576, 9.0)),
        ([192], (128, 8.0)),
    ]
    assert after(page, "What changed", 6) == ["long", "trunk", "4", "256", "resume_from", "model.seq_length: 8 → 16"]
    assert {f"data.path: text.txt → {HOSTILE}", "branch cooldown --steps=2"} <= set(page.texts)
    assert "img" not in page.tags


def test_a_parent_is_found_by_its_whole_path_when_the_child_has_moved(tmp_path):
    trunk = copy(tmp_path / "trunk")  # of version 0.1.0
    child = copy(tmp_path / "moved" / "child", [], run=parent(trunk, 3, 192))
    copy(tmp_path / "moved" / "trunk", model={"hidden_size": 1024})
    found = with_ancestors(read_runs([child, child]))
    assert [(run.name, run.step) for run in found] == [("trunk", 6), ("moved/child", 3)]


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        (None, "is gone"),
        ({"lines": lines(0, 1)}, "now holds another run"),
        ({"lines": lines(0, 6, each=32)}, "now holds another run"),
        ({"lines": [line | {"loss": 1.0} for line in lines(0, 6)]}, "now holds another run"),
        ({"lines": lines(0, 6), "run": {"data_order": ORDER | {"seed": 99}}}, "now holds another run"),
    ],
    ids=["gone", "shorter", "other tokens", "other losses", "other data"],
)
def test_a_parent_that_is_no_longer_there_is_not_drawn(tmp_path, command, drawn, now, fault):
    trunk = copy(tmp_path / "trunk", **now) if now else tmp_path / "trunk"
    proof = json.dumps(lines(0, 4)[-1]) + "\n"
    child = copy(tmp_path / "child", lines(4, 6, 256), run=parent(trunk, 4, 256, metrics_line=proof))
    command("report", child)
    assert f"{trunk}, which {fault}" in command.log
    assert f"{trunk}, which {fault}" in Page(child / "report.html").texts
    assert len(drawn[0].args[0]) == 1


def test_two_runs_that_name_each_other(tmp_path):
    for name, other in ("ab", "ba"):
        copy(tmp_path / name, lines(0, 6), run=parent(tmp_path / other, 2, 128, "init_from"))
    b, a = with_ancestors(read_runs([tmp_path / "a", tmp_path / "b"]))
    assert (a.parent, b.parent, a.earlier_tokens) == (b, None, 128)


def test_phases_are_marked_and_tokens_follow_each_length(tmp_path, drawn):
    order = ORDER | {"seq_length": 32, "earlier": [ORDER]}
    phases = [{"step": 3, "consumed_tokens": 192, "seq_length": 32}]
    logged = [{"step": 2, "loss": 3.0, "consumed_samples": 16}, *lines(3, 5, 192, 256)[1:]]  # the first is 0.1.0's
    run = copy(
        tmp_path / "run", logged, model={"seq_length": 32}, run={"data_order": order, "history": {"phases": phases}}
    )
    assert after(report(run), "What changed", 4) == ["run", "3", "192", "a new phase"]
    assert "model.seq_length was 8 and is now 32" in Page(run / "report.html").texts
    assert [place for place, _ in drawn[0].args[1].phases] == [192]
    assert read_runs([run])[0].tokens_at(np.arange(1, 7)).tolist() == [64, 128, 192, 448, 704, 960]


def test_spikes_bits_per_byte_and_layers(tmp_path):
    peaks = {50: 9.0, 60: 7.0, 200: None}
    layers = {f"grad_norm/{part}": 1.0 for part in ("embedding", "head", *(f"layer_{n}" for n in range(12)))}
    logged = [
        {"step": step, "loss": 2.0, "loss_max": peaks.get(step, 2.1), "loss_max_step": step - 3, **layers}
        for step in range(10, 300, 10)
    ]
    logged.append({"step": 290, "valid_bits_per_byte": 0.75, "valid_bits_per_byte/code": 0.5})
    with mock.patch.object(curves, "line_chart", wraps=curves.line_chart) as chart:
        page = report(copy(tmp_path / "run", logged))
    assert after(page, "Usual", 8) == ["run", "47", "9.0000", "2.1000", "run", "197", "not finite", "2.1000"]
    (loss,) = chart.call_args_list[0].args[0]
    assert loss.peaks.x[np.nanargmax(loss.peaks.y)] == 47
    assert {"0.7500", "Validation bits per byte on code", "Gradient norm", "layer 11", "head"} <= set(page.texts)
    assert page.tags.count("figure") == 4


def test_thousands_of_sources_fit_a_short_table(tmp_path, drawn):
    sizes = [1000] * 1999 + [10]
    datasets = [{"path": f"s{n}", "fingerprint": str(n), "tokens": size} for n, size in enumerate(sizes)]
    facts = {"data_order": ORDER | {"datasets": datasets, "weights": [1 / 2000] * 2000}, "end_sample": 22_000}
    facts["history"] = {"skips": [[0, 2000]]}
    page = report(copy(tmp_path / "run", [{"step": 1, "loss": 1.0, "consumed_samples": 6000}], run=facts))
    assert after(page, "Epochs planned", 6) == ["s1999", "10", "16", "1.6", "80", "8"]
    assert after(page, "the other 1,981, none more repeated", 5) == ["1.981M", "31.7k", "0.016", "158.5k", "0.08"]
    assert any(text.startswith("By its end, this run reads s1999 8 times.") for text in page.texts)


def test_what_real_runs_record_is_enough(train, unbroken, tmp_path, drawn):
    trunk = shutil.copytree(unbroken.workdir, tmp_path / "trunk")
    child = train(tmp_path / "child", checkpoint__resume_from=trunk / "checkpoints" / "15", train__exit_at_iter=16)
    page = report(child)
    assert after(page, "What changed", 5) == ["child", "trunk", "15", "1.92k", "resume_from"]
    assert drawn[0].args[0][1].x.tolist() == [16 * 8 * 16] and "2.048k" in after(page, "Data", 30)
    metrics = trunk / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('_loss": ', '_loss": 1').replace('"loss": ', '"loss": 1'))
    assert f"{trunk}, which now holds another run" in report(child).texts
