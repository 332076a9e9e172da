"""jaxgpt's training step against PyTorch's, on one device: a GPU if JAX has one, else the CPU.

    python benchmarks/against_pytorch.py
    python benchmarks/against_pytorch.py --config=gpt2_124m --config.train.global_batch_size=2

With no --config, the model has 6 layers, hidden size 384, 6 heads, sequence 256 and vocabulary 8192, at batch 8.
Each variant is compiled and then probed for one step. Those with a chance take turns for some rounds, so that
a machine whose speed drifts treats them alike. The result is the ratio of our best median to PyTorch's.

`lean` is a short GPT module, `transformers` is that library's GPT-2, and `regional` is torch.compile block by block.
PyTorch gets scaled-dot-product attention, fused AdamW, clipping, autocast, a padded vocabulary, TF32 on a GPU, and our
allocator setting on a CPU. The fp8 variant has a ratio of its own, and never counts as our best.
"""

import argparse
import dataclasses
import fnmatch
import json
import math
import re
import statistics
import sys
import time
from contextlib import ExitStack, closing
from typing import Any

from peer.worker import Worker, WorkerError
from shapes import preset_and_flags

from jaxgpt.cli.arguments import Parser
from jaxgpt.cluster.hardware import peak_flops
from jaxgpt.config import Config, ModelConfig, load_config
from jaxgpt.errors import UserError
from jaxgpt.model.counts import flops_per_token
from jaxgpt.plan.without_data import settle_shape
from jaxgpt.train.strategy import strategy_from_config

OURS, THEIRS = "jaxgpt", "pytorch"
PRECISIONS = ("fp32", "bf16")
KINDS = (
    "jaxgpt-default",
    "jaxgpt-scanned",
    "jaxgpt-unrolled",
    "lean-eager",
    "transformers-eager",
    "lean-compiled",
    "transformers-compiled",
    "lean-regional",
)
VARIANTS = [f"{kind}-{precision}" for precision in PRECISIONS for kind in KINDS]
FP8 = "jaxgpt-fp8-bf16"
VARIANTS.append(FP8)
DEFAULT_VARIANTS = ["*-default-*", "*-eager-*", "*-compiled-*"]

# A variant leaves the race when its probe is this many times slower than its side's best.
HOPELESS = 1.5
# It is not even tried when its matmuls, or its eager twin, are this many times slower.
FAR_BEHIND = 3
# An emulated precision can take a minute for one large product. Its rate on a small one says enough.
SLOWEST_MATMUL_SECONDS = 5

# The two sides share a GPU's memory. Set these yourself to divide it otherwise.
OUR_ENVIRONMENT = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.45"}
THEIR_ENVIRONMENT = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "HF_HUB_OFFLINE": "1"}

# What the PyTorch models can vary. In all else they are GPT-2.
_FREE_FIELDS = (
    "num_layers hidden_size num_attention_heads ffn_hidden_size seq_length max_position_embeddings vocab_size "
    "make_vocab_size_divisible_by norm_epsilon hidden_dropout attention_dropout init_method_std"
)


@dataclasses.dataclass
class Variant:
    name: str
    first_step_seconds: float | None = None
    """With the compile."""
    first_loss: float | None = None
    parameters: int | None = None
    probe: float = 0.0
    rounds: list[float] = dataclasses.field(default_factory=list)
    """Tokens a second, as is the probe."""
    dropped: str | None = None

    @property
    def side(self) -> str:
        return OURS if self.name.startswith(OURS) else THEIRS

    @property
    def precision(self) -> str:
        return self.name.rpartition("-")[2]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


@dataclasses.dataclass
class Race:
    workers: dict[str, Worker]
    variants: list[Variant]
    tokens_per_step: int
    matmul_size: int
    has_fp8: bool = True
    _matmul_rates: dict[tuple[str, str], list[float]] = dataclasses.field(default_factory=dict)

    def matmul_rates(self, side: str) -> dict[str, float]:
        """By precision. They are measured in every round, since they drift with the rest."""
        return {p: statistics.median(rates) for (whose, p), rates in self._matmul_rates.items() if whose == side}

    def _measure_matmuls(self) -> None:
        for side, worker in self.workers.items():
            for precision in dict.fromkeys(variant.precision for variant in self.variants):
                rate = worker.call("matmul_rate", precision, max(self.matmul_size // 8, 1))
                if 2 * self.matmul_size**3 / rate < SLOWEST_MATMUL_SECONDS:
                    rate = worker.call("matmul_rate", precision, self.matmul_size)
                self._matmul_rates.setdefault((side, precision), []).append(rate)

    def qualify(self) -> None:
        self._measure_matmuls()
        for variant in self.variants:
            variant.dropped = self._why_not_try(variant)
            if not variant.dropped:
                _say(f"compiling {variant.name}")
                start = time.perf_counter()
                try:
                    vars(variant).update(self.workers[variant.side].call("prepare", variant.name))
                    variant.first_step_seconds = time.perf_counter() - start
                    variant.probe = self._speed(variant, 1)
                except WorkerError as error:
                    variant.dropped = f"FAILED: {error}"
        for variant in self.variants:
            if not variant.dropped and variant.probe * HOPELESS < self._best_probe(variant):
                variant.dropped = f"dropped after one step at {variant.probe:,.0f} tokens/s"

    def run(self, rounds: int, seconds: float) -> None:
        left = [variant for variant in self.variants if not variant.dropped]
        for number in range(rounds):
            _say(f"round {number + 1} of {rounds}")
            for variant in reversed(left) if number % 2 else left:
                steps = max(round(seconds * variant.probe / self.tokens_per_step), 1)
                variant.rounds.append(self._speed(variant, steps))
            self._measure_matmuls()

    def _speed(self, variant: Variant, steps: int) -> float:
        result = self.workers[variant.side].call("time", variant.name, steps)
        if not math.isfinite(result["loss"]):
            raise WorkerError(f"the loss of {variant.name} is {result['loss']}")
        return steps * self.tokens_per_step / result["seconds"]

    def _best_probe(self, variant: Variant) -> float:
        """Of its rivals on its own side. fp32 has a comparison of its own, so there it meets only fp32."""
        rivals = [other for other in self.variants if other.side == variant.side and other.name != FP8]
        return max((o.probe for o in rivals if variant.precision != "fp32" or o.precision == "fp32"), default=0.0)

    def _why_not_try(self, variant: Variant) -> str | None:
        if variant.name == FP8 and not self.has_fp8:
            return "not tried: this GPU has no fp8"
        rates, best = self.matmul_rates(variant.side), self._best_probe(variant)
        if best and variant.precision != "fp32" and rates[variant.precision] * FAR_BEHIND < max(rates.values()):
            return f"not tried: its matmuls run at {rates[variant.precision] / max(rates.values()):.0%} of fp32's rate"
        twin = re.sub("compiled|regional", "eager", variant.name)
        if any(other.name == twin and 0 < other.probe * FAR_BEHIND < best for other in self.variants):
            return f"not tried: {twin} is far behind"
        return None


def comparison(variants: list[Variant]) -> dict[str, Any] | None:
    """Our best against their best: the ratio of the medians, and the range of the rounds' own ratios."""
    sides = [[variant for variant in variants if variant.side == side and variant.rounds] for side in (OURS, THEIRS)]
    if not all(sides):
        return None
    ours, theirs = (max(side, key=lambda variant: variant.median) for side in sides)
    ratios = [mine / other for mine, other in zip(ours.rounds, theirs.rounds, strict=True)]
    return {
        "ours": ours.name,
        "theirs": theirs.name,
        "ratio": ours.median / theirs.median,
        "lowest": min(ratios),
        "highest": max(ratios),
    }


def shared_config(args: argparse.Namespace) -> Config:
    """With the micro-batch fixed, so that every variant has the same."""
    for key in ("train.precision", "train.fp8", "compiler.unroll_layers"):
        if key in args.config_flags:
            raise UserError(f"Here {key} belongs to each variant. Choose it with --variants.")
    config = settle_shape(load_config(*preset_and_flags(args)))
    gpt2 = load_config("gpt2_124m", {f"model.{name}": config[f"model.{name}"] for name in _FREE_FIELDS.split()})
    keys = [f"model.{field.name}" for field in dataclasses.fields(ModelConfig)]
    keys += ["data.eod_mask_loss", "data.reset_attention_mask", "data.reset_position_ids", "parallel.strategy"]
    if unlike := [f"{key}={config[key]}" for key in keys if config[key] != gpt2[key]]:
        raise UserError(f"The PyTorch models are plain GPT-2s, so they can't match {', '.join(unlike)}.")
    strategy = strategy_from_config(config, 1)
    return config.override({"train.micro_batch_size": strategy.micro_batch_size(strategy.layers[0])})


def measure(args: argparse.Namespace) -> dict[str, Any]:
    for pattern in args.variants:
        if not fnmatch.filter(VARIANTS, pattern):
            raise UserError(f"No variant matches {pattern!r}. They are {', '.join(VARIANTS)}.")
    if args.rounds < 1 or not 0 < args.seconds < math.inf:
        raise UserError("--rounds and --seconds must be above 0.")
    variants = [Variant(name) for name in VARIANTS if any(fnmatch.fnmatch(name, each) for each in args.variants)]
    config = shared_config(args)
    with ExitStack() as stack:
        workers = {
            OURS: stack.enter_context(closing(Worker(args.jax_python, "jaxgpt_side", OUR_ENVIRONMENT))),
            THEIRS: stack.enter_context(closing(Worker(args.torch_python, "pytorch_side", THEIR_ENVIRONMENT))),
        }
        sides = {OURS: workers[OURS].call("start", config.stated, args.one_state)}
        on_gpu = sides[OURS]["device"] != "cpu"
        sides[THEIRS] = workers[THEIRS].call("start", config.stated, args.one_state, on_gpu, args.compile_mode)
        size = args.matmul_size or (8192 if on_gpu else 2048)
        race = Race(
            workers, variants, config.train.global_batch_size * config.model.seq_length, size, sides[OURS]["fp8"]
        )
        race.qualify()
        race.run(args.rounds, args.seconds)
    rates = {side: race.matmul_rates(side) for side in sides}

    def figures(variant: Variant) -> dict[str, Any]:
        flops = variant.median * flops_per_token(config.model)
        peak = peak_flops(sides[OURS]["device"], variant.precision)
        limit = max(rate[variant.precision] for rate in rates.values())
        return {"tokens_per_second": variant.median, "share_of_limit": flops / limit, "mfu": peak and flops / peak}

    keys = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "vocab_size")
    return {
        "shape": {key: config[f"model.{key}"] for key in keys}
        | {key: config[f"train.{key}"] for key in ("global_batch_size", "micro_batch_size")},
        "sides": sides,
        "matmul_flops_per_second": rates,
        "variants": {v.name: vars(v) | (figures(v) if v.rounds else {}) for v in variants},
        "fp32": comparison([variant for variant in variants if variant.precision == "fp32"]),
        "best": comparison([variant for variant in variants if variant.name != FP8]),
        "fp8": comparison([variant for variant in variants if variant.name == FP8 or variant.side == THEIRS]),
    }


def as_text(result: dict[str, Any]) -> str:
    lines = [", ".join(f"{key} {value}" for key, value in result["shape"].items())]
    for side, facts in result["sides"].items():
        rates = ", ".join(f"{p} {rate / 1e9:,.0f}" for p, rate in result["matmul_flops_per_second"][side].items())
        lines.append(f"{facts['library']} on {facts['device']}; matmul GFLOP/s: {rates}")
    lines += ["", f"{'':<27}{'tokens/s':>10}{'range':>22}{'of limit':>10}{'MFU':>7}{'first step':>12}"]
    for name, variant in result["variants"].items():
        if variant["dropped"]:
            lines.append(f"{name:<27}  {variant['dropped']}")
            continue
        spread = f"{min(variant['rounds']):,.0f} to {max(variant['rounds']):,.0f}"
        mfu = "-" if variant["mfu"] is None else f"{variant['mfu']:.1%}"
        lines.append(
            f"{name:<27}{variant['tokens_per_second']:>10,.0f}{spread:>22}{variant['share_of_limit']:>10.0%}{mfu:>7}"
            f"{variant['first_step_seconds']:>10.1f} s"
        )
    lines += ["The limit is model FLOPs at the better of the two matmul rates.", ""]
    for title, key in (("fp32", "fp32"), ("best of any precision", "best"), ("with our fp8", "fp8")):
        if found := result[key]:
            lines.append(
                f"{title}: {found['ratio']:.2f}x ({found['lowest']:.2f} to {found['highest']:.2f} by round), "
                f"{found['ours']} against {found['theirs']}"
            )
    return "\n".join(lines)


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--config", metavar="PRESET_OR_FILE", help="with --config.KEY=VALUE, as for `jaxgpt train`")
    parser.add_argument(
        "--variants",
        nargs="+",
        default=DEFAULT_VARIANTS,
        metavar="GLOB",
        help=f"of {', '.join(VARIANTS)} (default: {', '.join(DEFAULT_VARIANTS)})",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of a turn; at least a step (default: 2)")
    parser.add_argument("--jax-python", default=sys.executable, metavar="PYTHON", help="our side's interpreter")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON", help="PyTorch's interpreter")
    parser.add_argument("--compile-mode", default="default", help="torch.compile's, such as max-autotune-no-cudagraphs")
    parser.add_argument("--matmul-size", type=int, help="for the limit (default: 8192 on a GPU, 2048 on a CPU)")
    parser.add_argument(
        "--one-state", action="store_true", help="a side holds one variant's state at a time, for large models"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    try:
        args = parser.parse_words(sys.argv[1:])
        result = measure(args)
    except (UserError, WorkerError, OSError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(result) if args.json else as_text(result))
    if any((variant["dropped"] or "").startswith("FAILED") for variant in result["variants"].values()):
        sys.exit("error: a variant failed, so its side may be weaker than it could be.")


if __name__ == "__main__":
    main()
