"""A ring on a single device, which plays each of its devices in turn. So one GPU can check it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxgpt.kernels.passes import Masks, Passes
from jaxgpt.kernels.ring import ring_passes


def ring_on_one_device(passes, devices):
    """Passes over whole rows. Each of the ring's calls reaches `passes` just as it would on a device of its own."""

    def in_turn(one_pass):
        return lambda spec, *arrays: sequential_vmap(partial(one_pass, spec))(*arrays)

    def deal(x, axis):
        return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, devices, *x.shape[axis + 1 :]), axis + 1, 0)

    def collect(x, axis):
        x = jnp.moveaxis(x, 0, axis + 1)
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])

    def on_whole_rows(one_pass, given, made):
        """`given` and `made` are the axes of the positions, in its arguments and in its results."""

        def run(spec, *arrays):
            dealt = jax.tree.map(lambda axis, x: x if x is None else deal(x, axis), given, arrays)
            return tuple(map(collect, jax.vmap(partial(one_pass, spec), axis_name="ring")(*dealt), made))

        return run

    ring, inputs = ring_passes(Passes(*map(in_turn, passes)), ("ring",)), (1, 1, 1, Masks(1, 1, 2))
    return Passes(
        on_whole_rows(ring.forward, inputs, (1, 2)), on_whole_rows(ring.backward, (*inputs, 1, 2, 1), (1, 1, 1))
    )
