"""Extensions that use what the examples don't: plain Flax, split branches, and an optimizer with norms."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxgpt import extend
from jaxgpt.extend import B, ColumnLinear, Norm, P, RowLinear, S, parameter


@extend.register_block("mixer")
class Mixer(nnx.Module):
    """It declares nothing, and mixes positions by itself."""

    def __init__(self, config, rngs, *, width: int = 3):
        size = config.hidden_size
        self.norm = nnx.LayerNorm(size, rngs=rngs)
        self.convolution = nnx.Conv(size, size, width, padding="CAUSAL", feature_group_count=size, rngs=rngs)
        self.linears = nnx.List([nnx.Linear(size, 10, rngs=rngs), nnx.Linear(10, size, rngs=rngs)])
        self.strength = nnx.Param(jnp.float32(0.5))

    def __call__(self, x, context):
        hidden = jnp.tanh(self.linears[0](self.convolution(self.norm(x))))
        context.add_loss("size", (hidden**2).mean(axis=-1))
        return x + self.strength * context.dropout(self.linears[1](hidden), 0.2)


@extend.register_attention("local", per_token=True)
class LocalAttention(nnx.Module):
    """A window, a cap, QK-norm, a scale for each head, and a gate for each token."""

    def __init__(self, config, rngs, *, window: int = 5, honest: bool = True):
        self.size, self.window, heads = config.kv_channels, window, config.num_attention_heads
        self.q, self.k, self.v = (ColumnLinear(config, heads * self.size, rngs, units=heads) for _ in range(3))
        self.norm = Norm(config, self.size, gradient=P if honest else B)
        self.scales = parameter(jnp.ones((heads, 1)), "gain", S(0))
        self.router = nnx.Linear(config.hidden_size, 1, rngs=rngs)
        self.output = RowLinear(config, heads * self.size, rngs, units=heads)

    def __call__(self, x, context):
        q, k, v = (linear(x, context) for linear in (self.q, self.k, self.v))
        q, k, v = (part.reshape(*part.shape[:2], -1, self.size) for part in (q, k, v))
        q, k = (context.rotate(self.norm(part)) for part in (q, k))
        mixed = context.attend(q * self.scales[...], k, v, scale=0.7, window=self.window, softcap=3.0)
        mixed = context.dropout(mixed.reshape(*mixed.shape[:2], -1), 0.1, split=True)
        mixed *= context.to_columns(jax.nn.sigmoid(self.router(x)))
        context.add_loss("mixed", 0.01 * (mixed**2).sum(axis=-1), split=True)
        return self.output(mixed, context)


@extend.register_optimizer("factored")
def factored(learning_rate, weight_decay, parameters):
    """Its updates depend on whole arrays, and only some of its state is shaped like them."""
    rms = optax.scale_by_factored_rms(min_dim_size_to_factor=8, epsilon=1e-8)
    matrices = jax.tree.map(lambda each: each.role == "matrix", parameters)
    return optax.chain(
        rms, optax.masked(optax.trace(0.9), matrices), optax.scale_by_trust_ratio(), optax.scale(-learning_rate)
    )
