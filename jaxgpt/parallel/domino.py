"""Domino: pieces of a micro-batch take turns, so that one's collectives run behind another's matmuls.

A layer opts in by calling `Layout.to_columns` and `from_rows`. Its trace is cut at those into phases, which alternate:
communicate, compute, communicate... With each piece one phase behind the last, every round holds both kinds,
independent of each other. A barrier ends the round. Without it XLA merges the pieces' collectives into one, and nothing
overlaps. The barriers' gradients are barriers too, so the backward pass has the same rounds in reverse.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var

from jaxgpt.parallel.mesh import BRANCH_INPUT, BRANCH_OUTPUT
from jaxgpt.util.trees import Tree


def interleave(function: Callable[[Tree], Tree], pieces: Sequence[Tree]) -> list[Tree]:
    """The function's result for each piece. They all have the same shapes."""
    traced, result = jax.make_jaxpr(function, return_shape=True)(pieces[0])
    phases = [_phases(traced, jax.tree.leaves(piece)) for piece in pieces]
    waiting = list(range(len(phases)))
    running: dict[int, jax.Array] = {}
    results: dict[int, list[jax.Array]] = {}
    while waiting or running:
        turns = [*running.items(), *([(waiting.pop(0), None)] if waiting else [])]
        for number, value in turns:
            try:
                running[number] = phases[number].send(value)
            except StopIteration as end:
                results[number] = end.value
                running.pop(number, None)
        if running and len(running) + len(results) > 1:
            running, results = lax.optimization_barrier((running, results))
    return [jax.tree.unflatten(jax.tree.structure(result), results[number]) for number in range(len(pieces))]


def _phases(traced: Any, inputs: list[jax.Array]) -> Generator[jax.Array, Any, list[jax.Array]]:
    """Evaluate a jaxpr. Each value that ends a phase is yielded, and replaced by what is sent back."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))

    def evaluate(equations: list[Any], outputs: Sequence[Var]) -> list[jax.Array]:
        part = jaxpr.replace(constvars=[], invars=list(values), eqns=equations, outvars=list(outputs))
        return jax.core.eval_jaxpr(part, [], *values.values())

    first = 0
    for number, equation in enumerate(jaxpr.eqns):
        if equation.primitive.name == "name" and equation.params["name"] in (BRANCH_INPUT, BRANCH_OUTPUT):
            made = [variable for each in jaxpr.eqns[first:number] for variable in each.outvars]
            values |= dict(zip(made, evaluate(jaxpr.eqns[first:number], made), strict=True))
            values[equation.invars[0]] = yield values[equation.invars[0]]
            first = number
    return evaluate(jaxpr.eqns[first:], jaxpr.outvars)
