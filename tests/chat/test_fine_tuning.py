"""Packed rows in the step, and a base model's way to an exported chat model."""

import io
import json
import types
from unittest import mock

import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt.data.marks import STARTS, UNSCORED, ids_of
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.inference.generate import Generation
from jaxgpt.run.models import open_model
from tests.chat.support import assistant, conversations_in, exchange, is_scored, shown, user, write
from tests.inference.reference import Reference, random_tensors, write_folder
from tests.layouts import SHAPES, largest_difference, make_trainer, random_tokens, random_weights
from tests.run.runs import Runner, assert_same_state, column, rewound
from tests.support import model_settings, small_config

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
END_OF_TURN = 257


def mixed_batch(config):
    """Two rows in three are conversations, and the others plain text with ends of documents."""
    tokens, random = random_tokens(config), np.random.default_rng(1)
    starts = random.random(tokens.shape) < 0.2
    starts[:, [0, -1]] = True
    marks = np.where(starts, STARTS | UNSCORED, np.where(random.random(tokens.shape) < 0.4, UNSCORED, 0))
    return (tokens | marks * (np.arange(len(tokens)) % 3 > 0)[:, None]).astype(np.int32)


@pytest.mark.parametrize(("kind", "resets"), [("gpt2", False), ("llama", True)])
def test_each_conversation_of_a_batch_is_scored_as_if_alone(folder, kind, resets):
    model = open_model(folder(kind))
    documents = dict.fromkeys(("data.eod_mask_loss", "data.reset_attention_mask", "data.reset_position_ids"), resets)
    config = small_config(**model_settings(model.config) | documents | {"data.chat": True})
    trainer, tokens, logs = make_trainer(config), mixed_batch(config), []
    for row in tokens[:7]:
        if row[0] < 0:
            pieces = [(ids_of(piece), is_scored(piece)[1:]) for piece in conversations_in(row)]
        else:
            cuts = np.flatnonzero(row[:-1] == 256) + 1 if resets else []
            pieces = [(piece, slice(None)) for piece in np.split(row, cuts) if len(piece) > 1]
        logs += [Reference(kind).scores(ids, len(ids) - 1)[0][scored] for ids, scored in pieces]
    total, count = trainer.evaluate(trainer.init_state(model.weights()), trainer.place_batch(tokens, 0, 7))
    assert count == len(np.concatenate(logs))
    assert total == pytest.approx(-np.concatenate(logs).sum(), 1e-5)


@pytest.mark.parametrize(
    ("shape", "parallel"),
    [
        ("llama", {"pipeline": 2, "tensor": 2, "sequence": True, "zero": 1, "vocab_tensor": 1, "context": 2}),
        pytest.param("gpt2", {"context": 4, "context_method": "ring"}, marks=pytest.mark.long),
        pytest.param("gpt2", {"zero": 3}, marks=pytest.mark.long),
        pytest.param("gpt2", {"tensor": 4, "sequence": True, "recompute": "full"}, marks=pytest.mark.long),
        pytest.param("gemma", {"tensor": 2, "domino": 2}, marks=pytest.mark.long),
        pytest.param("llama", {"pipeline": 2, "virtual_stages": 2}, marks=pytest.mark.long),
    ],
)
def test_a_packed_batch_has_one_devices_gradients(shape, parallel):
    def loss_and_gradients(devices, **settings):
        layers = {"model__num_layers": 2 * parallel.get("virtual_stages", 1)}
        trainer = make_trainer(small_config(**SHAPES[shape] | layers, data__chat=True, **settings), devices)
        batch = trainer.place_batch(mixed_batch(trainer.config), 1000, 45)
        return jax.device_get(trainer.gradients(trainer.init_state(random_weights(trainer)), batch))

    found = loss_and_gradients(8, train__accumulation_steps=2, **{f"parallel__{k}": v for k, v in parallel.items()})
    assert largest_difference(found, loss_and_gradients(1)) < 1e-5


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run from a base model whose tokenizer has a spare token, which is not yet one that it stops at."""
    home = tmp_path_factory.mktemp("chat")
    tensors = {name: t if "norm" in name else 0.2 * t for name, t in random_tensors("llama").items()}
    tensors = {name: np.concatenate([t, -t[:1]]) if len(t) == END_OF_TURN else t for name, t in tensors.items()}
    base = write_folder(home / "base", "llama", tensors, vocab_size=END_OF_TURN + 1)
    backend = load_tokenizer("byte").backend
    backend.add_special_tokens(["<end>"])
    backend.save(str(base / "tokenizer.json"))
    (home / "chat.jinja").write_text(TEMPLATE)
    records = [exchange("hi", "yo"), exchange("2+2", "4"), exchange("hi", "yo", "2+2", "4")]
    run = Runner(write(home / "chats.jsonl", records * 10))
    settings = {"checkpoint.init_from": base, "data.path": run.text, "data.split": "80,20,0", "data.chat": True}
    settings |= {"data.chat_template": home / "chat.jinja", "train.iters": 30, "train.global_batch_size": 8}
    settings |= {"optimizer.lr": 0.02, "checkpoint.interval": 27, "train.eval_interval": 10, "train.eval_iters": 1}
    settings |= {"model.seq_length": 32, "log.sample_tokens": 0, "parallel.tensor": 2, "checkpoint.keep": 0}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    workdir = run.again(home / "run", *flags)
    return types.SimpleNamespace(home=home, workdir=workdir, run=run, flags=flags, rows=np.array(run.rows, np.int32))


def test_the_model_learns_to_reply_and_to_stop(tuned):
    assert {shown(ids) for row in tuned.rows for ids in conversations_in(row[:-1])} >= {"u:hia:{yo}u:2+2a:{4}"}
    losses = column(tuned.workdir, "valid_loss")
    assert losses[-1] < 0.1 < losses[0]
    model, again = jaxgpt.load_model(tuned.workdir), [user("hi"), assistant("yo"), user("2+2")]
    assert model.chat([[user("hi")], [user("2+2")], again], temperature=0) == ["yo", "4", "4"]
    for conversations, cause in (([user("hi")], "in brackets"), ([again, [user(None)]], "Conversation 2: The `cont")):
        with pytest.raises(jaxgpt.UserError, match=cause):
            model.chat(conversations)


def test_the_export_keeps_the_template_and_the_end_token_and_chats(tuned, command, tmp_path, monkeypatch):
    command("export", "--model", tuned.workdir, "--output", tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [256, END_OF_TURN]

    words = "generate", "--model", tmp_path, "--chat", "--temperature", 0
    results = json.loads(command(*words, "--prompt", "hi", "--prompt", "2+2", "--json"))["results"]
    assert [(each["text"], each["ended"]) for each in results] == [("yo", True), ("4", True)]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhi\r\n\r\n2+2")))
    with mock.patch("jaxgpt.inference.generate.Generation", wraps=Generation) as generation:
        assert command(*words) == "yo\n4\n"
        command(*words, "--system", "S", "--prompt", "hi", "--max-new-tokens", 0)
    prompts = [bytes(min(token, 127) for token in call.args[1][0]).split(b"\x7f") for call in generation.mock_calls]
    assert prompts == [[b"u:hi", b"a:"], [b"u:hi", b"a:yo", b"u:2+2", b"a:"], [b"s:S", b"u:hi", b"a:"]]
    assert "cut short" in command.log
    assert "Give --chat too" in command(*words[:3], "--system", "S", "--prompt", "hi", fails=True)
    assert "no chat template" in command("generate", "--model", tuned.home / "base", "--chat", fails=True)


def test_a_resume_needs_no_template_file_but_refuses_a_changed_one(tuned, tmp_path, capsys):
    copy, file = rewound(tuned.workdir, tmp_path / "run", 27), tuned.home / "chat.jinja"
    file.write_text(TEMPLATE.replace(":", "="))
    tuned.run.again(copy, *tuned.flags, status=1)
    assert "the tokens of chats.jsonl have changed" in capsys.readouterr().err
    file.unlink()
    tuned.run.again(copy, *tuned.flags)
    assert_same_state(copy, tuned.workdir)


@pytest.mark.peer
def test_transformers_chats_with_the_export(tuned, command, tmp_path):
    import transformers

    command("export", "--model", tuned.workdir, "--output", tmp_path)
    chat = transformers.pipeline("text-generation", str(tmp_path))
    reply = chat([user("hi")], do_sample=False, max_new_tokens=9)[0]["generated_text"]
    assert reply[-1] == assistant("yo")
