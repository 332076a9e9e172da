"""What a layer keeps for its backward pass, besides its input. Norms, GELU and dropout masks are always done again."""

from collections.abc import Callable

import jax
from jax.extend.core import Primitive

KEPT = {
    "none": ("qkv", "attention", "residual", "mlp_hidden"),
    "selective": ("qkv", "attention", "residual"),
    "full": (),
}

# Naming cuDNN's output would not keep the softmax statistics beside it, so the policy goes by its primitive.
CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"


def keep_policy(recompute: str, pieces: int) -> Callable[..., bool]:
    names = KEPT[recompute]
    if pieces > 1 and names:
        # Recomputing across one of Domino's barriers would drag the other pieces' matmuls along.
        names += ("branch_input",)
    is_named = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(primitive: Primitive, *operands: object, **parameters: object) -> bool:
        if primitive.name == CUDNN_FORWARD:
            return "attention" in names
        return is_named(primitive, *operands, **parameters)

    return policy
