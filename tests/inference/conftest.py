import functools
import random

import pytest

from jaxgpt.checkpoint.stored_model import StoredModel
from jaxgpt.cli import main
from jaxgpt.run.models import open_model
from tests.data.tokenizer_folders import PIECES, train_pieces
from tests.inference.reference import write_folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A family's folder, which tests only read."""
    return functools.cache(lambda kind: write_folder(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def networks():
    return {}


@pytest.fixture(autouse=True)
def _share_compiled_programs(networks, tmp_path_factory, monkeypatch):
    make = StoredModel.network

    def shared(model, tensor=1, precision="fp32"):
        key = (model.name, tensor, precision)
        if not model.name.startswith(str(tmp_path_factory.getbasetemp())):  # published models are too large to keep
            return make(model, tensor, precision)
        if key not in networks:
            networks[key] = make(model, tensor, precision)
        return networks[key]

    monkeypatch.setattr(StoredModel, "network", shared)


@pytest.fixture
def llama(folder):
    """Tensor 2 x data 4."""
    return open_model(folder("llama")).network(tensor=2)


@pytest.fixture
def command(capsys):
    """Runs a command. Gives its standard output or, if it is meant to fail, its standard error."""

    def run(*words, fails=False):
        capsys.readouterr()
        status = main(list(map(str, words)))
        output, run.log = capsys.readouterr()
        assert status == int(fails), run.log
        return run.log if fails else output

    return run


@pytest.fixture(scope="session")
def sentencepiece_model():
    @functools.cache
    def train(kind):
        rng, words = random.Random(0), ["the", "cat", "sat", "on", "a", "mat", "and", "slept", "well", "there"]
        lines = (" ".join(rng.choices(words, k=8)) for _ in range(200))
        return train_pieces(lines, vocab_size=300, **(PIECES["llama"] if kind == "bpe" else {"model_type": kind}))

    return train
