import dataclasses
import itertools
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxgpt.config import load_config
from jaxgpt.errors import UserError, divisors
from jaxgpt.parallel import mesh as mesh_module
from jaxgpt.parallel.mesh import abstract_mesh, build_mesh, layout_of
from jaxgpt.parallel.strategy import LayerStrategy, Strategy, runnable
from jaxgpt.train.strategy import strategy_from_config
from tests.support import small_config


@pytest.mark.parametrize(
    ("devices", "settings", "message"),
    [
        (8, {"parallel__tensor": 3}, r"parallel.tensor=3 does not divide .* Use 2 or 4"),
        (8, {"parallel__tensor": 8}, r"model.num_attention_heads=4. Use 4"),
        (8, {"parallel__tensor": 4, "model__num_query_groups": 2}, r"model.num_query_groups=2. Use 2"),
        (8, {"parallel__pipeline": 3}, r"parallel.pipeline=3 .* Use 2 or 4"),
        (8, {"parallel__pipeline": 4}, r"model.num_layers=2 can't fill 4"),
        (2, {"parallel__pipeline": 2, "parallel__stage_layers": "2,1"}, r"add up to model.num_layers=2"),
        (2, {"parallel__pipeline": 2, "parallel__stage_layers": "2"}, r"must be 2 whole numbers"),
        (8, {"parallel__vocab_tensor": 3}, r"parallel.vocab_tensor=3 .* Use 2 or 4"),
        (6, {}, r"train.global_batch_size=8 .* Use a batch of 6 or 12"),
        (2, {"train__micro_batch_size": 3}, r"Use a batch of 6 or 12, or a micro-batch of 2 or 4"),
        (1, {"train__micro_batch_size": 2, "train__accumulation_steps": 2}, r"accumulation_steps=2 contradicts"),
        (2, {"parallel__tensor": 2, "parallel__domino": 3}, r"parallel.domino=3"),
        (4, {"parallel__tensor": 4, "parallel__sequence": True, "model__seq_length": 18}, r"length of 16 or 20"),
        (8, {"parallel__context": 3}, r"parallel.context=3 must divide .* Use 2 or 4"),
        (8, {"parallel__context": 8, "parallel__tensor": 2}, r"parallelism leave, 4. Use 4"),
        (4, {"parallel__context": 4, "model__seq_length": 18}, r"model.seq_length=18 .* Use 2"),
        (8, {"parallel__context": 8, "parallel__context_method": "all_to_all"}, r"4 attention heads .* Use `ring`"),
        (
            4,
            {"parallel__context": 2, "parallel__tensor": 2, "parallel__sequence": True, "model__seq_length": 18},
            r"parallel.context split model.seq_length=18 over 4",
        ),
        (8, {"parallel__zero": 3, "parallel__zero_group": 3}, r"zero_group=3 does not divide the 8 .* Use 2 or 4"),
        (8, {"parallel__zero_group": 4}, r"Set parallel.zero"),
    ],
)
def test_sizes_that_do_not_divide_name_the_key_and_the_nearest_values(devices, settings, message):
    with pytest.raises(UserError, match=message):
        strategy_from_config(small_config(**settings), devices)


def test_the_micro_batch_follows_the_batch_and_the_devices():
    def micro_batch(devices, **flags):
        strategy = strategy_from_config(load_config("gpt2_124m", flags), devices)
        return strategy.micro_batch_size(strategy.layers[0]), strategy.micro_batches

    assert micro_batch(1) == (32, 16)
    assert micro_batch(64) == (8, 1)
    assert micro_batch(1, **{"train.global_batch_size": 6}) == (6, 1)


def test_recompute_layers_counts_from_the_start_of_each_chunk():
    config = small_config(
        model__num_layers=5, parallel__pipeline=2, parallel__recompute="full", parallel__recompute_layers=1
    )
    strategy = strategy_from_config(config, 2)
    assert strategy.stage_layers == (3, 2)
    assert [layer.recompute for layer in strategy.layers] == ["full", "none", "none", "full", "none"]


def test_the_nearest_runnable_strategy_names_the_layers_that_changed():
    plain, split = LayerStrategy(), LayerStrategy(tensor=2)
    wanted = Strategy(6, (plain, split, plain, plain, split, split), plain, 4, 1, (2, 2, 2), pipeline=3)
    nearest, changes = runnable(wanted)
    assert nearest.layers == (plain, split) * 3
    assert [change.split(":")[0] for change in changes] == ["layer 3", "layer 4"]
    assert runnable(dataclasses.replace(wanted, pipeline=1, stage_layers=(6,)))[1] == []


@pytest.mark.parametrize(
    ("context", "tensor", "groups", "method"),
    [(2, 2, 4, "all_to_all"), (4, 2, 4, "ring"), (2, 1, 1, "ring"), (3, 1, 4, "ring"), (16, 1, 4, "ring")],
)
def test_auto_takes_an_all_to_all_only_where_the_key_value_heads_go_round(context, tensor, groups, method):
    layout = {"parallel__context": context, "parallel__tensor": tensor}
    config = small_config(model__seq_length=48, model__num_query_groups=groups, **layout)
    assert strategy_from_config(config, context * tensor).context_method == method


def groups_over(ranks, mesh, names):
    axes = [mesh.axis_names.index(axis) for axis in names]
    return np.moveaxis(ranks, axes, range(-len(axes), 0)).reshape(-1, math.prod(ranks.shape[axis] for axis in axes))


def tensor_groups(mesh, layer):
    return groups_over(mesh.devices, mesh, layout_of(layer, mesh).tensor)


@pytest.mark.parametrize(
    ("layer", "vocabulary"),
    [
        (LayerStrategy(zero=3, zero_group=8), LayerStrategy(3)),
        (LayerStrategy(4, zero=3, zero_group=2), LayerStrategy(3, zero=3)),
        (LayerStrategy(2, strided=True, zero=3, zero_group=8), LayerStrategy(6)),
    ],
)
def test_no_other_degree_spreads_the_layers_groups_over_hosts(layer, vocabulary):
    mesh = abstract_mesh(Strategy(48, (layer,), vocabulary, 48, 1, (1,)))
    layout, hosts = layout_of(layer, mesh), np.arange(48).reshape(mesh.axis_sizes) // 8
    axes = layout.of_weights.data + (() if layer.strided else layout.tensor)
    assert not np.ptp(groups_over(hosts, mesh, axes), axis=1).any()


def test_tensor_context_and_zero_groups_nest_as_runs_of_adjacent_ranks():
    for tensor, context, data in itertools.product([1, 2, 3], [1, 2, 3, 16], [1, 6, 8, 30]):
        devices = tensor * context * data
        for group in (context * size for size in divisors(data)):
            layer = LayerStrategy(tensor, zero=3, zero_group=group)
            mesh = abstract_mesh(Strategy(devices, (layer,), layer, data, 1, (1,), context=context))
            layout, ranks = layout_of(layer, mesh), np.arange(devices).reshape(mesh.axis_sizes)
            for axes, size in ((), 1), (layout.context, context), (layout.of_weights.data, group):
                found = np.sort(groups_over(ranks, mesh, axes + layout.tensor))
                np.testing.assert_array_equal(found, ranks.reshape(-1, size * tensor))


@pytest.mark.parametrize("count", [6, 12, 16, 24])
def test_adjacent_tensor_groups_stay_inside_a_host(count, monkeypatch):
    def plain_mesh(devices, names):
        return SimpleNamespace(devices=devices, axis_names=names, shape=dict(zip(names, devices.shape, strict=True)))

    monkeypatch.setattr(mesh_module, "Mesh", plain_mesh)
    for degree, stages in itertools.product(divisors(count), [1, 2]):
        if count % (degree * stages) == 0:
            hosts = count // degree  # ranks dealt out to the hosts in turn, as Slurm's cyclic distribution does
            devices = [
                SimpleNamespace(platform="gpu", id=rank, process_index=rank, slice_index=rank % hosts)
                for rank in range(count)
            ]
            layer = LayerStrategy(degree)
            mesh = build_mesh(Strategy(count, (layer,) * 2, layer, 1, 1, (1, 1), pipeline=stages), devices)
            assert all(len({device.slice_index for device in group}) == 1 for group in tensor_groups(mesh, layer))


def test_strided_groups_are_strided():
    layer = LayerStrategy(tensor=2, strided=True)
    mesh = build_mesh(Strategy(6, (layer,), layer, 3, 1, (1,)), jax.devices()[:6])
    assert [[device.id for device in group] for group in tensor_groups(mesh, layer)] == [[0, 3], [1, 4], [2, 5]]
