import jax
import numpy as np
import pytest

from jaxgpt.model.context import Record, make_context
from tests.support import small_config


@pytest.mark.parametrize("options", [{}, {"scale": 0.9}, {"window": 3}, {"softcap": 0.5}], ids=str)
def test_attend_obeys_each_of_its_options(options):
    """Training and generation both go through it, so comparing those two can't show that it drops one."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 16, 2, 8)).astype(np.float32)
    context = make_context(small_config().model, np.arange(16)[None], record=Record(dropout_site=0))
    found = jax.jit(lambda *qkv: context.attend(*qkv, **options))(q, k, v)

    scores = np.einsum("rqhc,rkhc->rhqk", q, k) * options.get("scale", 8**-0.5)
    if cap := options.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    weights = np.triu(np.tril(np.exp(scores)), 1 - options.get("window", 16))
    expected = np.einsum("rhqk,rkhc->rqhc", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(found, expected, atol=1e-5)
