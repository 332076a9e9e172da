"""What every command shares: how it ends, and where it refuses to write."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxgpt
from jaxgpt.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("some text")


@pytest.mark.parametrize(
    "words",
    [
        "train --workdir=gs://bucket/run",
        "train --workdir=",
        "report . --output=gs://bucket/a.html",
        "preprocess --input a.txt --tokenizer byte --output-prefix gs://bucket/a",
        "data merge a b --output-prefix gs://bucket/a",
        "data samples --config.data.cache_dir=gs://bucket",
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(words, capsys):
    assert main(words.split()) == 1
    assert "must be a path on a local or mounted filesystem" in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("a.txt")]


def test_nor_is_it_in_python():
    with pytest.raises(jaxgpt.UserError, match="local or mounted"):
        jaxgpt.train_model("tiny", "gs://bucket/run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data info ~no-such-user/a", "Your own home folder is ~/"),
        ("preprocess --input a.txt --tokenizer byte --output-prefix a.txt/b/c", "a.txt/b: Not a directory"),
        ("train --workdir=a.txt/run", "a.txt is a file"),
    ],
)
def test_impossible_paths_are_named(words, message, capsys):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "train --workdir=~nobody-here/x",
        "train --config=~nobody-here/x",
        "megatron --print-config --save ~nobody-here/x",
        "preprocess --input ~nobody-here/x --tokenizer byte --output-prefix b",
        "preprocess --input a.txt --tokenizer ~nobody-here/x --output-prefix b",
        "preprocess --input a.txt --tokenizer byte --output-prefix ~nobody-here/x",
        "data samples --workdir ~nobody-here/x",
        "data samples --config.data.path=~nobody-here/x",
        "data merge ~nobody-here/x --output-prefix b",
        "generate --prompt a --model ~nobody-here/x",
        "eval lambada --model a --data ~nobody-here/x",
        "export --model ~nobody-here/x --output b",
        "explain --hlo ~nobody-here/x",
        "bench train --config.parallel.strategy=~nobody-here/x",
        "report ~nobody-here/x",
    ],
)
def test_an_unknown_users_home_is_named(words, capsys):
    assert main(words.split()) == 1
    assert "~nobody-here/x starts with ~nobody-here, and there is no such user" in capsys.readouterr().err


def test_no_module_expands_a_path_by_itself():
    """pathlib's own error is a RuntimeError that names no path."""
    sources = Path(jaxgpt.__file__).parent.rglob("*.py")
    expanding = [file.parts[-2:] for file in sources if ".expanduser()" in file.read_text("utf-8")]
    assert expanding == [("util", "paths.py")]


def test_help_for_a_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["help", "eval", "perplexity"])
    assert "--stride" in capsys.readouterr().out


def version_into(output):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "jaxgpt", "--version"]
    done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment)
    return done.returncode, done.stderr


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        assert version_into(closed) == (141, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_result_that_cannot_be_written_is_an_error():
    with Path("/dev/full").open("w") as full:
        advice = "Can't write the output: No space left on device. Make room, or write elsewhere."
        assert version_into(full) == (1, f"jaxgpt: error: {advice}\n")


def test_a_flag_of_another_action_is_not_suggested_for_itself(capsys):
    assert main(["bench", "train", "--target=h100"]) == 1
    assert "--target belongs to another" in capsys.readouterr().err


def test_a_files_name_reaches_no_stream_with_its_escape_codes(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "\x1b[2Jcafé.txt").write_text("some text")
    monkeypatch.setattr(sys, "stdout", ascii_only := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["preprocess", f"--input={text}", f"--output-prefix={text}", "--tokenizer=byte"]) == 0
    assert b"[2Jcaf\\xe9" in ascii_only.buffer.getvalue() and b"\x1b" not in ascii_only.buffer.getvalue()
    assert main(["data", "info", f"{text}.missing"]) == 1
    assert "\N{REPLACEMENT CHARACTER}[2Jcafé" in capsys.readouterr().err
