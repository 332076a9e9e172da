"""Random parameters under random layouts, against JAX's shardings and NumPy's sums."""

import math
import random

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpt.parallel.mesh import abstract_mesh, build_mesh, layout_of
from jaxgpt.parallel.sbp import B, P
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.parallel.zero import place
from tests.parallel.draws import random_declaration, random_layer, random_strategy


def test_a_placed_parameter_splits_evenly_with_the_least_padding_and_knows_its_share():
    for seed in range(600):
        draw = random.Random(seed)
        strategy, declared, tile = (
            random_strategy(draw, draw.choice([6, 8, 24])),
            random_declaration(draw),
            1 + seed % 3,
        )
        layer, mesh = strategy.layers[0], abstract_mesh(strategy)
        placed = place(declared, layout_of(layer, mesh), layer.zero, mesh.shape, stacked=False, tile=tile)

        share = NamedSharding(mesh, placed.spec).shard_shape(placed.padded_shape)
        split = getattr(declared.placement.tensor, "dimension", None)
        for dimension, (size, padded, own) in enumerate(zip(declared.shape, placed.padded_shape, share, strict=True)):
            step = layer.tensor * tile if dimension == split else padded // own
            assert padded == next(length for length in range(size, size + step) if length % step == 0), seed
            assert dimension != split or padded == own * layer.tensor, seed
        replicas = strategy.data_degree(layer) if layer.zero and len(declared.shape) > 1 else 1
        assert (placed.local, placed.gathered) == (math.prod(share), math.prod(share) * replicas), seed
        assert placed.gathered * (1 if split is None else layer.tensor) == math.prod(placed.padded_shape), seed


def padded(array, shape):
    whole = np.zeros(shape, np.float32)
    whole[tuple(map(slice, array.shape))] = array
    return whole


def tensor_ranks(mesh, layout):
    """Of each device, in the mesh's order."""
    places, ranks = dict(zip(mesh.axis_names, np.indices(mesh.devices.shape), strict=True)), np.zeros(mesh.size, int)
    for axis in layout.tensor:
        ranks = ranks * mesh.shape[axis] + places[axis].ravel()
    return ranks


@pytest.mark.parametrize(("devices", "stages"), [(8, 1), (6, 1), (8, 2)])
def test_each_device_computes_with_its_slice_and_the_optimizer_gets_the_sum_of_the_parts(devices, stages):
    draw, values = random.Random(devices + stages), np.random.default_rng(0)
    layers = tuple(random_layer(draw, devices // stages) for _ in range(24))
    mesh = build_mesh(Strategy(devices, layers, layers[0], 1, 1, (24,), stages), jax.devices()[:devices])
    cases, inputs, expected = [], [], []
    for layer in layers:
        declared, layout = random_declaration(draw, layer.tensor), layout_of(layer, mesh)
        placed, ranks = place(declared, layout, layer.zero, mesh.shape, stacked=False), tensor_ranks(mesh, layout)
        weight = values.integers(1, 99, declared.shape).astype(np.float32)
        if declared.placement.tensor == B:
            slices = np.stack([weight] * devices)
            parts = values.integers(1, 99, (2, *slices.shape)).astype(np.float32)
            if not layer.sequence and declared.gradient.tensor != P:  # a tensor group finds one gradient
                for rank in range(layer.tensor):
                    parts[:, ranks == rank] = parts[:, ranks == 0]
                total = parts[:, ranks == 0].sum(axis=(0, 1))
            else:
                total = parts.sum(axis=(0, 1))
        else:
            split = declared.placement.tensor.dimension
            slices = np.stack(np.split(weight, layer.tensor, split))[ranks]
            parts = values.integers(1, 99, (2, *slices.shape)).astype(np.float32)
            total = np.concatenate([parts[:, ranks == rank].sum(axis=(0, 1)) for rank in range(layer.tensor)], split)
        cases.append(placed)
        inputs.append((padded(weight, placed.padded_shape), parts))
        expected.append((slices, padded(total, placed.padded_shape)))

    def two_micro_batches(placed, master, parts):
        weight = placed.for_step(master, np.float32)
        total = placed.new_accumulator(weight) + sum(placed.for_accumulator(part[0]) for part in parts)
        return placed.for_use(weight)[None], placed.for_optimizer(total)

    step = jax.shard_map(
        lambda inputs: [two_micro_batches(placed, *own) for placed, own in zip(cases, inputs, strict=True)],
        mesh=mesh,
        in_specs=([(placed.spec, PartitionSpec(None, mesh.axis_names)) for placed in cases],),
        out_specs=[(PartitionSpec(mesh.axis_names), placed.spec) for placed in cases],
        check_vma=False,
    )
    for placed, found, (slices, total) in zip(cases, jax.jit(step)(inputs), expected, strict=True):
        np.testing.assert_array_equal(found[0], slices, err_msg=str(placed))
        for share in found[1].addressable_shards:
            np.testing.assert_array_equal(share.data, total[share.index], err_msg=str(placed))
