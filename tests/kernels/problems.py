"""Random inputs for an attention kernel, and how far its results are from another's."""

from functools import partial

import jax
import numpy as np

from jaxgpt.kernels.spec import DTYPES, AttentionSpec

TOLERANCE = {"bf16": 1e-2, "fp16": 1.5e-3}
FEATURES = {"documents": True, "window": 135, "softcap": 2.0, "dropout": 0.2, "scale": 0.2}
EVERYTHING = FEATURES | {"rows": 2, "heads": 4, "groups": 2}


def problem(rows=1, length=150, heads=1, groups=1, size=64, precision="bf16", scale=None, **features):
    """A spec, and (q, k, v, the output's gradient, documents, dropout keys)."""
    spec = AttentionSpec(size, length, precision, scale or size**-0.5, **features)
    random = np.random.default_rng(0)
    shapes = [(rows, length, n, size) for n in (heads, groups, groups, heads)]
    # The first row has a document of one token, then a long one; the others have many short ones.
    opens = random.random((rows, length)) < 0.05
    opens[0], opens[:, 0] = np.isin(np.arange(length), [20, 21, length - 8]), False
    documents = opens.cumsum(axis=1, dtype=np.int32) if spec.documents else None
    keys = random.integers(2**32, size=(rows, heads), dtype=np.uint32) if spec.dropout else None
    return spec, (*(random.normal(size=shape).astype(DTYPES[precision]) for shape in shapes), documents, keys)


def with_gradients(attend, spec, q, k, v, d_output, documents, keys):
    output, back = jax.vjp(lambda q, k, v: attend(spec, q, k, v, documents, keys), q, k, v)
    return output, *back(d_output.astype(output.dtype))


def run(attend, spec, arrays):
    return [np.asarray(x, np.float32) for x in jax.jit(partial(with_gradients, attend, spec))(*arrays)]


def errors(results, expected):
    """For the output and each gradient, the largest difference as a share of the largest value."""
    return np.array([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(results, expected, strict=True)])
