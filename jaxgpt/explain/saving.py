"""Bytes on one device while a checkpoint is saved. No step runs then, but logical.py may copy the state."""

import math

from jaxgpt.config import Config
from jaxgpt.kernels.attention import BLOCKWISE
from jaxgpt.model.counts import layer_matrix_parameters, layer_parameters
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.plan.cost.memory import held
from jaxgpt.plan.cost.share import Share


def saving_bytes(config: Config, strategy: Strategy) -> int:
    """The state, the copy, and twice the stored share of the largest array that is being copied."""
    if not config.checkpoint.save:
        return 0
    model, ends = config.model, _share(config, strategy, strategy.vocabulary)
    places = [_share(config, strategy, strategy.layers[slot[0]]) for slot in strategy.slots()]
    layer_state = strategy.virtual_stages * sum(held(s, s.layer_matrices, s.layer_vectors).state for s in places)
    end_state = held(ends, ends.end_matrices, 2 * model.hidden_size).state
    layer_copy, table_copy = copied_bytes(config, strategy)
    largest = max(
        bool(layer_copy) * layer_state * model.hidden_size * model.ffn_hidden_size / layer_matrix_parameters(model),
        bool(table_copy) * end_state * ends.table / ends.end_matrices,
    )
    return int(layer_state + end_state + layer_copy + table_copy + 2 * largest / 3)


def copied_bytes(config: Config, strategy: Strategy) -> tuple[int, int]:
    """Of the layers, and of the vocabulary's tables. A copy is spread over as many devices as divide it."""
    model, ends = config.model, _share(config, strategy, strategy.vocabulary)
    hidden, devices = model.hidden_size, strategy.devices
    mixed = len(set(strategy.layers)) > 1
    out_of_order = strategy.virtual_stages > 1 or len(set(strategy.stage_layers)) > 1
    layers = tables = 0
    if mixed or out_of_order or _pads_for_zero(_share(config, strategy, strategy.layers[0])):
        layers = model.num_layers * layer_parameters(model) // math.gcd(devices, hidden * model.ffn_hidden_size)
    if ends.vocabulary_rows * ends.strategy.tensor > model.vocab_size or _pads_for_zero(ends):
        tables = (1 if model.tie_embeddings else 2) * model.vocab_size * hidden // math.gcd(devices, hidden)
    return 12 * layers, 12 * tables


def _pads_for_zero(share: Share) -> bool:
    return share.zero > 0 and share.model.hidden_size % share.data > 0


def _share(config: Config, strategy: Strategy, layer: LayerStrategy) -> Share:
    return Share(config.model, config.train.precision, BLOCKWISE, layer, strategy.data_degree(layer), rows=1)
