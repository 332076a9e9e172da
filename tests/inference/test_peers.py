"""Against transformers and PyTorch, on published weights and on our own."""

import json
import runpy

import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt.compat.huggingface.tokenizer_files import tokenizer_files
from jaxgpt.config import Config
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.inference.generate import Generation
from jaxgpt.inference.lambada import evaluate_lambada, read_passages
from jaxgpt.inference.network import Network
from jaxgpt.inference.sampling import Sampling
from jaxgpt.inference.score import all_logits
from jaxgpt.run.models import open_model
from jaxgpt.train.step import Trainer
from jaxgpt.train.strategy import strategy_from_config
from tests.inference.reference import CONTEXT, EOD, VOCABULARY, Reference, read_tensors, write_folder
from tests.support import model_settings, small_flags

pytestmark = pytest.mark.peer

GPT2 = "openai-community/gpt2"


def in_transformers(name):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report[kind] for kind in ("missing_keys", "mismatched_keys"))
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def their_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def relative_error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (GPT2, 2),
        pytest.param("HuggingFaceTB/SmolLM2-135M", 3, marks=pytest.mark.long),
        pytest.param("EleutherAI/pythia-70m", 2, marks=pytest.mark.long),
    ],
)
def test_published_models_give_the_same_logits_and_greedy_text(name, tensor):
    model, (theirs, tokenizer) = open_model(name), in_transformers(name)
    prompt = tokenizer(text := "The best way to learn a new language, they say, is", return_tensors="pt")
    tokens, start = theirs.generate(**prompt, max_new_tokens=16, do_sample=False).numpy(), prompt.input_ids.shape[1]
    assert [*model.start_tokens, *model.prompt_tokenizer.encode(text)] == tokens[0, :start].tolist()
    expected = their_logits(theirs, tokens)
    for degree in (1, tensor):
        network = Network(model.config, model.lazy_weights(), degree, devices=jax.devices()[:degree])
        found = all_logits(network, tokens)
        print(f"{name}, tensor {degree}: {relative_error(found, expected):.1e} of the largest logit")
        if relative_error(found, expected) > 1e-4:  # then transformers must be as far from the exact values as we are
            exact = their_logits(theirs.double(), tokens)
            print(f"  from fp64: ours {relative_error(found, exact):.1e}, theirs {relative_error(expected, exact):.1e}")
            assert relative_error(found, exact) < 3 * relative_error(expected, exact)
        made = Generation(network, [tokens[0, :start].tolist()], 16, Sampling(temperature=0))
        assert [token for _, token in made] == tokens[0, start:].tolist()


@pytest.mark.long
def test_gpt2_on_the_first_200_passages_of_lambada(shared):
    model, passages = open_model(GPT2), read_passages(str(shared / "text" / "lambada_test.jsonl"))[:200]
    network = Network(model.config, model.lazy_weights(), devices=jax.devices()[:1])
    result = evaluate_lambada(network, model.tokenizer, passages)
    assert (result["strict"]["correct"], result["last-token"]["correct"]) == (74, 98)
    assert result["strict"]["perplexity"] == pytest.approx(35.737, abs=0.002)


def test_a_published_model_exports_unchanged(tmp_path, command):
    import huggingface_hub
    import transformers
    from safetensors.numpy import load_file

    name, text = "EleutherAI/pythia-70m", "def f(x):\n        return 'naïve'  <|endoftext|>"
    command("export", "--model", name, "--output", tmp_path, "--shard-gb=0.05")
    original, found = load_file(huggingface_hub.hf_hub_download(name, "model.safetensors")), read_tensors(tmp_path)
    assert found.keys() == {key for key in original if not key.endswith(("attention.bias", "masked_bias", "inv_freq"))}
    assert all(tensor.tobytes() == original[key].tobytes() for key, tensor in found.items())
    assert in_transformers(tmp_path)[1].encode(text) == transformers.AutoTokenizer.from_pretrained(name).encode(text)


@pytest.mark.parametrize("kind", ["gpt2", "llama", pytest.param("gpt_neox", marks=pytest.mark.long)])
def test_a_model_trained_with_tensor_and_pipeline_parallelism_exports_to_the_same_logits(
    folder, tmp_path, command, kind
):
    """Every weight and bias starts random, so that none can be misplaced unseen."""
    run, output = tmp_path / "run", tmp_path / "exported"
    settings = {"checkpoint.init_from": folder(kind), "parallel.tensor": 2, "parallel.pipeline": 2, "parallel.zero": 1}
    settings |= {"data.path": "builtin:mock", "train.iters": 3, "train.eval_iters": 0, "log.sample_tokens": 0}
    jaxgpt.train_model("tiny", run, settings | {"optimizer.lr": 0.05})
    command("export", "--model", run, "--output", output, "--shard-gb=3e-5")

    (theirs, tokenizer), ours = in_transformers(output), jaxgpt.load_model(run)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, CONTEXT))
    error = relative_error(ours.logits(tokens), expected := their_logits(theirs, tokens))
    print(f"{kind}: {error:.1e} of the largest logit")
    assert error < 1e-5
    assert relative_error(their_logits(in_transformers(folder(kind))[0], tokens), expected) > 0.05  # it did train
    text = " naïve\t日本語 \x00<|endoftext|>."
    assert (tokenizer.encode(text), tokenizer.eos_token_id) == (ours.encode(text), 256)
    assert tokenizer.decode(tokenizer.encode(text)) == text

    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="30KB")
    jax.tree.map(np.testing.assert_array_equal, open_model(tmp_path / "theirs").weights(), open_model(run).weights())


def test_a_model_with_no_biases_and_centred_gains_exports_to_the_same_logits(tmp_path, command):
    model = {"bias": False, "zero_centered_gain": True, "position_embedding_type": "rope", "init_method_std": 0.3}
    flags = small_flags(**{f"model__{key}": value for key, value in model.items()}, train__eval_iters=0)
    command("train", f"--workdir={tmp_path / 'run'}", "--config.data.path=builtin:mock", *flags)
    command("export", "--model", tmp_path / "run", "--output", tmp_path / "exported")
    tokens = np.arange(16)[None]
    expected = their_logits(in_transformers(tmp_path / "exported")[0], tokens)
    assert relative_error(jaxgpt.load_model(tmp_path / "run").logits(tokens), expected) < 1e-5


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece_loads_in_transformers_with_the_same_ids(tmp_path, sentencepiece_model, kind):
    import transformers

    (tmp_path / "ours.model").write_bytes(sentencepiece_model(kind))
    ours, output = load_tokenizer(tmp_path / "ours.model"), write_folder(tmp_path / "model", "llama")
    for name, content in tokenizer_files(ours, (1,), CONTEXT).items():
        (output / name).write_bytes(content)
    theirs, text = transformers.AutoTokenizer.from_pretrained(output), " the  cat sat\nthere é"
    assert (theirs.encode(text), theirs.eos_token_id) == ([1, *ours.encode(text)], ours.eod)


@pytest.mark.parametrize("kind", [pytest.param("gpt2", marks=pytest.mark.long), "llama"])
def test_twenty_steps_match_pytorchs_adamw(folder, kind):
    import torch

    model, (theirs, _) = open_model(folder(kind)), in_transformers(folder(kind))
    settings = {key: value for key, value in model_settings(model.config).items() if "dropout" not in key}
    settings |= {"train.iters": 20, "train.global_batch_size": 8, "train.precision": "fp32", "parallel.tensor": 2}
    adam = {"lr": 3e-3, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.1, "clip_grad": 1.0}
    adam |= {"decay_style": "constant", "warmup_iters": 0}
    config = Config.build(settings | {f"optimizer.{key}": value for key, value in adam.items()})
    trainer = Trainer(config, strategy_from_config(config, 8))
    state = trainer.init_state(model.weights())

    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer, rows = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-8), []
    for step, batch in enumerate(np.random.default_rng(0).integers(20, size=(20, 8, CONTEXT + 1))):
        state, metrics = trainer.step(state, trainer.place_batch(batch.astype(np.int32), 8 * step))
        tokens = torch.tensor(batch)
        loss = torch.nn.functional.cross_entropy(theirs(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        rows.append([float(metrics["loss"]), loss.item(), float(metrics["grad_norm"]), norm.item()])
    our_losses, their_losses, our_norms, their_norms = np.array(rows).T
    print(
        f"{kind}: loss {our_losses[0]:.3f} to {our_losses[-1]:.3f}, within {abs(our_losses - their_losses).max():.1e}"
    )
    np.testing.assert_allclose(our_losses, their_losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose(our_norms, their_norms, rtol=1e-3)
    assert their_norms.max() > 1 and their_losses[-1] < their_losses[0] - 1  # clipping acted, and the weights moved


def test_the_harness_runs_all_three_kinds_of_request(folder, tmp_path, monkeypatch):
    """Through the harness's own command line, against the NumPy model."""
    reference, texts = Reference("llama"), ["The cat", "A dog that is longer than the context is."]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    greedy = [load_tokenizer("byte").decode(reference.greedy(list(text[:9].encode()), 8)) for text in texts]
    stop = next(letter for letter in greedy[0][1:] if letter.isascii())
    tasks = {
        "loglikelihood": {"doc_to_text": "{{text[:5]}}", "doc_to_target": " sat"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{text}}"},
        "generate_until": {"doc_to_text": "{{text[:9]}}", "doc_to_target": "x"}
        | {"generation_kwargs": {"until": [stop], "max_gen_toks": 8, "do_sample": False}},
    }
    data = {"dataset_path": "json", "test_split": "test"}
    data["dataset_kwargs"] = {
        "data_files": {"test": str(tmp_path / "data.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    (tmp_path / "tasks").mkdir()
    for kind, task in tasks.items():
        (tmp_path / "tasks" / f"{kind}.yaml").write_text(json.dumps({"task": kind, "output_type": kind} | data | task))
    words = ["--model=jaxgpt", f"--model_args=pretrained={folder('llama')},tensor=2", "--log_samples"]
    words += [f"--tasks={','.join(tasks)}", f"--include_path={tmp_path / 'tasks'}", f"--output_path={tmp_path / 'out'}"]
    monkeypatch.setattr("sys.argv", ["harness", *words])
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")  # the harness would fork under JAX's threads
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    runpy.run_module("jaxgpt.harness", run_name="__main__")

    def answers(kind):
        (file,) = tmp_path.glob(f"out/*/samples_{kind}_2*.jsonl")
        return [json.loads(line)["resps"][0][0] for line in file.read_text().split("\n") if line]

    expected = [reference.scores(list(f"{text[:5]} sat".encode()), 4)[0].sum() for text in texts]
    assert [float(answer[0]) for answer in answers("loglikelihood")] == pytest.approx(expected, 1e-5)
    short, long = ([EOD, *text.encode()] for text in texts)
    parts = [[(short, 7)], [(long[: CONTEXT + 1], CONTEXT), (long[-CONTEXT - 1 :], len(long) - CONTEXT - 1)]]
    expected = [sum(reference.scores(*window)[0].sum() for window in windows) for windows in parts]
    assert list(map(float, answers("loglikelihood_rolling"))) == pytest.approx(expected, 1e-5)
    assert answers("generate_until") == [text.partition(stop)[0] for text in greedy]
