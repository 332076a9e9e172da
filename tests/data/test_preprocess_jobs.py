"""`preprocess` when it is killed, and when it is divided among jobs."""

import fcntl
import gzip
import json
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from jaxgpt.cli import main
from jaxgpt.data import journal
from jaxgpt.data import preprocess as pipeline
from jaxgpt.errors import UserError
from tests.data.support import files_of, json_lines, run_data

OUT = "out_text_document"
FLAGS = ("--input", "in/*", "--append-eod", "--skip-bad-lines", "--workers", 1)
KILLED_AFTER_A_SAVE = """
import os, signal, sys
from jaxgpt.cli import main
from jaxgpt.data import journal, preprocess

journal._SAVE_SECONDS, preprocess._BATCH_PIECES, save = 0, 10, journal.Journal.save

def save_or_die(self, position):
    if position.file == 3:
        self.writers[0].sync()  # more than the journal knows of
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, position)

journal.Journal.save = save_or_die
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _inputs(preprocess, prose, monkeypatch):
    monkeypatch.setattr(journal, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(pipeline, "_BATCH_CHARACTERS", 1500)
    monkeypatch.setattr(pipeline, "_PIECE_CHARACTERS", 700)
    lines = prose.split("\n")
    Path("in").mkdir()
    Path("in/a.jsonl").write_text("bad\n" + json_lines(lines[:60]) + "bad\n" + json_lines(lines[60:120]), "utf-8")
    Path("in/b.jsonl").touch()
    Path("in/c.jsonl.gz").write_bytes(gzip.compress((json_lines(lines[120:200]) + "bad\n").encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": lines[200:260]}), "in/d.parquet")
    Path("in/e.txt").write_text(prose[:7000], "utf-8")


@pytest.fixture
def interrupted(monkeypatch):
    """Runs the command until that many batches are saved and one more is written. Gives its exit status."""

    def run(saves, *words, tokenizer="byte"):
        left, save = iter(range(saves)), journal.Journal.save

        def save_or_stop(self, position):
            if next(left, None) is None:
                raise KeyboardInterrupt
            save(self, position)

        with monkeypatch.context() as patch:
            patch.setattr(journal.Journal, "save", save_or_stop)
            return main(list(map(str, ["preprocess", "--output-prefix", "out", "--tokenizer", tokenizer, *words])))

    return run


def test_it_goes_on_after_sigkill(preprocess, monkeypatch):
    preprocess(*FLAGS, "--output-prefix", "whole")
    monkeypatch.setattr(pipeline, "_PIECE_CHARACTERS", 1 << 16)  # as in the other process
    words = ["preprocess", "--output-prefix", "web/out", "--tokenizer", "byte", *map(str, FLAGS)]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AFTER_A_SAVE, *words], check=False).returncode == -signal.SIGKILL
    )
    with pytest.raises(UserError, match="partial is unfinished"):
        run_data("web")
    with Path(f"web/{OUT}.journal.partial").open("a") as file:
        file.write('\n{"format": 1, "ke')
    assert preprocess(*FLAGS, "--output-prefix", "web/out")["skipped_lines"] == 3
    assert "Resuming" in preprocess.log
    assert files_of(f"web/{OUT}") == files_of("whole_text_document")
    assert not list(Path("web").glob("*.partial"))


def test_stopping_after_every_batch_changes_no_byte(preprocess, interrupted, sentencepiece_model, capsys):
    Path("a.model").write_bytes(sentencepiece_model("bpe"))
    preprocess(*FLAGS, "--prepend-bos", "--output-prefix", "whole", tokenizer="a.model")
    statuses = iter(lambda: interrupted(1, *FLAGS, "--prepend-bos", "--json", tokenizer="a.model"), 0)
    assert 10 < len(list(zip(statuses, range(50), strict=False))) < 50  # so each went on from the last
    assert json.loads(capsys.readouterr().out)["skipped_lines"] == 3
    assert files_of(OUT) == files_of("whole_text_document")


def test_several_keys_go_on_together(preprocess, interrupted, prose):
    rows = (json.dumps({"text": line, "title": line[:9]}) for line in prose[:9000].split("\n"))
    Path("two.jsonl").write_text("\n".join(rows))
    flags = "--input", "two.jsonl", "--json-keys", "text", "title"
    preprocess(*flags, "--output-prefix", "whole")
    assert interrupted(3, *flags) == 130
    preprocess(*flags)
    assert "Resuming" in preprocess.log
    assert all(files_of(f"out_{key}_document") == files_of(f"whole_{key}_document") for key in ("text", "title"))


@pytest.mark.parametrize("change", ["input", "setting", "lost"])
def test_nothing_is_resumed_into_a_mix(preprocess, interrupted, change):
    assert interrupted(3, *FLAGS) == 130
    flags = [flag for flag in FLAGS if (flag, change) != ("--append-eod", "setting")]
    if change == "input":
        Path("in/a.jsonl").write_bytes(Path("in/a.jsonl").read_bytes().replace(b"a", b"b"))
    if change == "lost":
        next(Path().glob("*.bin.*.partial")).write_bytes(b"")
    preprocess(*flags)
    assert "starts from the beginning" in preprocess.log
    preprocess(*flags, "--output-prefix", "whole")
    assert files_of(OUT) == files_of("whole_text_document")
    assert not list(Path().glob("*.partial"))


def test_a_second_writer_is_refused_and_harms_nothing(preprocess, interrupted):
    interrupted(3, *FLAGS)
    with Path(f"{OUT}.journal.partial").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another process is writing" in preprocess(*FLAGS, fails=True)
    preprocess(*FLAGS)
    assert "Resuming" in preprocess.log


@pytest.mark.parametrize(("jobs", "inputs"), [(1, "in/*"), (3, "in/*"), (12, "in/*"), (4, "in/a.jsonl")])
def test_jobs_give_a_single_runs_bytes(preprocess, interrupted, command, jobs, inputs):
    flags = "--input", inputs, *FLAGS[2:]
    whole = preprocess(*flags)
    if jobs == 3:  # a job that starts inside a file goes on too
        assert interrupted(2, *flags, "--output-prefix", "web/", "--job", "1/3") == 130
    results = [preprocess(*flags, "--output-prefix", "web/", "--job", f"{n}/{jobs}") for n in range(jobs)]
    assert sum(result["skipped_lines"] for result in results) == whole["skipped_lines"]
    assert jobs != 4 or [result["datasets"][0]["documents"] for result in results] == [30] * 4
    command("data", "merge", "web", "--output-prefix", "merged")
    assert files_of("merged") == files_of(OUT)
    assert Path("merged.jaxgpt.json").read_text() == Path(f"{OUT}.jaxgpt.json").read_text()
    assert run_data("web").train.parts[0].dataset.fingerprint == run_data(OUT).train.parts[0].dataset.fingerprint


def test_jobs_that_do_not_fit_together_are_named(preprocess, command):
    def job(share):
        preprocess(*FLAGS, "--output-prefix", "web/part", "--job", share)

    job("0/3")
    job("1/3")
    with pytest.raises(UserError, match=r"lacks the output of job 2 of 3\. Run .* --job 2/3"):
        run_data("web")
    Path("some.txt").write_text("web/*.idx")
    for words in (["list:some.txt"], Path("web").iterdir()):
        command("data", "merge", *words, "--output-prefix", "merged")
        assert "lacks the output of job 2" in command.log
    command("data", "samples", "--config.data.train_path=web/*.idx")
    assert command.log.count("lacks the output of job 2") == 1
    Path("in/b.jsonl").write_text(json_lines(["late"]))
    job("2/3")
    with pytest.raises(UserError, match=r"part_job00002of00003_text_document had different inputs"):
        run_data("web")
    job("0/1")
    with pytest.raises(UserError, match="outputs of 1 jobs and of 3"):
        run_data("web")
    for share in ("3/3", "1", "/8"):
        assert "I from 0 to N - 1" in preprocess(*FLAGS, "--job", share, fails=True)
    assert "standard input has none" in preprocess("--input", "-", "--job", "0/2", fails=True)


@pytest.mark.parametrize(("prefix", "by_shell"), [("in/out", False), ("./in/", True)])
def test_outputs_among_the_inputs_are_not_read(preprocess, interrupted, command, prefix, by_shell):
    def flags(job):
        words = [*sorted(Path("in").iterdir()), "in/job00000of00002_text_document.idx.0123abcd.partial"]
        return "--input", *(words if by_shell else ["in/*"]), *FLAGS[2:], "--output-prefix", prefix, "--job", job

    preprocess(*FLAGS)
    assert interrupted(2, *flags("1/2")) == 130
    preprocess(*flags("0/2"))
    preprocess(*flags("1/2"))
    assert "Resuming" in preprocess.log
    command("data", "merge", "in/*.idx", "--output-prefix", "merged")
    assert files_of("merged") == files_of(OUT)
    assert "own output" in preprocess("--input", "in/*.idx", "--output-prefix", prefix, fails=True)
