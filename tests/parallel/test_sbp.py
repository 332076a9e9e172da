import itertools
import random

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxgpt.parallel import sbp
from jaxgpt.parallel.sbp import B, P, Placement, S

AXES = ("a", "b")
WHOLE = np.arange(32, dtype=np.float32).reshape(4, 8)


def shares(whole, placement):
    """What each of four devices holds, in plain NumPy."""
    if placement == B:
        return np.stack([whole] * 4)
    if placement == P:
        return np.stack([whole * part for part in (0.5, 0.25, 1.25, -1)])
    return np.stack(np.split(whole, 4, placement.dimension))


def assert_holds(found, whole, placement):
    if placement == P:
        np.testing.assert_array_equal(found.sum(axis=0), whole)
    else:
        np.testing.assert_array_equal(found, shares(whole, placement))


def on_devices(function, *stacked):
    mesh, spec = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), AXES), PartitionSpec(AXES)
    each = lambda *xs: jax.tree.map(lambda y: y[None], function(*(x[0] for x in xs)))  # noqa: E731
    return jax.device_get(
        jax.jit(jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(*stacked)
    )


@pytest.mark.parametrize(("source", "target"), list(itertools.product([B, P, S(0), S(1)], repeat=2)), ids=str)
def test_conversion_keeps_the_value_and_the_gradient(source, target):
    def both(x, dy):
        y, pullback = jax.vjp(lambda x: sbp.convert(x, AXES, source, target), x)
        return y, *pullback(dy)

    y, dx = on_devices(both, shares(WHOLE, source), shares(-WHOLE, B if target == P else target))
    assert_holds(y, WHOLE, target)
    assert_holds(dx, -WHOLE, B if source == P else source)


@pytest.mark.parametrize("source", [B, S(1)], ids=str)
def test_a_partial_gradient_is_summed(source):
    def gradient(x, dy):
        return jax.vjp(lambda x: sbp.convert(x, AXES, source, B, gradient=P), x)[1](dy)[0]

    assert_holds(on_devices(gradient, shares(WHOLE, source), shares(WHOLE, P)), WHOLE, source)


def assert_resplit_agrees_with_jax(mesh, whole, pairs):
    def move(x, source, target):
        specs = [PartitionSpec(*(axes or None for axes in split)) for split in (source, target)]
        return jax.shard_map(
            lambda x: sbp.resplit(x, source, target), mesh=mesh, in_specs=specs[0], out_specs=specs[1], check_vma=False
        )(x)

    for result in jax.jit(lambda x: [move(x, *pair) for pair in pairs])(whole):
        assert result.shape == whole.shape
        for share in result.addressable_shards:
            np.testing.assert_array_equal(share.data, whole[share.index])


def test_resplit_agrees_with_jax_for_every_pair_of_splits():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), AXES)
    orders = [(), ("a",), ("b",), ("a", "b"), ("b", "a")]
    splits = [pair for pair in itertools.product(orders, repeat=2) if not set(pair[0]) & set(pair[1])]
    assert_resplit_agrees_with_jax(mesh, WHOLE, itertools.product(splits, repeat=2))


@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 1, 2)], ids=str)
def test_resplit_agrees_with_jax_for_random_splits_of_three_dimensions(sizes):
    draw, count = random.Random(0), np.prod(sizes)

    def split():
        dimensions = {axis: draw.randrange(4) for axis in draw.sample("abc", 3)}  # the fourth is none
        return [tuple(axis for axis in dimensions if dimensions[axis] == dimension) for dimension in range(3)]

    mesh = Mesh(np.array(jax.devices()[:count]).reshape(sizes), tuple("abc"))
    whole = np.arange(count**3, dtype=np.float32).reshape(count, count, count)
    assert_resplit_agrees_with_jax(mesh, whole, [(split(), split()) for _ in range(12)])


def test_a_placement_becomes_a_partition_spec():
    axes = {"stage": ("s",), "data": ("a", "b"), "tensor": ("c",)}
    assert Placement(S(0), S(1), S(-1)).spec(3, axes) == PartitionSpec("s", ("a", "b"), "c")
    assert Placement().spec(2, axes) == PartitionSpec(None, None)
    with pytest.raises(ValueError, match="partial"):
        Placement(data=P).spec(2, axes)
