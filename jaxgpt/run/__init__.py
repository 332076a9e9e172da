"""A training job from start to end: all that `jaxgpt train` does."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from jaxgpt.config import Config
from jaxgpt.run.signals import StopRequests
from jaxgpt.util.paths import expand_home


def run_job(
    config: Config,
    workdir: Path | None,
    check_loss: bool = False,
    for_devices: Callable[[int], Config] | None = None,
    move: str | None = None,
) -> int:
    """Train in `workdir`, or go on from its newest checkpoint. Without a workdir, nothing is written.

    With `check_loss`, compare the layout with one device instead. `for_devices` gives the final config, for callers
    that need the devices to work it out. `move` is the `jaxgpt branch` that a new run is recorded as coming from.
    Gives the exit status.
    """
    stop = StopRequests(config.train.exit_after_minutes)
    with nullcontext() if check_loss else stop:  # a check has nothing to save, so signals end it at once
        # Imported here so that a signal is heard during the seconds that JAX takes to load.
        import jax

        from jaxgpt.cluster import processes
        from jaxgpt.cluster.runtime import configure
        from jaxgpt.cluster.watchdog import Watchdog
        from jaxgpt.run.training import compare_with_one_device, first_process_logs, train

        configure(config.compiler)
        with Watchdog(config.train.stall_timeout_seconds) as watchdog:
            processes.join(config.train.stall_timeout_seconds)
            with first_process_logs():
                if for_devices is not None:
                    config = for_devices(jax.device_count())
                if check_loss:
                    compare_with_one_device(config)
                    return 0
                return train(config, workdir and expand_home(workdir), stop, watchdog, move)
