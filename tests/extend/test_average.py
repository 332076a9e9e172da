"""Averages of models that no Hugging Face family carries."""

import jax
import numpy as np

from jaxgpt.checkpoint.writer import CheckpointWriter
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.model.gpt import Gpt
from jaxgpt.run.models import open_model
from tests.support import small_config


def save(workdir, value, **settings):
    config = small_config(model__block="gated,transformer", model__vocab_size=257, **settings)
    params = jax.tree.map(lambda x: np.full(x.shape, value, np.float32), Gpt(config.model).logical_shapes())
    workdir.mkdir()
    with CheckpointWriter(workdir, config.checkpoint, load_tokenizer("byte"), {"config": config.to_dict()}) as writer:
        writer.save(
            {"params": params, "optimizer": {"count": np.ones(1)}}, {"progress": {"step": 1, "consumed_tokens": 128}}
        )
    return workdir


def test_blocks_of_two_kinds_with_their_options(command, tmp_path, own_registry):
    one, other = (save(tmp_path / str(value), value, gated__rank=3) for value in (1, 2))
    command("average", "--models", one, other, "--output", tmp_path / "mean")
    mean = open_model(tmp_path / "mean")
    assert mean.config == open_model(one).config and ("gated.rank", 3) in mean.config.options
    weights = mean.weights()
    assert "layers_1" in weights and all((array == 1.5).all() for array in jax.tree.leaves(weights))
    words = ["average", "--output", tmp_path / "again", "--models", tmp_path / "mean"]
    assert "gated.rank is 3 in the first and 2" in command(*words, save(tmp_path / "3", 3, gated__rank=2), fails=True)
    del own_registry["gated"]
    assert "--extension" in command(*words, fails=True)
