"""Both methods of context parallelism against dense attention: the output, and all three gradients."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxgpt.kernels.all_to_all import all_to_all_attention
from jaxgpt.kernels.attention import BLOCKWISE, CUDNN, FLASH
from jaxgpt.kernels.ring import hop_specs, ring_attention
from jaxgpt.util.jax_internals import cudnn_checks_for
from tests.kernels.problems import EVERYTHING, TOLERANCE, errors, problem, run
from tests.kernels.reference import dense_attention
from tests.kernels.stand_ins import HOPPER, stand_in_for_cudnn, stand_in_for_flash


def over_devices(method, kernel, devices):
    mesh, dealt = Mesh(np.array(jax.devices()[:devices]), ("context",)), PartitionSpec(None, None, "context")

    def attend(spec, q, k, v, documents, keys):
        def own(arrays, keys):
            return method(kernel, ("context",), spec, *jax.tree.map(lambda x: x[:, :, 0], arrays), keys)[:, :, None]

        arrays = jax.tree.map(lambda x: x.reshape(len(x), -1, devices, *x.shape[2:]), (q, k, v, documents))
        shared = jax.shard_map(own, mesh=mesh, in_specs=(dealt, PartitionSpec()), out_specs=dealt, check_vma=False)
        return shared(arrays, keys).reshape(q.shape)

    return attend


def differences(method, kernel, devices, **features):
    spec, arrays = problem(**features)
    return errors(run(over_devices(method, kernel, devices), spec, arrays), run(dense_attention, spec, arrays))


@pytest.mark.parametrize(
    ("method", "devices", "features"),
    [
        (ring_attention, 2, {"length": 2}),
        (ring_attention, 3, EVERYTHING | {"length": 39, "window": None}),
        (ring_attention, 4, EVERYTHING | {"length": 20, "window": 2}),
        (ring_attention, 8, EVERYTHING | {"length": 40, "window": 3}),
        (ring_attention, 8, EVERYTHING | {"length": 40, "window": 20}),
        (ring_attention, 8, {"length": 8, "dropout": 0.2}),
        (all_to_all_attention, 2, EVERYTHING | {"length": 14, "window": 5}),
        (all_to_all_attention, 4, EVERYTHING | {"length": 20, "window": 7, "heads": 12, "groups": 6}),
        (all_to_all_attention, 3, EVERYTHING | {"length": 21, "window": 7, "heads": 6, "groups": 1}),
    ],
)
def test_each_method_matches_dense_attention(method, devices, features):
    assert differences(method, BLOCKWISE, devices, **features, precision="fp32").max() < 1e-5


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("kernel", "features"),
    [(CUDNN, {"groups": 1, "heads": 2}), (CUDNN, EVERYTHING | {"softcap": None, "dropout": 0.0}), (FLASH, EVERYTHING)],
    ids=["cudnn", "cudnn-masks", "flash"],
)
def test_the_rings_gpu_form_matches_dense_attention(monkeypatch, kernel, features):
    """The stand-ins trust the output and log-sum-exp that they are given, as the kernels do."""
    stand_in_for_cudnn(monkeypatch.setattr)
    stand_in_for_flash(monkeypatch.setattr)
    with cudnn_checks_for(HOPPER):
        assert differences(ring_attention, kernel, 3, **features, length=222).max() < TOLERANCE["bf16"]


def test_an_overflow_on_one_device_reaches_the_queries_that_see_it():
    spec, (q, k, v, *rest) = problem(length=12, precision="fp32")
    k[:, 5] = np.nan
    output = run(over_devices(ring_attention, BLOCKWISE, 4), spec, (q, k, v, *rest))[0]
    assert np.isnan(output[:, 5:]).all() and not np.isnan(output[:, :5]).any()


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_the_hops_windows_cover_each_distance_once(devices):
    spec = problem(length=48)[0]
    for window in range(1, 48):
        hops = enumerate(hop_specs(dataclasses.replace(spec, window=window), devices))
        assert sorted(hop + devices * back for hop, own in hops for back in range(own.window)) == list(range(window))
