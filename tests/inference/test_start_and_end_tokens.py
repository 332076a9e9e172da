"""A document's start and end tokens, from preprocessing through training to prompts and export."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers

import jaxgpt
from jaxgpt.config import DataConfig
from jaxgpt.data.chat.template import ChatTemplate, for_training
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.perplexity import open_tokens
from jaxgpt.run.models import open_model
from jaxgpt.run.start import find_start
from jaxgpt.run.vocabulary import from_model
from tests.data.support import documents_of, everything, json_lines, write_dataset
from tests.data.tokenizer_folders import write_words
from tests.inference.reference import Reference, write_folder
from tests.run.runs import open_run_data
from tests.support import model_settings, small_config, small_flags

FIRST_RELEASE = Path(__file__).parents[1] / "run" / "format1"
LLAMA = Reference("llama")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model whose tokenizer adds a start token."""
    folder = write_words(write_folder(tmp_path_factory.mktemp("base"), "llama", eos_token_id=[2, 4]))
    (folder / "text.jsonl").write_text(json_lines(["a b c", "", "d e"] * 20))
    for name, document in (("with", [1, 5, 6, 7, 2]), ("without", [5, 6, 7, 2])):  # with no record, like Megatron's
        write_dataset(folder / name, [document] * 40)
    return folder


def configured(path, **settings):
    return small_config(**{"data__path": str(path), "data__split": "1,0,0", "train__eval_iters": 0} | settings)


def test_preprocess_writes_a_start_token_or_says_that_it_does_not(base, tmp_path, command):
    words = ["preprocess", "--input", base / "text.jsonl", "--output-prefix", tmp_path / "out", "--append-eod"]
    command(*words, "--tokenizer", base)
    assert "'<s>' (id 1)" in command.log and "--prepend-bos" in command.log
    assert documents_of(tmp_path / "out_text_document")[:2] == [[5, 6, 7, 2], [8, 9, 2]]
    assert "start token 1 prepended" in command(*words, "--tokenizer", base, "--prepend-bos")
    assert documents_of(tmp_path / "out_text_document")[:2] == [[1, 5, 6, 7, 2], [1, 8, 9, 2]]
    assert "has none" in command(*words, "--tokenizer", "byte", "--prepend-bos", fails=True)


def test_a_long_document_gets_one_start_token(base, tmp_path, command):
    (tmp_path / "a.txt").write_text("a b " * 100_000)
    command(
        "preprocess",
        "--input",
        tmp_path / "a.txt",
        "--output-prefix",
        tmp_path / "a",
        "--tokenizer",
        base,
        "--prepend-bos",
    )
    assert documents_of(tmp_path / "a_text_document") == [[1, *[5, 6] * 100_000]]


@pytest.mark.parametrize(
    ("names", "is_from_model", "asked", "start", "warning"),
    [
        ("text.jsonl", False, None, (), ""),
        ("text.jsonl", False, True, (1,), ""),
        ("text.jsonl", True, None, (1,), ""),
        ("text.jsonl", True, False, (), "trains without it, as data.prepend_bos says"),
        ("with", False, None, (1,), ""),
        ("with text.jsonl", False, None, (1,), ""),
        ("with", False, False, (), "begin with the start token"),
        ("without", False, True, (1,), "have no start token"),
        ("without", True, None, (), "trains without it, as its data is"),
        ("with without", False, None, (), "begin with the start token"),
        ("with without", True, None, (1,), "have no start token"),
    ],
)
def test_a_new_run_settles_its_start_token(base, caplog, names, is_from_model, asked, start, warning):
    source = {"checkpoint__init_from" if is_from_model else "data__tokenizer": str(base)}
    config = configured(" ".join(str(base / name) for name in names.split()), data__prepend_bos=asked, **source)
    assert find_start(config, None).tokenizer.start_tokens == start
    caplog.clear()
    tokens = everything(open_run_data(config).train)
    warnings = " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert warning in warnings if warning else not warnings
    if "text.jsonl" in names:
        assert set(tokens[:, :-1][tokens[:, 1:] == 8]) == set(start or [2])


def test_a_run_hands_on_all_that_its_tokenizer_came_with(base, tmp_path, command):
    source, run, output = shutil.copytree(base, tmp_path / "source"), tmp_path / "run", tmp_path / "output"
    data = {"data__path": base / "text.jsonl", "data__split": "1,0,0", "train__eval_iters": 0, "train__iters": 1}
    flags = [flag for flag in small_flags(**data) if "model." not in flag]
    command("train", f"--workdir={run}", f"--config.checkpoint.init_from={source}", *flags)
    shutil.rmtree(source)
    for key in ("checkpoint__resume_from", "checkpoint__init_from"):
        config = configured(base / "text.jsonl", **{key: str(run)}).override(
            model_settings(open_model(run).config) | ({"data.tokenizer": str(run)} if "resume" in key else {})
        )
        assert find_start(config, None).tokenizer.start_tokens == (1,)
    command("export", "--model", run, "--output", output)
    for name in ("config.json", "generation_config.json"):
        ids = json.loads((output / name).read_text())
        assert [ids[f"{role}_token_id"] for role in ("bos", "eos", "pad")] == [1, [2, 4], 3]
    before, after = (json.loads((folder / "tokenizer_config.json").read_text()) for folder in (base, output))
    assert before.items() <= after.items()
    assert tokenizers.Tokenizer.from_file(str(output / "tokenizer.json")).encode("a b").ids == [1, 5, 6]
    assert open_model(output).start_tokens == open_model(run).start_tokens == (1,)

    command("export", "--model", run, "--output", tmp_path / "bare", "--no-prepend-bos")
    assert open_model(tmp_path / "bare").start_tokens == ()
    assert json.loads((tmp_path / "bare/config.json").read_text())["bos_token_id"] == 1


def test_prompts_and_evaluation_begin_with_the_start_token(base, tmp_path, command):
    def loss(tokens, targets):
        logits = LLAMA.logits(tokens[:-1])[-targets:]
        return float((np.log(np.exp(logits).sum(-1)) - logits[np.arange(targets), tokens[-targets:]]).mean())

    (tmp_path / "a.jsonl").write_text(json_lines(["a b c"]))
    words = ["--model", base, "--data", tmp_path / "a.jsonl", "--json"]
    assert json.loads(command("eval", "perplexity", *words))["loss"] == pytest.approx(loss([1, 5, 6, 7, 2], 4), 1e-4)
    expected = loss([1, 5, 6, 7], 1)
    assert np.log(json.loads(command("eval", "lambada", *words))["perplexity"]) == pytest.approx(expected, 1e-4)
    command("eval", "perplexity", "--model", base, "--data", base / "without", "--limit", 5)
    assert "was made without one" in command.log
    model = jaxgpt.load_model(base)
    assert model.encode("a b") == [5, 6]
    assert -model.score([" c"], ["a b"])[0].log_probability == pytest.approx(expected, 1e-4)


def test_a_tokenizer_saved_by_the_first_release_has_no_start_token(base, tmp_path):
    shutil.copy(base / "tokenizer.json", tmp_path)
    (tmp_path / "jaxgpt_tokenizer.json").write_text('{"format": 1, "kind": "huggingface", "name": "x", "eod": 2}')
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.start_tokens, tokenizer.bos_tokens, tokenizer.settings["pad_token"]) == ((), (1,), "<pad>")
    assert load_tokenizer(base).serves_for(tokenizer)


def test_format_2_of_a_saved_tokenizer(tmp_path):
    tokenizer = load_tokenizer(Path(__file__).with_name("tokenizer_format2"))
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.start_tokens) == (100, 99, (1,))
    for saved, number in ((tokenizer, 2), (load_tokenizer("100", "null"), 1)):
        saved.save(tmp_path)
        assert json.loads((tmp_path / "jaxgpt_tokenizer.json").read_text())["format"] == number


@pytest.mark.parametrize(("eod", "size"), [(99, 100), (0, 100), (120, 121)])
def test_the_null_tokenizer_with_another_end(tmp_path, command, eod, size):
    (tmp_path / "a.jsonl").write_text(json_lines(["1 2 3"]))
    null = ["--tokenizer-type=NullTokenizer", "--vocab-size=100", f"--null-tokenizer-eod-id={eod}"]
    command("preprocess", "--input", tmp_path / "a.jsonl", "--output-prefix", tmp_path / "a", "--append-eod", *null)
    assert documents_of(tmp_path / "a_text_document") == [[1, 2, 3, eod]]
    start = find_start(
        configured("builtin:mock", data__tokenizer="100", data__tokenizer_type="null", data__eod_id=eod), None
    )
    assert (start.config.model.vocab_size, start.tokenizer.eod) == (size, eod)
    start.tokenizer.save(write_folder(tmp_path / "source", eos_token_id=None))
    command("export", "--model", tmp_path / "source", "--output", tmp_path / "output")
    again = open_model(tmp_path / "output")
    assert (again.tokenizer.vocab_size, again.stop_tokens) == (size, (eod,))


def test_a_resumed_run_may_end_documents_with_an_ordinary_token(tmp_path, command):
    config = jaxgpt.config.load_config(FIRST_RELEASE, {"checkpoint.resume_from": str(FIRST_RELEASE), "data.eod_id": 10})
    find_start(config, None).tokenizer.save(write_folder(tmp_path / "source", eos_token_id=None))
    command("export", "--model", tmp_path / "source", "--output", tmp_path / "output")
    again = open_model(tmp_path / "output").tokenizer
    assert (again.eod, again.decode([97, 10, 256])) == (10, "a\n<|endoftext|>")
    with pytest.raises(UserError, match=r"data\.eod_id=257 is not an id"):
        find_start(config.override({"data.eod_id": 257}), None)


@pytest.mark.parametrize("masks", [False, True])
def test_an_end_token_that_never_occurs_is_reported_for_a_few_datasets(tmp_path, caplog, masks):
    for number in range(30):
        write_dataset(tmp_path / f"d{number}", [[token, 5, 99] for token in range(20)])
    null = {"data__tokenizer": "100", "data__tokenizer_type": "null", "data__eod_mask_loss": masks}
    open_run_data(configured(tmp_path / "d*", **null))
    assert caplog.text.count("set data.eod_id=99") == 3
    assert ("settings may have nothing to act on" in caplog.text) == masks
    caplog.clear()
    open_run_data(configured(tmp_path / "d*", data__eod_id=99, **null))
    assert "end-of-document" not in caplog.text


@pytest.mark.parametrize(
    "words",
    [
        "generate --model absent --prompt a --max-new-tokens 1000000000000",
        "generate --model absent --prompt a --batch-size 1000000000000",
        "eval lambada --model absent --data absent --batch-tokens 1000000000000",
        "preprocess --input absent --output-prefix a --tokenizer byte --workers 1000000",
    ],
)
def test_a_huge_size_is_refused_before_anything_is_opened(command, words):
    assert "at most" in command(*words.split(), fails=True)


def test_huge_texts_and_logits_are_refused(base):
    model = jaxgpt.load_model(base)
    with pytest.raises(UserError, match="16,777,216 characters"):
        model.generate(["a" * (2**24 + 1)])
    with pytest.raises(UserError, match="fewer rows"):
        model.logits(np.broadcast_to(1, (10**10, 32)))


def test_a_flat_file_does_not_say_how_its_documents_begin(base, tmp_path, caplog):
    np.save(tmp_path / "flat.npy", np.tile([1, 5, 6, 7, 2], 1400))
    with open_tokens(str(tmp_path / "flat.npy"), load_tokenizer(base)):
        assert not caplog.records


def test_a_start_token_in_an_inherited_chat_template_is_honoured_or_reported(base, tmp_path, caplog):
    def prompt(template, had_start, prepend_bos):
        tokenizer = load_tokenizer(base).starting_with([1] * had_start)
        for_training(DataConfig(chat=True, chat_template=template), tokenizer)[0].save(tmp_path / "saved")
        model = mock.Mock(tokenizer_source="byte", tokenizer_for_training=lambda: load_tokenizer(tmp_path / "saved"))
        config = small_config(data__chat=True, data__prepend_bos=prepend_bos, model__vocab_size=0)
        return ChatTemplate(from_model(config, model, "run")[1], "").prompt([{"role": "user", "content": "a"}], {})

    without = prompt("builtin:plain", False, None)
    assert prompt("builtin:plain", True, False) == without
    assert prompt("builtin:plain", True, None) == prompt("builtin:plain", False, True) == [1, *without]
    assert "Despite" not in caplog.text
    (tmp_path / "own.jinja").write_text("<s>{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    assert prompt(str(tmp_path / "own.jinja"), True, False)[0] == 1
    assert "Despite data.prepend_bos=false" in caplog.text
