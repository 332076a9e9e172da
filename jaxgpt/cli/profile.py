"""`jaxgpt profile`: measure the hardware or the model, for `jaxgpt plan --profile`."""

import argparse
import json
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgpt.cli.arguments import add_config_arguments, config_from
from jaxgpt.cli.numbers import positive, series, whole
from jaxgpt.cluster.targets import Target
from jaxgpt.config import SETTINGS, Config, load_config
from jaxgpt.errors import UserError
from jaxgpt.util.paths import writable
from jaxgpt.util.terminal import show

if TYPE_CHECKING:
    from jaxgpt.cluster.profile import HardwareProfile
    from jaxgpt.plan.profiles.model import ModelProfile
    from jaxgpt.plan.profiles.timing import Alive

logger = logging.getLogger(__name__)

_MOST_MESSAGE_MIB = 2**15

# Flags of `profile hardware`, with their defaults on a GPU and on a CPU.
_LADDERS: dict[str, tuple[Any, Any]] = {
    "start_mb": (1, 1 / 64),
    "end_mb": (1024, 4),
    "scale": (4, 4),
    "matmul_sizes": ([512, 1024, 2048, 4096, 8192], [64, 128, 256, 512]),
    "precision": (["bf16", "fp16", "fp32"], ["fp32", "bf16"]),
    "group": ("slowest", "slowest"),
    "overlap_multiple": (4, 4),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="{hardware,model}")
    hardware = actions.add_parser("hardware", help="matmul rate, and the latency and bandwidth of collectives")
    model = actions.add_parser("model", help="time and memory of a layer, the embedding and the head")
    for each in (hardware, model):
        each.add_argument("--output", type=Path, metavar="FILE", help="write the profile here")
        each.add_argument("--rounds", type=whole, default=5, metavar="N", help="timings to take the median of")
        each.add_argument("--json", action="store_true", help="print one JSON object")

    add = hardware.add_argument
    add("--target", metavar="GPU:HOSTSxGPUS", help="measure nothing, and write this cluster's data-sheet profile")
    add("--start-mb", type=positive, metavar="MIB", help="the smallest message (default: 1; on a CPU 1/64)")
    add("--end-mb", type=positive, metavar="MIB", help="the largest (default: 1024; on a CPU 4)")
    add("--scale", type=positive, metavar="F", help="the factor between sizes (default: 4)")
    add(
        "--matmul-sizes",
        type=series,
        metavar="N,N",
        help="sides of square matmuls (default: 512:8192:x2; on a CPU 64:512:x2)",
    )
    add("--precision", nargs="+", choices=SETTINGS["train.precision"].choices, help="of the matmuls")
    add("--group", choices=("slowest", "mean", "first"), help="which of the groups that run at once counts")
    add("--overlap-multiple", type=positive, metavar="F", help="compute over traffic in the overlap test (default: 4)")

    add_config_arguments(model)
    add, recomputes = model.add_argument, SETTINGS["parallel.recompute"].choices
    add("--target", metavar="GPU:HOSTSxGPUS", help="run nothing, and take the compiler's figures for these GPUs")
    add("--micro-batch", type=series, metavar="N,N", help="samples on a device (default: the config's, or 1)")
    add("--max-tensor", type=whole, default=8, metavar="N", help="the greatest tensor degree (default: 8)")
    add("--recompute", nargs="+", choices=recomputes, default=recomputes, help="the kinds to profile (default: all)")
    add("--depths", type=series, default=[2], metavar="N[,N]", help="layers to time; of two depths, the difference")
    add(
        "--zero3", action="store_true", help="split the layers' weights over the devices, for a layer too large for one"
    )


def run(args: argparse.Namespace) -> None:
    from jaxgpt.cluster import processes
    from jaxgpt.cluster.runtime import configure
    from jaxgpt.cluster.watchdog import Watchdog
    from jaxgpt.plan.profiles.files import as_json, write_profile
    from jaxgpt.plan.profiles.tables import as_text
    from jaxgpt.plan.without_data import compile_on_host, settle_shape

    config = settle_shape(config_from(args)) if args.action == "model" else load_config()
    target = None if args.target is None else Target.parse(args.target)
    configure(config.compiler)
    if target:
        compile_on_host()
    with Watchdog(config.train.stall_timeout_seconds) as watchdog:
        processes.join(config.train.stall_timeout_seconds)
        watchdog.progress("profiling")
        processes.require_agreement({key: str(value) for key, value in vars(args).items()})
        output = args.output and processes.from_first(lambda: str(writable(args.output, vars(args).get("config"))))
        alive = watchdog.progress
        profile = _model(args, config, target, alive) if args.action == "model" else _hardware(args, target, alive)
        if processes.rank() == 0:
            if output:
                write_profile(profile, Path(output))
                logger.info("Wrote %s. Plan with --profile %s", output, shlex.quote(output))
            show(json.dumps(as_json(profile)) if args.json else as_text(profile))


def _hardware(args: argparse.Namespace, target: Target | None, alive: "Alive") -> "HardwareProfile":
    import jax

    from jaxgpt.cluster.profile import data_sheet
    from jaxgpt.plan.profiles.measure_hardware import Ladders, measure_hardware

    given = {name: getattr(args, name) for name in _LADDERS if getattr(args, name) is not None}
    if target:
        if given:
            raise UserError(f"--target measures nothing, so --{next(iter(given)).replace('_', '-')} can't apply.")
        return data_sheet(target)
    flags = {name: defaults[jax.default_backend() == "cpu"] for name, defaults in _LADDERS.items()} | given
    sizes = [flags["start_mb"]]
    if flags["scale"] < 1.1:
        raise UserError(f"--scale is the factor between sizes, and must be at least 1.1, not {flags['scale']:g}.")
    if flags["end_mb"] < flags["start_mb"]:
        raise UserError(f"--end-mb {flags['end_mb']:g} is below --start-mb {flags['start_mb']:g}. Set both.")
    if flags["end_mb"] > _MOST_MESSAGE_MIB:
        raise UserError(f"--end-mb must be at most {_MOST_MESSAGE_MIB:,}, not {flags['end_mb']:g}.")
    while sizes[-1] * flags["scale"] <= flags["end_mb"] * 1.001:
        sizes.append(sizes[-1] * flags["scale"])
    messages = [round(size * 2**20) for size in sizes]
    matmuls = flags["matmul_sizes"], flags["precision"]
    return measure_hardware(Ladders(messages, *matmuls, flags["group"], flags["overlap_multiple"], args.rounds), alive)


def _model(args: argparse.Namespace, config: Config, target: Target | None, alive: "Alive") -> "ModelProfile":
    from jaxgpt.plan.profiles.measure_model import Cases, measure_model

    if len(args.depths) > 2:
        raise UserError("--depths takes one depth, or two whose difference gives a layer's time.")
    for key in sorted(key for key in config.chosen if key.startswith("parallel.")):
        logger.warning("%s has no effect: a profile covers many layouts. See --max-tensor and --recompute.", key)
    sizes = args.micro_batch or [config.train.micro_batch_size or 1]
    SETTINGS["train.micro_batch_size"].parse(max(sizes))
    cases = Cases(sizes, args.max_tensor, args.recompute, args.depths, args.zero3, args.rounds)
    return measure_model(config, cases, target, alive)
