"""Run a step's micro-batches through the layers: one after another, or down a pipeline by its timetable."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import STAGE
from jaxgpt.parallel.schedules import CHUNK, IDLE, MICRO_BATCH
from jaxgpt.parallel.split_gradient import Sums, add_sums
from jaxgpt.parallel.stack import Chunk, Contexts, Index, Stack, repeat
from jaxgpt.parallel.strategy import Branch, Strategy
from jaxgpt.parallel.unrolled import ChunkStacks, UnrolledStack
from jaxgpt.util.trees import Tree

Totals = tuple[Tree, list[Tree]]
"""Gradient accumulators: of the embedding and head, and of each segment of layers."""

PASS = "pass"
"""The scope of the branch that runs a chunk's layers one way."""


class MicroBatches(Protocol):
    """What a model does before its first layer and after its last, for micro-batch `m`."""

    def contexts(self, m: Index) -> Contexts: ...
    def embed(self, m: Index) -> jax.Array: ...
    def embed_backward(self, m: Index, dx: jax.Array, totals: Tree) -> Tree: ...
    def loss(self, m: Index, x: jax.Array) -> Sums: ...
    def loss_backward(self, m: Index, x: jax.Array, totals: Tree) -> tuple[Sums, jax.Array, Tree]: ...


def accumulate(
    batches: MicroBatches, stack: Stack | UnrolledStack, count: Index, sums: Sums, totals: Totals | None
) -> tuple[Sums, Totals | None]:
    """Add this device's share of the losses to `sums`, and of the gradients to `totals` unless that is None."""

    def micro_batch(m: Index, carry: Tree) -> Tree:
        sums, totals = carry
        x, contexts = batches.embed(m), batches.contexts(m)
        if totals is None:
            x, _, sums = stack.forward(x, contexts, None, sums, Chunk())
            return add_sums(sums, batches.loss(m, x)), None
        x, stash, sums = stack.forward(x, contexts, stack.new_stash(x, contexts), sums, Chunk())
        losses, dx, outer_totals = batches.loss_backward(m, x, totals[0])
        dx, layer_totals = stack.backward(dx, contexts, stash or [], totals[1], Chunk())
        return add_sums(sums, losses), (batches.embed_backward(m, dx, outer_totals), layer_totals)

    return repeat(count, micro_batch, (sums, totals))


class _Work(NamedTuple):
    """A stage's part in one pass of a tick."""

    m: jax.Array
    chunk: Chunk
    is_first: jax.Array
    """Whether it is the model's first chunk."""
    is_last: jax.Array


def accumulate_pipelined(
    batches: MicroBatches,
    stack: Stack | ChunkStacks,
    strategy: Strategy,
    branches: Collection[Branch],
    count: Index,
    sums: Sums,
    totals: Totals | None,
) -> tuple[Sums, Totals | None]:
    """The same over stages. Micro-batches from `count` on are left out."""
    stage, stages, table = sbp.index((STAGE,)), strategy.pipeline, strategy.timetable
    run = functools.partial(_run_chunk, branches)
    onward = [(source, (source + 1) % stages) for source in range(stages)]
    if table.virtual_stages == 1:
        onward.pop()  # only interleaved chunks go round again

    def read(work: jax.Array) -> _Work:
        active = (work[:, MICRO_BATCH] != IDLE) & (work[:, MICRO_BATCH] < count)
        positions = jnp.where(active, work[:, CHUNK] * stages + jnp.arange(stages), IDLE)
        # An idle stage gets the first slot, which holds real values before any stage runs backward.
        m, number, slot = jnp.where(active[stage], work[stage], 0)
        chunk = Chunk(number, slot, own := jnp.array([*strategy.stage_layers, 0])[positions[stage]])
        if strategy.masks_layers:
            chunk = Chunk(number, slot, active.any() * max(strategy.stage_layers), live=own)
        return _Work(m, chunk, positions[stage] == 0, positions[stage] == table.depth - 1)

    # A permute would deadlock in a branch that only some stages take, so those between stages stay outside them all.
    def forward(work: jax.Array, x: jax.Array, stash: Tree, sums: Sums) -> Tree:
        m, chunk, is_first, is_last = read(work)
        x = lax.cond(is_first, lambda: batches.embed(m), lambda: x)
        return *run(functools.partial(stack.forward, x, batches.contexts(m), stash, sums), chunk), m, is_last

    def evaluation_tick(carry: Tree, work: Tree) -> Tree:
        y, _, sums, m, is_last = forward(work, carry[0], None, carry[1])
        sums = lax.cond(is_last, lambda: add_sums(sums, batches.loss(m, y)), lambda: sums)
        return (lax.ppermute(y, STAGE, onward), sums), None

    def training_tick(carry: Tree, work: Tree) -> Tree:
        x, dy, sums, stash, outputs, (outer_totals, layer_totals) = carry
        y, stash, sums, m, is_last = forward(work[0], x, stash, sums)
        if outputs is not None:
            outputs = lax.dynamic_update_index_in_dim(outputs, y, jnp.where(is_last, m, table.waiting_outputs), 0)

        def head(totals: Tree) -> Tree:
            losses, dy, totals = batches.loss_backward(m, y if outputs is None else outputs[m], totals)
            return add_sums(sums, losses), dy, totals

        m, chunk, is_first, is_last = read(work[1])
        sums, dy, outer_totals = lax.cond(is_last, head, lambda totals: (sums, dy, totals), outer_totals)
        dx, layer_totals = run(functools.partial(stack.backward, dy, batches.contexts(m), stash, layer_totals), chunk)
        outer_totals = lax.cond(is_first, lambda t: batches.embed_backward(m, dx, t), lambda t: t, outer_totals)
        x = lax.ppermute(y, STAGE, onward)
        dy = lax.ppermute(dx, STAGE, [(target, source) for source, target in onward])
        return (x, dy, sums, stash, outputs, (outer_totals, layer_totals)), None

    x = jnp.zeros_like(jax.eval_shape(lambda: batches.embed(0)))
    if totals is None:
        (_, sums), _ = lax.scan(evaluation_tick, (x, sums), table.forward[: table.forward_ticks])
        return sums, None
    stash = stack.new_stash(x, batches.contexts(0), table.slots, spare=strategy.masks_layers)
    # The spare place takes what the other chunks put out.
    outputs = lax.empty((table.waiting_outputs + 1, *x.shape), x.dtype) if table.waiting_outputs else None
    start = (x, x, sums, stash, outputs, totals)
    (_, _, sums, _, _, totals), _ = lax.scan(training_tick, start, (table.forward, table.backward))
    return sums, totals


def _run_chunk(branches: Collection[Branch], layers: Callable[[Chunk], Tree], chunk: Chunk) -> Tree:
    """In its own branch, if there are `branches`, so that each loop over layers has a fixed length."""
    if not branches:
        return layers(chunk)
    known = [Chunk(chunk.number if v is None and n else v or 0, chunk.slot, n, chunk.live) for n, v in branches]
    is_own = jnp.array([(chunk.length == each.length) & (chunk.number == each.number) for each in known])
    with jax.named_scope(PASS):
        return lax.switch(is_own.argmax(), [functools.partial(layers, each) for each in known])
