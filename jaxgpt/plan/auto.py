"""What the planner settles at the start of a run, alike on every process: all of a strategy, or only its stages."""

import functools
import logging

import jax

from jaxgpt.cluster import processes
from jaxgpt.cluster.profile import data_sheet, devices_at_hand
from jaxgpt.cluster.targets import Target
from jaxgpt.config import Config
from jaxgpt.explain.compiling import compile_without_gpu
from jaxgpt.explain.memory import memory_limit
from jaxgpt.explain.saving import saving_bytes
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import estimate
from jaxgpt.plan.planner import UNCHECKED_SHARE, choose_plan
from jaxgpt.plan.search.space import space_of
from jaxgpt.train.step import Trainer
from jaxgpt.train.step_memory import POOL_SHARE, largest_peak
from jaxgpt.train.strategy import strategy_from_config
from jaxgpt.util.text import size_text

logger = logging.getLogger(__name__)


def auto_strategy(config: Config, target: Target | None = None) -> Strategy:
    """Every process must call this. Nothing is timed, so a restart on the same devices gets the same plan."""
    hardware = data_sheet(target) if target else devices_at_hand()
    # A CPU's share of the host's memory is no hard limit, and is not worth a compile.
    check = None if hardware.device == "cpu" else functools.partial(compiled_peak, config, target)
    plan = choose_plan(CostModel(config, hardware), space_of(config), default_budget(target), check).plans[0]
    logger.info("Planned for %s on each device, from the %s.", size_text(plan.peak_bytes), hardware.source)
    return plan.strategy


def stated_strategy(config: Config, target: Target | None = None) -> Strategy:
    """That of the `parallel` keys. Stages that leave room for the head take more memory, so only if there is some."""
    devices = target.size if target else jax.device_count()
    balanced, even = (strategy_from_config(config, devices, balances) for balances in (True, False))
    if balanced == even or (hardware := data_sheet(target) if target else devices_at_hand(warn=False)).device == "cpu":
        return balanced
    needed = max(estimate(CostModel(config, hardware), balanced).peak_bytes, saving_bytes(config, balanced))
    return balanced if needed <= UNCHECKED_SHARE * default_budget(target) else even


def default_budget(target: Target | None) -> int:
    return int(POOL_SHARE * min(processes.gather(memory_limit(target)).values()))


def compiled_peak(config: Config, target: Target | None, strategy: Strategy) -> int:
    trainer = Trainer(config, strategy, eod_token=0, devices=target.devices() if target else None)
    return largest_peak(compile_without_gpu(trainer) if target else trainer.compile_step(), trainer.mesh)
