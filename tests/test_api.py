import dataclasses
import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import jaxgpt
from jaxgpt.run.models import open_model
from tests.inference.reference import CONTEXT, EOD, Reference, read_tensors


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_public_api_is_a_promise():
    """A later release may add to this. It may not remove, rename or reorder anything."""
    assert jaxgpt.__all__ == [
        "Model",
        "Score",
        "UserError",
        "__version__",
        "default_config",
        "load_model",
        "train_model",
    ]
    assert signature(jaxgpt.default_config) == "(preset=None)"
    assert signature(jaxgpt.load_model) == "(model, *, tensor=1, precision='fp32')"
    assert signature(jaxgpt.train_model) == "(config, workdir, settings=None)"
    members = {name: member for name, member in vars(jaxgpt.Model).items() if not name.startswith("_")}
    assert {name: signature(getattr(member, "fget", member)) for name, member in members.items()} == {
        "context_length": "(self)",
        "encode": "(self, text)",
        "decode": "(self, tokens)",
        "logits": "(self, tokens)",
        "score": "(self, texts, contexts=None)",
        "generate": "(self, prompts, *, max_new_tokens=100, temperature=1.0, top_k=0, top_p=1.0, seed=0)",
        "chat": "(self, conversations, *, max_new_tokens=100, temperature=1.0, top_k=0, top_p=1.0, seed=0, "
        "variables=None)",
    }
    assert [field.name for field in dataclasses.fields(jaxgpt.Score)] == ["log_probability", "tokens", "is_greedy"]


def test_importing_the_package_and_asking_for_help_load_no_jax():
    program = "import sys, jaxgpt.cli.eval, jaxgpt.cli.export, jaxgpt.cli.generate; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_scores(folder):
    model, reference = jaxgpt.load_model(folder("llama"), tensor=2), Reference("llama")
    long = list(b"A text that is longer than the context of the model.")
    after, alone, rolled, empty = model.score([" world", "Hi", bytes(long).decode(), ""], ["Hello", "", "", "x"])
    assert after == jaxgpt.Score(pytest.approx(reference.scores(list(b"Hello world"), 6)[0].sum(), 1e-5), 6, False)
    assert alone.log_probability == pytest.approx(reference.scores([EOD, *b"Hi"], 2)[0].sum(), 1e-5)
    parts = [([EOD, *long[:CONTEXT]], CONTEXT), (long[-CONTEXT - 1 :], len(long) - CONTEXT)]
    assert rolled.log_probability == pytest.approx(sum(reference.scores(*part)[0].sum() for part in parts), 1e-5)
    assert (empty, model.score([]), model.generate([])) == (jaxgpt.Score(0.0, 0, True), [], [])


def test_mistakes_are_user_errors(folder):
    model = jaxgpt.load_model(folder("llama"), tensor=2)
    for call, cause in (
        (lambda: model.generate("one text"), "in brackets"),
        (lambda: model.generate([[1, 2]]), "Expected text"),
        (lambda: model.score(["a", "b"], ["a"]), "one for each"),
        (lambda: model.logits([1, 257]), "id 257 is outside"),
        (lambda: model.logits([0] * 33), "from 1 to 32"),
        (lambda: jaxgpt.load_model(folder("llama"), precision="int8"), "one of fp32"),
    ):
        with pytest.raises(jaxgpt.UserError, match=cause):
            call()


def test_fine_tuning_starts_from_the_model_and_exports_to_its_family(folder, tmp_path, command):
    text = "The quick brown fox jumps over it"  # one sample, over and over
    (tmp_path / "text.txt").write_text(text[:CONTEXT] * 40)
    settings = {"checkpoint.init_from": folder("llama"), "data.path": tmp_path / "text.txt", "data.split": "100,0,0"}
    settings |= {"train.iters": 3, "train.log_interval": 1, "train.eval_iters": 0, "log.sample_tokens": 0}
    jaxgpt.train_model("tiny", tmp_path / "run", settings | {"parallel.tensor": 2, "optimizer.lr": 0.01})
    command("export", "--model", tmp_path / "run", "--output", tmp_path / "exported")

    tokens = list(text.encode())
    before, after = Reference("llama"), Reference("llama", read_tensors(tmp_path / "exported"))
    losses = [-reference.scores(tokens, CONTEXT)[0].mean() for reference in (before, after)]
    first = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(losses[0], abs=0.5)
    assert losses[1] < losses[0] - 0.5
    assert open_model(tmp_path / "exported").config.rotary_interpolation_factor == 2
    np.testing.assert_allclose(
        jaxgpt.load_model(tmp_path / "run").logits(tokens[:9]), after.logits(tokens[:9]), atol=1e-4
    )
