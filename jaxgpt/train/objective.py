"""The loss of a global batch and its gradients: the one `shard_map` of the step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxgpt.config import Config
from jaxgpt.kernels.dropout import sample_keys
from jaxgpt.kernels.spec import DTYPES
from jaxgpt.model.compute_form import ComputeForm
from jaxgpt.model.context import (
    AttentionChoice,
    Mode,
    Rows,
    document_numbers,
    make_rows,
    positions_in_documents,
)
from jaxgpt.model.fp8 import fp8_format
from jaxgpt.model.loss import weighted_loss
from jaxgpt.model.recompute import keep_policy
from jaxgpt.model.storage import Storage
from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import STAGE, Layout
from jaxgpt.parallel.pipeline import run_in_turn, run_pipelined
from jaxgpt.parallel.sbp import B, P
from jaxgpt.parallel.schedules import timetable
from jaxgpt.parallel.split_gradient import Layer
from jaxgpt.parallel.stack import Index, Segment, Stack, Tree
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.parallel.unrolled import UnrolledStack
from jaxgpt.parallel.zero import ShardedParameter
from jaxgpt.train.batch import Batch


@dataclass(frozen=True)
class Objective:
    config: Config
    strategy: Strategy
    storage: Storage
    form: ComputeForm
    batch_specs: Batch
    attention: AttentionChoice
    eod_token: int

    def __call__(self, params: Tree, batch: Batch, scale: jax.Array | None) -> tuple[jax.Array, jax.Array, Tree]:
        """The mean loss of the live tokens, their number, and the gradients. With no loss `scale`, only evaluate."""
        specs, scalar = self.storage.specs, PartitionSpec()
        # Every collective and its gradient is stated by a placement, so JAX's own tracking of them is off.
        return jax.shard_map(
            self._on_device,
            mesh=self.storage.mesh,
            in_specs=(specs, self.batch_specs, scalar),
            out_specs=(scalar, scalar, None if scale is None else specs),
            check_vma=False,
        )(params, batch, scale)

    def mode(self, layout: Layout) -> Mode:
        return Mode(layout, self.config.train.precision, self.attention, fp8_format(self.config))

    def _on_device(self, params: Tree, batch: Batch, scale: jax.Array | None) -> tuple[jax.Array, jax.Array, Tree]:
        strategy, storage, sharded = self.strategy, self.storage, self.form.sharded
        trains = scale is not None
        scale = jnp.float32(1) if scale is None else scale
        weights = jax.tree.map(
            lambda s, master: s.for_step(master, DTYPES[self.config.train.precision]), sharded, self.form.cut(params)
        )
        boundary = storage.segments[0].layout if strategy.pipeline > 1 else storage.vocabulary
        stack = self.stack(weights["layers"], boundary)
        ends = _Ends(self, weights["ends"], batch, scale, boundary, trains)

        count: Index = strategy.micro_batches
        if trains and self.config.train.rampup_batch_size:
            count = -(-batch.size // (strategy.global_batch_size // strategy.micro_batches))
        zeros = jax.tree.map(ShardedParameter.new_accumulator, sharded, weights)
        totals = (zeros["ends"], zeros["layers"]) if trains else None
        if strategy.pipeline == 1:
            loss, totals = run_in_turn(ends, stack, count, totals)
        else:
            assert isinstance(stack, Stack)
            schedule = strategy.schedule if trains else "forward"
            table = timetable(schedule, strategy.pipeline, strategy.micro_batches, strategy.virtual_stages)
            loss, totals = run_pipelined(ends, stack, table, count, totals)

        loss = sbp.convert(loss, (STAGE, *storage.vocabulary.data), P, B) / scale
        if totals is None:
            return loss, ends.live_tokens, None
        with jax.named_scope("reduce_gradients"):
            gradients = jax.tree.map(ShardedParameter.for_optimizer, sharded, {"ends": totals[0], "layers": totals[1]})
        return loss, ends.live_tokens, jax.tree.map(lambda gradient: gradient / scale, self.form.join(gradients))

    def stack(self, weights: list[Tree], boundary: Layout) -> Stack | UnrolledStack:
        """The layers, with weights in their compute form."""
        layers = {segment.strategy: self._layer(segment) for segment in self.storage.segments}
        segments = self.form.segments
        kind = UnrolledStack if all(segment.numbers.size == 1 for segment in segments) else Stack
        return kind(segments, [layers[s.strategy] for s in segments], self.form.sharded["layers"], weights, boundary)

    def _layer(self, segment: Segment) -> Layer:
        pieces = self.strategy.domino if segment.layout.tensor else 1

        def layer(weights: Tree, x: jax.Array, rows: Rows, number: jax.Array) -> jax.Array:
            return self.storage.gpt.block.bind(weights)(x, rows.for_layer(number), self.mode(segment.layout), pieces)

        # The stack keeps XLA from merging recomputed values with the first ones.
        return jax.checkpoint(layer, policy=keep_policy(segment.strategy.recompute, pieces), prevent_cse=False)


class _Ends:
    """This device's share of the batch, with the embedding before the layers and the head after them."""

    def __init__(
        self, objective: Objective, weights: Tree, batch: Batch, scale: jax.Array, boundary: Layout, trains: bool
    ):
        storage, self.config = objective.storage, objective.config
        self.gpt, self.sharded, self.weights = storage.gpt, storage.sharded["ends"], weights
        self.layout, self.boundary, self.mode = storage.vocabulary, boundary, objective.mode(storage.vocabulary)
        self.layouts = dict.fromkeys([self.layout, *(segment.layout for segment in storage.segments)])
        self.batch, self.inputs, self.labels = batch, batch.tokens[..., :-1], batch.tokens[..., 1:]
        self.micro_batch_rows = objective.strategy.global_batch_size // objective.strategy.micro_batches
        self.drops = trains and bool(self.config.model.hidden_dropout or self.config.model.attention_dropout)
        self.eod_token, self.scale = objective.eod_token, scale
        self.table_owner = "embedding" if self.config.model.tie_embeddings else "head"

        live = jax.vmap(self._is_live)(jnp.arange(len(self.inputs))).sum()
        self.live_tokens = sbp.convert(live, self.layout.data, P, B)

    def _row_numbers(self, m: Index, layout: Layout) -> jax.Array:
        rows = self.micro_batch_rows // sbp.size(layout.data)
        return m * self.micro_batch_rows + sbp.index(layout.data) * rows + jnp.arange(rows)

    def _is_live(self, m: Index) -> jax.Array:
        live = jnp.broadcast_to((self._row_numbers(m, self.layout) < self.batch.size)[:, None], self.inputs.shape[1:])
        return live & (self.inputs[m] != self.eod_token) if self.config.data.eod_mask_loss else live

    def _rows(self, m: Index, layout: Layout) -> Rows:
        data, positions, documents, keys = self.config.data, jnp.arange(self.inputs.shape[-1])[None], None, None
        if data.reset_attention_mask or data.reset_position_ids:
            numbers = document_numbers(sbp.resplit(self.inputs[m], [self.layout.data], [layout.data]), self.eod_token)
            positions = positions_in_documents(numbers) if data.reset_position_ids else positions
            documents = numbers if data.reset_attention_mask else None
        if self.drops:
            samples = self.batch.first_sample + self._row_numbers(m, layout).astype(jnp.uint32)
            keys = sample_keys(self.config.train.seed, samples)
        return make_rows(self.config.model, positions, documents, keys)

    def contexts(self, m: Index) -> dict[Layout, Rows]:
        return {layout: self._rows(m, layout) for layout in self.layouts}

    def input(self, m: Index) -> jax.Array:
        return self._embed(self._gather(self.weights["embedding"], self.sharded["embedding"]), m)

    def input_backward(self, m: Index, dx: jax.Array, totals: Tree) -> Tree:
        weights = self._gather(self.weights["embedding"], self.sharded["embedding"])
        # In fp32, because a frequent token's row adds up thousands of gradients. Only the types are used.
        _, pullback = jax.vjp(lambda w: self._embed(w, m), jax.tree.map(lambda w: w.astype(jnp.float32), weights))
        return totals | {"embedding": self._add(totals["embedding"], self.sharded["embedding"], *pullback(dx))}

    def loss(self, m: Index, x: jax.Array) -> jax.Array:
        with jax.named_scope("head"):
            return self._score(self._features(self.weights["head"]["norm"], x), m, None)[0]

    def loss_backward(self, m: Index, x: jax.Array, totals: Tree) -> tuple[jax.Array, jax.Array, Tree]:
        owner, sharded = self.table_owner, self.sharded[self.table_owner]["tokens"]
        total, is_whole = totals[owner]["tokens"], sharded.zero < 2
        with jax.named_scope("head"):
            features, pullback = jax.vjp(self._features, self.weights["head"]["norm"], x)
            start = total if is_whole else jnp.zeros(jax.eval_shape(self._table).shape, jnp.float32)
            loss, (d_features, d_table) = self._score(features, m, start)
            d_norm, dx = pullback(d_features)
        norm = self._add(totals["head"]["norm"], self.sharded["head"]["norm"], d_norm)
        totals = totals | {"head": totals["head"] | {"norm": norm}}
        total = d_table if is_whole else self._add(total, sharded, d_table)
        return loss, dx, totals | {owner: totals[owner] | {"tokens": total}}

    def _embed(self, weights: Tree, m: Index) -> jax.Array:
        with jax.named_scope("embedding"):
            x = self.gpt.embedding.bind(weights)(self.inputs[m], self._rows(m, self.layout), self.mode)
        return self.layout.move(x, self.boundary)

    def _features(self, norm: Tree, x: jax.Array) -> jax.Array:
        head = self.gpt.head.bind(self.weights["head"] | {"norm": norm})
        return head.features(self.boundary.move(x, self.layout), self.mode)

    def _table(self) -> jax.Array:
        return self.sharded[self.table_owner]["tokens"].for_use(self.weights[self.table_owner]["tokens"])

    def _score(self, features: jax.Array, m: Index, d_table: jax.Array | None) -> tuple[jax.Array, Tree]:
        token_weights = self._is_live(m) * (self.scale / jnp.maximum(self.live_tokens, 1))
        size, axes = self.config.model.vocab_size, self.layout.tensor
        return weighted_loss(features, self._table(), self.labels[m], token_weights, size, axes, d_table)

    @staticmethod
    def _gather(weights: Tree, sharded: Tree) -> Tree:
        return jax.tree.map(ShardedParameter.for_use, sharded, weights)

    @staticmethod
    def _add(totals: Tree, sharded: Tree, gradients: Tree) -> Tree:
        return jax.tree.map(lambda total, s, gradient: total + s.for_accumulator(gradient), totals, sharded, gradients)
