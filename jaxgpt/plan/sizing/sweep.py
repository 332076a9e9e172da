"""Time blocks over a grid of shapes, forward and backward, on one device."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.runtime import compiler_options
from jaxgpt.config import Config
from jaxgpt.errors import UserError, is_out_of_memory
from jaxgpt.plan.profiles.timing import Workload, random_like, seconds_in_turns, with_progress
from jaxgpt.plan.sizing.benchmarks import Benchmark
from jaxgpt.train.step_memory import require_host_memory
from jaxgpt.util.jax_internals import cudnn_checks_for

logger = logging.getLogger(__name__)

Row = dict[str, Any]
FIGURES = ("forward_ms", "backward_ms", "forward_tflops", "backward_tflops")
_REPEATS = 4
_MOST_SHAPES = 100_000


def sweep(
    axes: Mapping[str, Sequence[int]], blocks_at: Callable[..., Mapping[str, Benchmark]], config: Config, rounds: int
) -> list[Row]:
    """A row for each block at each point of the grid. Shapes that can't be built, or don't fit, are reported."""
    if (shapes := math.prod(map(len, axes.values()))) > _MOST_SHAPES:
        raise UserError(f"This sweep has {shapes:,} shapes, and the limit is {_MOST_SHAPES:,}. Take larger steps.")
    cases, problems = [], []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        try:
            cases += [(point, name, block) for name, block in blocks_at(**point).items()]
        except UserError as error:
            problems.append(f"{_named(point)}: {error}")
    if not cases:
        raise UserError(f"None of these shapes can be built. At {problems[0]}")
    for problem in problems:
        logger.warning("Skipping %s", problem)
    rows = []
    for point, name, block in with_progress(cases, "Shapes"):
        try:
            forward, backward = time_block(block, config, rounds)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            logger.warning("Skipping %s at %s: it does not fit in the device's memory.", name, _named(point))
            continue
        rates = [block.forward_flops / forward / 1e12 or None, 2 * block.forward_flops / backward / 1e12 or None]
        rows.append(
            {"block": name, **point, **dict(zip(FIGURES, [1e3 * forward, 1e3 * backward, *rates], strict=True))}
        )
    if not rows:
        raise UserError("None of these shapes fits in the device's memory. Take smaller ones.")
    return rows


def time_block(block: Benchmark, config: Config, rounds: int) -> tuple[float, float]:
    """The backward pass is timed alone, from the residuals of a real forward pass."""
    device = jax.local_devices()[0]
    mesh, options = Mesh(np.array([device]), ("device",)), compiler_options(config.compiler, device.platform)
    exact = not config.compiler.allow_tf32 and config.train.precision == "fp32"
    with jax.default_matmul_precision("highest" if exact else "default"), cudnn_checks_for(compute_capability(device)):
        arrays = jax.tree.leaves((block.arguments, jax.eval_shape(block.function, *block.arguments)))
        require_host_memory(sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays), mesh)
        arguments = jax.tree.map(random_like, block.arguments)
        output, pullback = jax.jit(lambda *given: jax.vjp(block.function, *given))(*arguments)
        forward = Workload(lambda _, given: block.function(*given), output, arguments, mesh, _REPEATS)
        backward = Workload(lambda _, given: given[0](given[1]), arguments, (pullback, output), mesh, _REPEATS)
    forward_seconds, backward_seconds = (
        seconds_in_turns([each.compile(options)], rounds)[0] for each in (forward, backward)
    )
    return forward_seconds, backward_seconds


def _named(point: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in point.items())
