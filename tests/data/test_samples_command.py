import json

import pytest

from jaxgpt.cli import main
from tests.run.runs import Runner, corpus
from tests.support import small_flags


@pytest.fixture
def samples(capsys):
    """The command's output, or its message if it fails."""

    def run(*words, fails=False):
        capsys.readouterr()
        status = main(["data", "samples", *map(str, words)])
        out, log = capsys.readouterr()
        assert status == int(fails), log
        return log if fails else out

    return run


def rows(output):
    return [json.loads(line) for line in output.splitlines()]


def test_it_shows_what_training_saw_even_after_the_run_was_made_longer(samples, tmp_path):
    train, workdir = Runner(corpus(tmp_path / "cats.txt")), tmp_path / "run"
    settings = {"train__eval_iters": 0, "model__hidden_dropout": 0, "model__num_layers": 1, "checkpoint__interval": 0}
    train(workdir, train__iters=15, **settings)
    first = train.rows
    assert rows(samples(*train.flags(train__iters=15, **settings), "--count=120")) == first
    train(workdir, train__iters=40, **settings)
    assert rows(samples("--workdir", workdir, "--count", 320)) == first + train.rows
    assert rows(samples("--workdir", workdir, "--start", 300, "--count", 2)) == train.rows[180:182]
    assert rows(samples(*train.flags(train__iters=40, **settings), "--count=120")) != first


def test_splits_names_and_text(samples, tmp_path):
    for letter in "abcd":
        (tmp_path / f"{letter}.txt").write_text(letter * 99 + "\n")
    flags = small_flags(
        data__train_path=tmp_path / "a.txt", data__valid_path=tmp_path / "[bc].txt", data__test_path=tmp_path / "d.txt"
    )
    for words, letter in [([], "a"), (["--split=valid", "--name=c.txt"], "c"), (["--split", "test"], "d")]:
        (ids,) = rows(samples(*flags, *words, "--start=3"))
        assert len(ids) == 17
        assert set(ids) - {10} == {ord(letter)}
        assert samples(*flags, *words, "--start=3", "--decode") == f"--- sample 3 ---\n{bytes(ids).decode()}\n"
    assert "--name: b.txt, c.txt" in samples(*flags, "--split=valid", fails=True)
    assert "samples 0 to 31" in samples(*flags, "--start=30", "--count=3", fails=True)
    assert "no test samples" in samples(*flags, "--split=test", "--config.train.eval_iters=0", fails=True)
    assert "not a run's workdir" in samples("--workdir", tmp_path, fails=True)
