"""The strategy that a config asks for: by its keys, by a file, or from the planner."""

from jaxgpt.compat.strategy_files import load_strategy
from jaxgpt.config import Config
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.plan.targets import Target


def choose_strategy(config: Config, target: Target | None = None) -> tuple[Config, Strategy]:
    """For the target, or for the devices at hand."""
    import jax

    if config.parallel.strategy == "auto":
        from jaxgpt.plan.auto import auto_strategy

        return config, auto_strategy(config, target)
    return load_strategy(config, target.size if target else jax.device_count())
