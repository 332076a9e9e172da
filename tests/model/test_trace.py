import jax
import jax.numpy as jnp
import pytest

from jaxgpt.model.gpt import Gpt
from jaxgpt.model.recompute import KEPT
from jaxgpt.model.trace import Trace, trace_layer
from tests.support import small_config


# Korthikanti et al. (2022), section 4.2.2: under sequence parallelism, each branch's input is also gathered again.
@pytest.mark.parametrize(("sequence", "counts"), [(False, (4, 0, 0)), (True, (0, 6, 4))])
def test_a_layer_has_megatrons_collectives(sequence, counts):
    layer = Gpt(small_config().model).layers[0]
    trace = trace_layer(layer, "bf16", tensor=2, sequence=sequence, kept=KEPT["none"])
    found = [trace.sizes(kind, rows=3) for kind in ("all_reduce", "all_gather", "reduce_scatter")]
    assert found == [[3 * 16 * 32 * 2] * count for count in counts]


def test_an_all_to_all_is_a_kind_of_its_own():
    trace, x = Trace(traced_rows=7), jnp.zeros((7, 4))
    trace.read(jax.make_jaxpr(lambda x: jax.lax.all_to_all(x, "tensor", 1, 1), axis_env=[("tensor", 4)])(x))
    assert (trace.sizes("all_to_all", rows=3), trace.sizes("all_gather", rows=3)) == ([3 * 4 * 4], [])
