"""Lion (Chen et al., 2023), which keeps one moment where Adam keeps two.

jaxgpt train --extension examples/optimizer.py --config.optimizer.name=lion --config.optimizer.lr=3e-4
"""

import jax
import optax

from jaxgpt.extend import register_optimizer


@register_optimizer("lion", elementwise=True)  # so it can work on the weights just as they are sharded
def lion(learning_rate, weight_decay, parameters, *, beta1: float = 0.9, beta2: float = 0.99):
    decays = jax.tree.map(lambda parameter: parameter.decays, parameters)
    return optax.lion(learning_rate, beta1, beta2, weight_decay=weight_decay, mask=decays)
