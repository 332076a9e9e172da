import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgpt.kernels.dropout import drop, fold, sample_keys
from jaxgpt.model.context import make_context
from jaxgpt.model.gpt import Gpt
from tests.support import small_config


def test_masks_have_the_rate_and_are_independent_along_every_coordinate():
    seed, sample, layer, site, position, channel = np.ix_(*map(np.arange, (2, 8, 4, 4, 64, 64)))
    keys = fold(jnp.concatenate([sample_keys(int(s), sample) for s in seed.ravel()]), layer, site, position, channel)
    values = np.asarray(drop(jnp.ones(keys.shape), 0.1, keys))
    assert np.mean(values == 0) == pytest.approx(0.1, abs=1e-3) and values.mean() == pytest.approx(1, abs=1e-3)
    for axis in range(values.ndim):
        lines = np.moveaxis(values, axis, 0)
        assert abs(np.corrcoef(lines[:-1].ravel(), lines[1:].ravel())[0, 1]) < 5e-3


@pytest.mark.parametrize("setting", ["model__hidden_dropout", "model__attention_dropout"])
def test_identical_rows_get_masks_by_sample_and_layer(setting):
    model = small_config(**{setting: 0.5}).model
    part = Gpt(model).layers[0]
    x = np.random.default_rng(0).normal(size=(1, 16, 32)).astype(np.float32).repeat(2, axis=0)

    @jax.jit
    def run(samples, layer):
        context = make_context(model, jnp.arange(16)[None], keys=sample_keys(0, samples))
        return part(part.initial_weights(jax.random.key(0)), x, context, layer).x

    first, later, deeper = run(np.array([0, 1]), 0), run(np.array([1, 2]), 0), run(np.array([0, 1]), 1)
    np.testing.assert_array_equal(first[1], later[0])
    for other in (first[1], later[1], deeper[0]):
        assert not np.allclose(first[0], other, atol=1e-5)
