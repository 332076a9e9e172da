import copy
import dataclasses
import json

import jax
import numpy as np
import pytest

from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.data.tokenizer_types import HuggingFaceTokenizer, byte_level_bpe
from jaxgpt.inference.lambada import evaluate_lambada
from jaxgpt.inference.network import Network
from jaxgpt.inference.score import Request, score, windows
from jaxgpt.inference.text import split_pair
from jaxgpt.run.models import open_model
from tests.inference.reference import CONTEXT, EOD, VOCABULARY, Reference, random_tensors, write_folder

LLAMA = Reference("llama")
ONE_ROW_EACH = f"--batch-tokens={CONTEXT}"


@pytest.fixture
def evaluate(folder, command):
    def run(task, data, *words, fails=False):
        words = ["eval", task, "--model", folder("llama"), "--tensor=2", "--data", data, ONE_ROW_EACH, *words]
        return command(*words, fails=True) if fails else json.loads(command(*words, "--json"))

    return run


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_windows_score_every_token_once():
    for length, first, context, stride in np.random.default_rng(0).integers(1, 20, (300, 4)).tolist():
        spans = list(windows(length, first, context, min(stride, context)))
        assert [token for _, stop, targets in spans for token in range(stop - targets, stop)] == [*range(first, length)]
        assert all(targets < stop - start == min(context + 1, stop) for start, stop, targets in spans)


def test_texts_that_share_a_row_score_as_they_do_alone(llama):
    rng, requests = np.random.default_rng(0), []
    for length in [CONTEXT + 1, 2, *rng.integers(2, CONTEXT, 21)]:
        targets = int(rng.integers(1, length))
        tokens = rng.integers(VOCABULARY, size=length - 1).tolist()
        requests.append(Request(np.array(tokens + LLAMA.greedy(tokens, 1)), targets))
    done = []
    for request, found in zip(requests, score(llama, requests, CONTEXT, done.append), strict=True):
        logs, is_greedy = LLAMA.scores(*request)
        np.testing.assert_allclose(found.log_probabilities, logs, atol=1e-4)
        np.testing.assert_array_equal(found.is_greedy, is_greedy)
    assert sum(done) == len(requests) > 4 * len(done) > 4


def test_padding_of_the_vocabulary_is_never_predicted(tmp_path):
    tensors = random_tensors("gpt2")
    tensors["transformer.ln_f.weight"][:], tensors["transformer.ln_f.bias"][:] = 0, 1
    tensors["transformer.wte.weight"][:] = -1  # every real logit is -32, and the padding's would be 0
    network = open_model(write_folder(tmp_path, "gpt2", tensors)).network(tensor=4)
    (found,) = score(network, [Request(np.array([5, 0, 200]), 2)])
    np.testing.assert_allclose(found.log_probabilities, -np.log(257), rtol=1e-5)
    assert found.is_greedy.tolist() == [True, False]  # a tie goes to the first, as with argmax


def test_lambada_counts_each_passage_once(evaluate, tmp_path):
    """Words of one to three tokens: right, wrong at the start, or wrong at the end."""
    rng, passages = np.random.default_rng(0), []
    for number in range(23):
        context = bytes(rng.integers(97, 123, rng.integers(3, 45)).tolist()) + b" " + b"xy"[: number % 3]
        last = int(LLAMA.logits(list(context[-CONTEXT:]))[-1].argmax())
        passages.append((context + bytes([last if 32 < last < 127 else 122])).decode())
    found = [LLAMA.scores(list(p.encode())[-CONTEXT - 1 :], len(p) - p.rindex(" ")) for p in passages]
    data = write_lines(tmp_path / "passages.jsonl", passages)
    for mode, part in (("strict", slice(None)), ("last-token", slice(-1, None))):
        result = evaluate("lambada", data, "--mode", mode)
        correct = sum(is_greedy[part].all() for _, is_greedy in found)
        assert (result["correct"], result["total"], result["accuracy"]) == (correct, 23, correct / 23)
        assert np.log(result["perplexity"]) == pytest.approx(-np.mean([logs[part].sum() for logs, _ in found]), 1e-5)
    assert result["correct"] > result["modes"]["strict"]["correct"]
    assert evaluate("lambada", data, "--limit=20")["total"] == 20


def test_strict_needs_every_token_of_the_word(llama):
    class Ids:
        """Each letter is a token, and the space is none."""

        def encode(self, text):
            return [ord(letter) - 0x4E00 for letter in text if letter != " "]

        def encode_batch(self, texts):
            return list(map(self.encode, texts))

    context = list(range(20))
    right = LLAMA.greedy(context, 3)
    wrong_first = [right[0] + 1, *LLAMA.greedy([*context, right[0] + 1], 2)]
    words = [right, right[:1], wrong_first, [*right[:2], right[2] + 1]]
    passages = [" ".join("".join(chr(0x4E00 + token) for token in part) for part in (context, w)) for w in words]
    result = evaluate_lambada(llama, Ids(), passages, CONTEXT)
    assert (result["strict"]["correct"], result["last-token"]["correct"]) == (2, 3)


def test_a_continuation_has_the_tokens_that_it_has_after_its_context(tmp_path, sentencepiece_model):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model("bpe"))
    pieces = load_tokenizer(tmp_path)
    assert split_pair(pieces, "the cat", " sat") == (pieces.encode("the cat"), pieces.encode("sat"))
    merging = HuggingFaceTokenizer("ab", byte_level_bpe({"a": 0, "b": 1, "ab": 2}, [("a", "b")]), None)
    assert split_pair(merging, "a", "b") == ([0], [1])


def expected_loss(tokens, context, stride):
    """A token at a time: it sees the window in which it first appears."""
    logs = []
    for place in range(1, len(tokens)):
        last = min(context + max(-(-(place - context) // stride), 0) * stride, len(tokens) - 1)
        logs.append(LLAMA.scores(tokens[max(last - context, 0) : place + 1], 1)[0][0])
    return -np.mean(logs)


@pytest.mark.parametrize(("context", "stride"), [(None, None), (None, 7), (20, 20)])
def test_perplexity_of_text(evaluate, tmp_path, context, stride):
    text = "So shaken as we are, so wan with care,\nFind we a time for frighted peace to pant. É\n" * 2
    (tmp_path / "play.txt").write_text(text, encoding="utf-8")
    flags = [f"--{name}={value}" for name, value in (("context", context), ("stride", stride)) if value]
    result, tokens = evaluate("perplexity", tmp_path / "play.txt", *flags), list(text.encode())
    assert result["tokens"] == len(tokens) - 1
    assert result["loss"] == pytest.approx(expected_loss(tokens, context or CONTEXT, stride or CONTEXT), 1e-5)
    assert result["perplexity"] == pytest.approx(np.exp(result["loss"]))


def test_json_lines_and_their_indexed_dataset_are_one_stream(evaluate, command, tmp_path):
    texts = ["The first document.", "A second one, which is longer than the context is.", "Third."]
    lines = write_lines(tmp_path / "documents.jsonl", texts)
    command("preprocess", "--input", lines, "--output-prefix", tmp_path / "d", "--tokenizer=byte", "--append-eod")
    result = evaluate("perplexity", lines)
    assert evaluate("perplexity", tmp_path / "d_text_document") == result
    tokens = [token for text in texts for token in (*text.encode(), EOD)]
    assert result["loss"] == pytest.approx(expected_loss(tokens, CONTEXT, CONTEXT), 1e-5)
    assert evaluate("perplexity", tmp_path) == result
    np.array(tokens, np.uint16).tofile(tmp_path / "flat.bin")
    assert evaluate("perplexity", f"uint16:{tmp_path}/flat.bin") == result
    assert evaluate("perplexity", lines, "--limit=40")["tokens"] == 39


def test_bad_input_is_refused(evaluate, command, tmp_path):
    lines = write_lines(tmp_path / "lines.jsonl", ["1 2", "300"])
    assert "line 2: a passage needs a space" in evaluate("lambada", lines, fails=True)
    assert "has no passages" in evaluate("lambada", write_lines(tmp_path / "none.jsonl", []), fails=True)
    for flag, cause in (
        ("--stride=33", "skips tokens"),
        ("--stride=0", "--stride must be"),
        ("--context=33", "model's own, 32"),
        ("--limit=1", "at least 2"),
        ("--tensor=4", "Use 2"),
        ("--batch-tokens=0", "1 or more"),
    ):
        assert cause in evaluate("perplexity", lines, flag, fails=True)
    null = ["--tokenizer-type=NullTokenizer", "--vocab-size=400"]
    command("preprocess", "--input", lines, "--output-prefix", tmp_path / "d", *null)
    assert "was made with the tokenizer" in evaluate("perplexity", tmp_path / "d_text_document", fails=True)
    next(tmp_path.glob("d_text_document*.json")).unlink()
    assert "id 300 is outside" in evaluate("perplexity", tmp_path / "d_text_document", fails=True)


def test_long_rows_in_bf16_are_close_to_fp32(tmp_path):
    model = open_model(write_folder(tmp_path, "llama", max_position_embeddings=300))
    network = Network(model.config, model.lazy_weights(), precision="bf16", devices=jax.devices()[:1])
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=280)
    (found,) = score(network, [Request(tokens, 279)])
    assert 1e-4 < np.abs(found.log_probabilities - LLAMA.scores(tokens, 279)[0]).mean() < 0.05


def test_scoring_past_the_trained_length_gets_a_warning(llama, caplog):
    short = copy.copy(llama)
    short.config = dataclasses.replace(llama.config, seq_length=20)
    for length, warnings in ((21, 0), (22, 1)):
        score(short, [Request(np.arange(length), length - 1)], CONTEXT)
        assert caplog.text.count("later positions are untrained") == warnings
