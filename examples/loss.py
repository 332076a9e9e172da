"""Cross-entropy with PaLM's z-loss, which keeps the softmax's denominator near 1.

jaxgpt train --extension examples/loss.py --config.train.loss=z_loss --config.z_loss.weight=1e-3
"""

import jax
import optax

from jaxgpt.extend import register_loss


@register_loss("z_loss")
def z_loss(logits, labels, *, weight: float = 1e-4):
    """Logits [tokens, vocabulary] and labels [tokens] give a loss for each token."""
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return cross_entropy + weight * jax.nn.logsumexp(logits, axis=-1) ** 2
