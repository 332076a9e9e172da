"""A block whose MLP is gated for each token by a small router, with an auxiliary loss that keeps the gates open.

jaxgpt train --extension examples/block.py --config.model.block=gated --config.gated.rank=8
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgpt.extend import Norm, build_attention, build_mlp, parameter, register_block


@register_block("gated", per_token=True)  # positions meet only in attention
class GatedBlock(nnx.Module):
    def __init__(self, config, rngs, *, rank: int = 4, penalty: float = 0.01):
        self.dropout, self.penalty = config.hidden_dropout, penalty
        self.attention_norm, self.attention = Norm(config), build_attention(config, rngs)
        self.mlp_norm, self.mlp = Norm(config), build_mlp(config, rngs)
        # Two halves of a bilinear form. It is replicated, and used in fp32 as routers are.
        router = config.init_method_std * jax.random.normal(rngs.params(), (2, config.hidden_size, rank))
        self.router = parameter(router, "matrix", fp32=True)

    def __call__(self, x, context):
        x += context.dropout(self.attention(self.attention_norm(x), context), self.dropout)

        normed = self.mlp_norm(x)
        left, right = jnp.einsum("blh,phr->pblr", normed.astype(jnp.float32), self.router[...])
        gate = jax.nn.sigmoid((left * right).sum(axis=-1))  # [rows, length]
        context.add_loss("shut_gates", self.penalty * (1 - gate) ** 2)
        context.add_metric("gate", gate)
        return x + gate[..., None].astype(x.dtype) * context.dropout(self.mlp(normed, context), self.dropout)
