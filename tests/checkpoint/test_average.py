"""`jaxgpt average`. `average1/` was written by the first version that had it, and must never be made again."""

import json
import shutil
import tracemalloc
from fractions import Fraction
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxgpt.checkpoint import average as averaging
from jaxgpt.checkpoint.array_store import read_tree
from jaxgpt.checkpoint.format import rename_unless_open
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.run.models import open_model
from jaxgpt.util import lazy_arrays
from jaxgpt.util.trees import named_leaves
from tests.inference.reference import random_tensors, read_tensors, write_folder
from tests.run.runs import flip, largest, snapshot

AVERAGE_1 = Path(__file__).with_name("average1")


@pytest.fixture
def average(command, tmp_path):
    def run(*words, output="mean", fails=False):
        text = command("average", "--output", tmp_path / output, "--models", *words, fails=fails)
        return text if fails else tmp_path / output

    return run


def stored(folder):
    """An average's weights, read as the manual says."""
    return {file.stem: np.load(file) for file in (folder / "params").iterdir()}


def assert_mean(found, checkpoints, weights):
    trees = [named_leaves(read_tree(folder / "params")) for folder in checkpoints]
    assert found.keys() == trees[0].keys()
    for name in found:
        expected = np.average(np.array([tree[name] for tree in trees], np.float64), 0, weights)
        np.testing.assert_array_equal(found[name], expected.astype(np.float32), name, strict=True)


def steps(run, *numbers):
    return [run / "checkpoints" / str(number) for number in numbers]


def test_the_newest_checkpoints_with_weights_in_small_pieces(unbroken, average, monkeypatch):
    monkeypatch.setattr(lazy_arrays, "BLOCK_BYTES", 2**13)
    output, used = average(unbroken.workdir, "--last=3", "--weights", 1, 2, 4), steps(unbroken.workdir, 10, 15, 20)
    assert_mean(stored(output), used, [1, 2, 4])
    assert json.loads((output / "average.json").read_text())["models"] == [
        {"model": str(folder), "step": int(folder.name), "weight": weight}
        for folder, weight in zip(used, (1, 2, 4), strict=True)
    ]
    assert list(output.parent.iterdir()) == [output]


def test_every_kind_of_model_in_one_mean(unbroken, average, command, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_arrays, "BLOCK_BYTES", 2**13)
    five, ten, fifteen, twenty = used = steps(unbroken.workdir, 5, 10, 15, 20)
    command("export", "--model", five, "--output", tmp_path / "exported")
    copy = average(ten, output="copy")
    assert "only one model" in command.log
    output = average(tmp_path / "exported", copy, fifteen, twenty, unbroken.workdir)
    assert f"{twenty} is named 2 times" in command.log
    assert_mean(stored(output), used, [1, 1, 1, 2])


def test_the_order_changes_no_bit_and_the_export_is_the_exact_mean(average, command, tmp_path):
    scales = {"a": 1e20, "b": 1.0, "c": -1e20, "d": 0.3}  # even float64 loses the small ones in some orders
    for name, scale in scales.items():
        write_folder(tmp_path / name, "llama", {key: x * scale for key, x in random_tensors("llama").items()})
    one, other = (stored(average(*(tmp_path / name for name in order), output=order)) for order in ("abcd", "acbd"))
    jax.tree.map(np.testing.assert_array_equal, one, other)
    output = average(tmp_path / "b", tmp_path / "d", "--weights", 5, 2)
    command("export", "--model", output, "--output", tmp_path / "exported")
    b, d, found = (read_tensors(tmp_path / name) for name in ("b", "d", "exported"))
    assert found.keys() == b.keys() and open_model(output).model_type == "llama"
    for name in found:
        pairs = zip(b[name].ravel()[:40].tolist(), d[name].ravel()[:40].tolist(), strict=True)
        exact = [float((5 * Fraction(x) + 2 * Fraction(y)) / 7) for x, y in pairs]
        np.testing.assert_array_equal(found[name].ravel()[:40], np.float32(exact))


def test_memory_does_not_grow_with_the_number_of_models(unbroken, tmp_path):
    def peak(count):
        models = [open_model(unbroken.workdir)] * count
        weights = models[0].lazy_weights()
        with mock.patch.object(models[0], "lazy_weights", lambda: weights):
            tracemalloc.start()
            averaging.average_models(models, [2.0] * count, tmp_path / str(count))
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return most

    with mock.patch("jaxgpt.checkpoint.averaged_model.checksums", return_value={}):  # their buffers are larger
        peak(1)
        assert peak(20) - peak(2) < 18 * 257 * 32 * 4 / 3, "a third of the embedding, for each model that was added"


def test_it_evaluates_and_starts_a_run_under_another_layout(train, unbroken, average, command, tmp_path):
    output = average(unbroken.workdir, "--last=2")
    command("export", "--model", output, "--output", tmp_path / "exported")
    ours, theirs = (
        json.loads(command("eval", "perplexity", "--model", model, "--data", train.text, "--limit=40", "--json"))
        for model in (output, tmp_path / "exported")
    )
    assert ours["loss"] == theirs["loss"] < np.log(257)

    class Started(Exception):
        pass

    layout = {"parallel__tensor": 2, "parallel__pipeline": 2, "parallel__zero": 3}
    with mock.patch("jaxgpt.run.training._try_saving", side_effect=Started) as trying, pytest.raises(Started):
        train(tmp_path / "run", checkpoint__init_from=output, **layout)
    _, trainer, state = trying.call_args.args
    jax.tree.map(np.testing.assert_array_equal, named_leaves(trainer.export_state(state)["params"]), stored(output))


def test_it_is_no_run_to_resume(train, tmp_path, capsys):
    folder = shutil.copytree(AVERAGE_1, tmp_path / "mean")
    train(tmp_path / "run", checkpoint__resume_from=folder, status=1)
    train(folder, status=1)
    train.again(folder, status=1)
    assert capsys.readouterr().err.count("give it as checkpoint.init_from") == 3
    assert len(list(folder.rglob("*"))) == len(list(AVERAGE_1.rglob("*")))


def test_the_tokenizer_comes_along_whole(average, command, tmp_path):
    def model(name, tokenizer, **settings):
        tokenizer.save(write_folder(tmp_path / name, "llama", **settings))
        return tmp_path / name

    plain = load_tokenizer("byte").starting_with([256])
    chat = load_tokenizer("byte").starting_with([256])
    chat.settings["chat_template"] = "{{ messages }}"
    first = model("chat", chat, eos_token_id=[256, 10])
    found = open_model(average(first, model("base", plain, max_position_embeddings=8)))
    assert (found.start_tokens, found.stop_tokens, found.config.max_position_embeddings) == ((256,), (256, 10), 8)
    assert found.tokenizer.settings["chat_template"] == "{{ messages }}"
    assert all(words in command.log for words in ("chat template", "end a text", "model.max_position_embeddings"))
    for other, key in [
        (model("bare", load_tokenizer("byte")), "data.prepend_bos"),
        (model("ids", load_tokenizer("256", "null")), "data.tokenizer"),
        (model("stretched", plain, rope_theta=9.0), "model.rotary_base is 500.0 in the first and 9.0 in the other"),
    ]:
        assert key in average(first, other, output="refused", fails=True)


def test_mistakes_are_named_and_leave_nothing(halfway, average, tmp_path):
    tensors = random_tensors("gpt2")
    tensors["transformer.h.1.ln_1.bias"][3] = np.nan
    good, bad = write_folder(tmp_path / "good"), write_folder(tmp_path / "bad", "gpt2", tensors)
    flip(largest(halfway / "checkpoints" / "5" / "params"))
    before = snapshot(tmp_path), set(tmp_path.iterdir())
    for words, output, message in [
        ([halfway, "--last=2"], "mean", "5 is damaged"),
        ([halfway, "--last=3"], "mean", "more than the 2 checkpoints"),
        ([*steps(halfway, 10), good, "--last=2"], "mean", "no model here is a workdir"),
        ([good, bad], "mean", f"In {bad}, layers.attention_norm.bias holds NaN"),
        ([good, bad, "--weights", 1], "mean", "--weights has 1 number for 2 models"),
        ([good, bad, "--weights", 1, "nan"], "mean", "must be a number above 0"),
        ([good], "bad", "is not an empty folder"),
        ([good], "bad/config.json", "is not an empty folder"),
        ([good], "halfway/checkpoints/99", "and prune it"),
    ]:
        assert message in average(*words, output=output, fails=True)
    assert (snapshot(tmp_path), set(tmp_path.iterdir())) == before


def test_inputs_are_held_and_the_output_appears_at_once_over_nothing(halfway, average, tmp_path):
    write = averaging.write_average

    def meanwhile(*arguments):
        assert not any(rename_unless_open(folder, tmp_path / "pruned") for folder in steps(halfway, 5, 10))
        write(*arguments)
        (tmp_path / "mean").mkdir()
        (tmp_path / "mean" / "mine.txt").touch()

    (tmp_path / ".mean.jaxgpt-partial-killed" / "average").mkdir(parents=True)
    with mock.patch.object(averaging, "write_average", meanwhile):
        assert "could not be made" in average(halfway, "--last=2", fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["halfway", "mean"]
    assert [path.name for path in (tmp_path / "mean").iterdir()] == ["mine.txt"]


def test_format_1_reads_and_damage_is_named(average, tmp_path):
    model = open_model(AVERAGE_1)
    assert (model.config.hidden_size, model.tokenizer.vocab_size) == (4, 8)
    jax.tree.map(np.testing.assert_array_equal, named_leaves(model.weights()), stored(AVERAGE_1))
    files = ["params/embedding.tokens.npy", "tokenizer/jaxgpt_tokenizer.json", "average.json"]
    folder = shutil.copytree(AVERAGE_1, tmp_path / "copy")
    for name in files:
        (folder / name).write_bytes((folder / name).read_bytes() + b" ")
        assert f"damaged: {name} is not what was written" in average(folder, fails=True)
    (folder / "average.json").write_text('{"format": 2}')
    assert "Upgrade jaxgpt" in average(folder, fails=True)
