"""The training model's own modules, with their weights on this process's devices, for forward passes."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.runtime import compiler_options
from jaxgpt.config import CompilerConfig, ModelConfig
from jaxgpt.errors import UserError
from jaxgpt.kernels.attention import FLASH
from jaxgpt.kernels.spec import DTYPES
from jaxgpt.model.attention import attention_calls, fastest_attention
from jaxgpt.model.context import Context, make_context
from jaxgpt.model.counts import require_tensor_degree
from jaxgpt.model.definition import Layer, ModuleDef
from jaxgpt.model.gpt import Gpt, stack_name
from jaxgpt.model.storage import place_module
from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import build_mesh, dispatched, layout_of
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.parallel.zero import ShardedParameter
from jaxgpt.util.lazy_arrays import each_layer
from jaxgpt.util.trees import Tree

logger = logging.getLogger(__name__)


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
        if precision not in DTYPES:
            raise UserError(f"The precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
        if tensor not in range(1, 2**20):
            raise UserError(f"The tensor degree must be a whole number above 0, not {tensor!r}. Use 1.")
        require_tensor_degree(config, tensor, f"The tensor degree {tensor}", len(devices))
        self.config, self.gpt, self.replicas = config, Gpt(config), len(devices) // tensor
        layer, depth = LayerStrategy(tensor), config.num_layers
        self.mesh = build_mesh(Strategy(len(devices), (layer,) * depth, layer, self.replicas, 1, (depth,)), devices)
        self.layout, self.platform, self.precision = layout_of(layer, self.mesh), devices[0].platform, precision
        self.by_rows = PartitionSpec(self.layout.data or None)
        self.per_token = all(kind.per_token for kind in self.gpt.kinds)
        """Whether a text can be read a token at a time, or share its row with another."""

        # Scoring packs several texts in a row, and a row may be as long as the context.
        longest = dataclasses.replace(config, attention_dropout=0.0, seq_length=config.max_position_embeddings)
        unneeded = {FLASH.name: "only short rows are packed, and their dense masks are small"}
        calls = attention_calls(longest, precision, documents=True)
        self.kernel = fastest_attention(calls, compute_capability(devices[0]), unneeded).kernel

        self.weights = {
            name: jax.tree.map(lambda s, array: self._place(s, array[:]), self._sharded(module), logical[name])
            for name, module in {"embedding": self.gpt.embedding, "head": self.gpt.head}.items()
        }
        stacks = {kind: self._unstacked(kind, logical.get(stack_name(n), {})) for n, kind in enumerate(self.gpt.kinds)}
        self.weights["layers"] = [stacks[kind].pop(0) for kind in self.gpt.layers]
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._warned_of_length = False

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    def _sharded(self, module: ModuleDef) -> Tree:
        return place_module(module, self.layout, 0, self.mesh.shape)

    def _unstacked(self, kind: Layer, stacks: Tree) -> list[Tree]:
        sharded = self._sharded(kind)
        placed = jax.tree.map(lambda s, stack: [self._place(s, array) for array in each_layer(stack)], sharded, stacks)
        return [jax.tree.map(lambda _, rows, n=n: rows[n], sharded, placed) for n in range(self.gpt.layers.count(kind))]

    def _place(self, sharded: ShardedParameter, array: np.ndarray) -> jax.Array:
        array = np.asarray(array, np.float32 if sharded.declared.fp32 else DTYPES[self.precision])
        if sharded.padded_shape != array.shape:
            array = np.pad(
                array, [(0, wide - size) for wide, size in zip(sharded.padded_shape, array.shape, strict=True)]
            )
        spec = PartitionSpec(*tuple(sharded.spec)[len(sharded.spec) - array.ndim :])
        return jax.make_array_from_callback(array.shape, NamedSharding(self.mesh, spec), lambda at: np.array(array[at]))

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

    def make_context(self, positions: jax.Array, **fields: Any) -> Context:
        how = {"layout": self.layout, "precision": self.precision, "kernel": self.kernel}
        return make_context(self.config, positions, **how, **fields)

    def logits(self, weights: Tree, x: jax.Array, context: Context) -> jax.Array:
        """Over the whole vocabulary, without its padding."""
        logits, _ = self.gpt.logits(weights, x, context)
        return sbp.convert(logits, self.layout.tensor, sbp.S(-1), sbp.B)[..., : self.config.vocab_size]


def padded_length(length: int, least: int, most: int) -> int:
    """Lengths come in powers of two, so that few programs are compiled."""
    return min(max(1 << (length - 1).bit_length(), least), most)
