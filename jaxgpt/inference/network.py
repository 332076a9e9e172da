"""The training model's own modules, with their weights on this process's devices, for forward passes."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.runtime import compiler_options
from jaxgpt.config import CompilerConfig, Config, ModelConfig
from jaxgpt.config.schema import flatten
from jaxgpt.errors import UserError, divisors, nearest
from jaxgpt.kernels.attention import FLASH
from jaxgpt.kernels.spec import DTYPES
from jaxgpt.model.attention import causal_attention, choose_attention
from jaxgpt.model.context import AttentionChoice, Mode, Rows
from jaxgpt.model.loss import split_logits
from jaxgpt.model.parts import Gpt
from jaxgpt.model.storage import Storage
from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import build_mesh, dispatched
from jaxgpt.parallel.stack import Tree
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.parallel.zero import ShardedParameter
from jaxgpt.util.lazy_arrays import each_layer

logger = logging.getLogger(__name__)

Cached = tuple[jax.Array, jax.Array]
"""One layer's keys and values."""
Remember = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Cached]]
"""(a layer's cache, queries, keys, values) -> attention's output, and the layer's new cache."""


class Network:
    """`tensor` devices share each matrix, and the rest take other rows of a batch.

    Unlike in training, each layer has arrays of its own. A loop over stacked weights would copy every matrix for
    every generated token, which costs more than multiplying by it.
    """

    def __init__(
        self,
        config: ModelConfig,
        logical: Tree,
        tensor: int = 1,
        precision: str = "fp32",
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        """`logical` is a logical parameter tree on the host, of NumPy arrays or lazy ones."""
        devices = devices or jax.local_devices()
        _check(config, tensor, precision, len(devices))
        self.config, self.gpt, self.replicas = config, Gpt(config), len(devices) // tensor
        layer, depth = LayerStrategy(tensor), config.num_layers
        strategy = Strategy(len(devices), (layer,) * depth, layer, self.replicas, 1, (depth,))
        self.mesh = build_mesh(strategy, devices)
        storage = Storage(self.gpt, strategy, self.mesh)
        self.layout = storage.vocabulary
        self.mode = Mode(self.layout, precision, _attention(config, precision, devices[0]))
        self.platform, self.precision = devices[0].platform, precision
        self.by_rows = PartitionSpec(self.layout.data or None)

        ends = {name: logical[name] for name in storage.sharded["ends"]}
        structure: Any
        stored, structure = jax.tree.flatten(storage.sharded["layers"][0])
        stacks = zip(stored, structure.flatten_up_to(logical["layers"]), strict=True)
        columns = [[self._place(sharded, array) for array in each_layer(stack)] for sharded, stack in stacks]
        self.weights = jax.tree.map(lambda s, array: self._place(s, array[:]), storage.sharded["ends"], ends)
        self.weights["layers"] = [structure.unflatten(row) for row in zip(*columns, strict=True)]
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._warned_of_length = False

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    def _place(self, sharded: ShardedParameter, array: np.ndarray) -> jax.Array:
        array = np.asarray(array, self.mode.dtype if sharded.is_matrix else np.float32)
        if sharded.padded_shape != array.shape:
            array = np.pad(
                array, [(0, wide - size) for wide, size in zip(sharded.padded_shape, array.shape, strict=True)]
            )
        spec = PartitionSpec(*tuple(sharded.spec)[-array.ndim :])
        return jax.make_array_from_callback(array.shape, NamedSharding(self.mesh, spec), lambda at: array[at].copy())

    def run(self, function: Callable[..., Any], *arguments: Any, outputs: Any, cache: Any = None, **static: Any) -> Any:
        """Call `function(network, weights, cache, *arguments, **static)` on each device's share of the rows.

        `cache` is consumed. `outputs` are the results' PartitionSpecs.
        """
        key = (function, *static.items())
        if key not in self._programs:
            weights = jax.tree.map(lambda weight: weight.sharding.spec, self.weights)
            on_devices = jax.shard_map(
                lambda *shares: function(self, *shares, **static),
                mesh=self.mesh,
                in_specs=(weights, self.by_heads, *[self.by_rows] * len(arguments)),
                out_specs=outputs,
                check_vma=False,
            )
            options = compiler_options(CompilerConfig(), self.platform)
            self._programs[key] = jax.jit(on_devices, donate_argnums=1, compiler_options=options)
        # fp32 means fp32 here, not a GPU's TF32: published scores depend on close calls.
        with jax.default_matmul_precision("highest" if self.precision == "fp32" else "default"):
            return dispatched(self._programs[key](self.weights, cache, *arguments), self.mesh)

    @property
    def by_heads(self) -> PartitionSpec:
        """For arrays of [rows, heads, ...]."""
        return PartitionSpec(self.layout.data or None, self.layout.tensor or None)

    def check_ids(self, ids: np.ndarray) -> None:
        if ids.size and not 0 <= ids.min() <= ids.max() < self.config.vocab_size:
            raise UserError(
                f"The token id {ids.min() if ids.min() < 0 else ids.max()} is outside the model's vocabulary of "
                f"{self.config.vocab_size}. Use the tokenizer that the model was trained with."
            )

    def check_length(self, length: int) -> None:
        """A model may have more positions than its training samples had tokens."""
        if min(length, self.context) > self.config.seq_length and not self._warned_of_length:
            self._warned_of_length = True
            logger.warning(
                "The model was last trained on %d tokens at a time, and reads up to %d here. Unless earlier training "
                "was on longer samples, the later positions are untrained, and what it gives there means little.",
                *(self.config.seq_length, min(length, self.context)),
            )

    def not_finite(self) -> UserError:
        cause = "Use bf16 or fp32, since fp16 may have overflowed" if self.precision == "fp16" else "Check its weights"
        return UserError(f"The model's logits are not finite. {cause}.")

    # These run on the devices, inside a function that is given to `run`.

    def residual(
        self, weights: Tree, tokens: jax.Array, rows: Rows, remember: Remember | None = None, cache: Any = None
    ) -> tuple[jax.Array, list[Cached]]:
        """The residual stream after the last layer, and each layer's new cache."""

        @jax.jit  # so that it is traced once, not once for each layer
        def layer(weights: Tree, x: jax.Array, cached: Any) -> Any:
            def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
                nonlocal cached
                if remember is None:
                    return self.attention(q, k, v, rows)
                mixed, cached = remember(cached, q, k, v)
                return mixed

            return self.gpt.block.bind(weights)(x, rows, self.mode, attend=attend), cached

        x = self.gpt.embedding.bind(weights["embedding"])(tokens, rows, self.mode)
        caches = list(cache or [None] * self.config.num_layers)
        for number, own in enumerate(weights["layers"]):
            x, caches[number] = layer(own, x, caches[number])
        return x, caches

    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array, rows: Rows) -> jax.Array:
        return causal_attention(self.config, q, k, v, rows, self.mode)

    def head(self, weights: Tree, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.gpt.head.bind(weights["head"])(x, weights["embedding"]["tokens"], self.mode)

    def logits(self, weights: Tree, x: jax.Array) -> jax.Array:
        """Over the whole vocabulary, without its padding."""
        size, axes = self.config.vocab_size, self.layout.tensor
        logits, _ = split_logits(*self.head(weights, x), size, axes)
        return sbp.convert(logits, axes, sbp.S(-1), sbp.B)[..., :size]


def padded_length(length: int, least: int, most: int) -> int:
    """Lengths come in powers of two, so that few programs are compiled."""
    return min(max(1 << (length - 1).bit_length(), least), most)


def _check(config: ModelConfig, tensor: int, precision: str, devices: int) -> None:
    if precision not in DTYPES:
        raise UserError(f"The precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    sizes = {"devices": devices, "key-value heads": config.num_query_groups, "MLP channels": config.ffn_hidden_size}
    degrees = divisors(math.gcd(*sizes.values()))
    if tensor not in degrees:
        listed = ", ".join(f"{size} {name}" for name, size in sizes.items())
        raise UserError(f"The tensor degree {tensor} must divide each of: {listed}. Use {nearest(tensor, degrees)}.")


def _attention(config: ModelConfig, precision: str, device: jax.Device) -> AttentionChoice:
    """Scoring packs several texts in a row, and a row may be as long as the context."""
    model = dataclasses.replace(config, attention_dropout=0.0, seq_length=config.max_position_embeddings)
    settings = {"model": dataclasses.asdict(model), "train.precision": precision, "data.reset_attention_mask": True}
    unneeded = {FLASH.name: "only short rows are packed, and their dense masks are small"}
    return choose_attention(Config.build(flatten(settings)), compute_capability(device), unneeded)
