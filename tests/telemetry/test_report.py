import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from jaxgpt.cli import main
from jaxgpt.telemetry.report.charts import thinned
from jaxgpt.telemetry.report.run import read_runs

RUN = Path(__file__).resolve().parents[1] / "run" / "format1"
HOSTILE = "<img src=x onerror=alert(1)> $\\frac$ &amp; é"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []


def copy(folder, lines=None, **groups):
    folder.mkdir(parents=True)
    content = json.loads((RUN / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(content | {g: content[g] | new for g, new in groups.items()}))
    shutil.copy(RUN / "metrics.jsonl", folder)
    if lines is not None:
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


def report(*words):
    assert main(["report", *map(str, words)]) == 0
    return Page(words[0] / "report.html")


def test_a_run_gets_a_self_contained_page_without_jax(tmp_path):
    run = copy(tmp_path / "run")
    code = "import sys; from jaxgpt.cli import main; main(['report', sys.argv[1]]); assert 'jax' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, run], capture_output=True, text=True, check=True)
    assert done.stdout == f"{run / 'report.html'}\n"
    page, last = Page(run / "report.html"), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert {"6 of 6", f"{last['loss']:.4f}", "Training loss", "Learning rate", "Where the time went"} <= set(page.texts)
    assert page.tags.count("svg") == page.tags.count("figure") == 5
    assert all(link.startswith("#") for link in page.links)


def test_runs_side_by_side_with_names_that_stay_text(tmp_path):
    lines = [
        {"step": 1, "loss": None, "loss_scale": 4096.0, "mfu": 0.41, "consumed_samples": 16},
        {"step": 2, "loss": 2.0, "loss_scale": 2048.0, "mfu": 0.43, "consumed_samples": 32},
        {"step": 3, "valid_loss": 3.0, f"valid_loss/{HOSTILE}": 3.5},
    ]
    pipeline = {"schedule": "1f1b", "stages": 4, "micro_batches": 64, "virtual_stages": 1}
    changes = {"train": {"global_batch_size": 16}, "data": {"path": HOSTILE}, "run": {"pipeline": pipeline}}
    first, second = copy(tmp_path / "a" / "run"), copy(tmp_path / HOSTILE / "run", lines, **changes)
    (second / "sample.txt").write_text(f"</pre><script>{HOSTILE}")
    page = report(first, second)
    assert not {"script", "img"} & set(page.tags)
    expected = {"a/run", f"{HOSTILE}/run", f"</pre><script>{HOSTILE}", f"Validation loss on {HOSTILE}", "42.0%"}
    assert expected | {"Loss scale", "tokens"} <= set(page.texts)
    differences = page.texts[page.texts.index("How the configs differ") + 3 : page.texts.index("All settings")]
    assert differences == ["data.path", "text.txt", HOSTILE, "train.global_batch_size", "8", "16"]
    assert any(text.startswith(f"1f1b pipeline, idle {3 / 67:.1%}") for text in page.texts)
    assert read_runs([second])[0].tokens_at(np.array([1, 3])).tolist() == [16 * 8, 48 * 8]


def test_a_run_in_progress(tmp_path, capsys):
    run = copy(tmp_path / "run", [])
    assert "No step has been logged yet." in report(run).texts
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": null}\nlost\n{"step": 2, "loss": null}\n{"step": 3, "lo')
    assert "2 of 6" in report(run).texts
    assert "left out 1 lines that are not metrics, from line 2" in capsys.readouterr().err


def test_a_million_steps_keep_their_one_spike():
    steps = np.arange(1.0, 1_000_001)
    losses = np.where(steps == 654_321, 9.0, np.where(steps % 1000, 2.0, np.nan))
    x, mean, least, greatest = thinned(steps, losses)
    assert len(x) == 400
    assert (greatest.max(), abs(x[greatest.argmax()] - 654_321) <= 1250) == (9, True)
    assert (least == 2).all()
    assert mean == pytest.approx(2, abs=0.003)


def test_mistakes_are_named(tmp_path, capsys):
    run = copy(tmp_path / "runs" / "one")
    newer = copy(tmp_path / "newer")
    (newer / "config.json").write_text('{"format": 2}')
    (tmp_path / "my.txt").write_text("the training text")
    for words, message in [
        ([tmp_path / "runs"], f"is not a workdir: it has no run's config.json. These are: {run}."),
        ([tmp_path / "nowhere"], "There is no folder"),
        ([run, "--output", tmp_path / "my.txt"], "would overwrite data"),
        ([newer], "has format 2"),
        ([run, "--output", run / "metrics.jsonl"], "would overwrite data"),
    ]:
        assert main(["report", *map(str, words)]) == 1
        assert message in capsys.readouterr().err


def test_an_output_that_ends_in_a_slash_is_a_folder(tmp_path, capsys):
    assert main(["report", str(copy(tmp_path / "run", [])), f"--output={tmp_path}/pages/"]) == 0
    assert "No step has been logged yet." in Page(tmp_path / "pages" / "report.html").texts
