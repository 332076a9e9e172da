"""The `optimizer` group."""

import functools
from dataclasses import dataclass

from jaxgpt.config.groups import EXAMPLE, parse_groups
from jaxgpt.config.limits import DIVISOR, MOST_COUNT, MOST_FLOAT, MOST_SAMPLES, MOST_SHARE
from jaxgpt.config.setting import setting
from jaxgpt.errors import UserError

_scheduled = functools.partial(setting, resume="schedule")


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, its schedules, and the fp16 loss scale."""

    name: str = setting(
        "adamw",
        "`adamw`, `muon` (on matrices, with AdamW on the rest), or one that you have registered.",
        names="optimizer",
    )
    groups: str | None = setting(
        None, f'Parameters with settings of their own, by role or name, as in "{EXAMPLE}".', resume="noted"
    )
    lr: float = _scheduled(6e-4, "Peak learning rate.", least=0, most=MOST_FLOAT)
    min_lr: float = _scheduled(None, "Rate at the end of decay. Unset: lr / 10.", least=0, follows=lambda o: o.lr / 10)
    warmup_init_lr: float = _scheduled(0.0, "Rate at the start of warm-up.", least=0)
    warmup_iters: int | None = _scheduled(
        None, "Warm-up length in steps. Unset: no warm-up.", least=0, most=MOST_SAMPLES
    )
    warmup_samples: int | None = _scheduled(None, "Warm-up length in samples.", least=0, most=MOST_SAMPLES)
    warmup_tokens: int | None = _scheduled(None, "The same in tokens.", least=0, most=MOST_SAMPLES)
    warmup_fraction: float | None = _scheduled(None, "Warm-up length as a share of the decay length.", least=0, most=1)
    decay_style: str = _scheduled(
        "cosine", "How the rate falls.", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    decay_iters: int | None = _scheduled(
        None, "The step at which decay ends. Unset: the end of the run.", least=1, most=MOST_SAMPLES
    )
    decay_samples: int | None = _scheduled(None, "The same in samples.", least=1, most=MOST_SAMPLES)
    decay_tokens: int | None = _scheduled(None, "The same in tokens.", least=1, most=MOST_SAMPLES)
    wsd_decay_iters: int | None = _scheduled(None, "Length in steps of WSD's final decay.", least=1, most=MOST_SAMPLES)
    wsd_decay_samples: int | None = _scheduled(None, "The same in samples.", least=1, most=MOST_SAMPLES)
    wsd_decay_tokens: int | None = _scheduled(None, "The same in tokens.", least=1, most=MOST_SAMPLES)
    wsd_decay_fraction: float | None = _scheduled(None, "The same as a share of the decay length.", above=0, most=1)
    wsd_decay_style: str = _scheduled(
        "exponential", "Shape of WSD's final decay.", choices=("linear", "cosine", "exponential", "minus_sqrt")
    )
    weight_decay: float = _scheduled(
        0.1, "Decoupled weight decay. Biases and norms are exempt.", least=0, most=MOST_FLOAT
    )
    weight_decay_style: str = _scheduled(
        "constant", "How weight decay moves from its start to its end value.", choices=("constant", "linear", "cosine")
    )
    start_weight_decay: float = _scheduled(
        None,
        "Weight decay at the start. Unset: `weight_decay`.",
        least=0,
        most=MOST_FLOAT,
        follows=lambda o: o.weight_decay,
    )
    end_weight_decay: float = _scheduled(
        None,
        "Weight decay at the end of the run. Unset: `weight_decay`.",
        least=0,
        most=MOST_FLOAT,
        follows=lambda o: o.weight_decay,
    )
    beta1: float = setting(0.9, "Decay of Adam's first moment.", least=0, most=MOST_SHARE, resume="noted")
    beta2: float = setting(0.95, "Decay of Adam's second moment.", least=0, most=MOST_SHARE, resume="noted")
    eps: float = setting(1e-8, "Added to Adam's denominator.", **DIVISOR, resume="noted")
    muon_momentum: float = setting(0.95, "Decay of Muon's momentum.", least=0, most=MOST_SHARE, resume="noted")
    muon_nesterov: bool = setting(True, "Muon's momentum is Nesterov's.", resume="noted")
    muon_steps: int = setting(5, "Newton-Schulz steps that orthogonalise an update.", least=1, most=100, resume="noted")
    muon_coefficients: str = setting(
        "simple",
        "Of those steps. `simple` repeats Muon's original ones; `quintic` cycles through five tuned sets; "
        "`polar_express` converges.",
        choices=("simple", "quintic", "polar_express"),
        resume="noted",
    )
    muon_scale_mode: str = setting(
        "spectral",
        "An orthogonal update is multiplied by the root of: the matrix's longer side (`spectral`), outputs / inputs "
        "(`unit_rms_norm`), or that but at least 1 (`shape_scaling`).",
        choices=("spectral", "unit_rms_norm", "shape_scaling"),
        resume="noted",
    )
    muon_scale: float = setting(
        0.2,
        "And by this. The default gives `spectral` updates about AdamW's size, so that one rate suits both.",
        **DIVISOR,
        resume="noted",
    )
    clip_grad: float = setting(
        1.0, "Greatest global norm of the gradient. 0 turns clipping off.", least=0, most=MOST_FLOAT, resume="noted"
    )
    loss_scale: float | None = setting(
        None, "A constant loss scale for fp16. Unset: dynamic.", **DIVISOR, resume="loss_scale"
    )
    initial_loss_scale: float = setting(2.0**32, "Where the dynamic loss scale starts.", **DIVISOR, resume="loss_scale")
    min_loss_scale: float = setting(1.0, "Floor of the dynamic loss scale.", **DIVISOR, resume="loss_scale")
    loss_scale_window: int = setting(
        1000, "Clean steps after which the dynamic scale doubles.", least=1, most=MOST_COUNT
    )
    hysteresis: int = setting(2, "Overflows after which the dynamic scale starts to halve.", least=1, most=MOST_COUNT)

    @property
    def names(self) -> set[str]:
        """Of the run's optimizer, and of its groups' own."""
        return {self.name, *(group.optimizer for group in parse_groups(self.groups) if group.optimizer)}

    def check(self) -> None:
        parse_groups(self.groups)
        for name in ("min_lr", "warmup_init_lr"):
            if getattr(self, name) > self.lr:
                raise UserError(f"optimizer.{name}={getattr(self, name)} is above optimizer.lr={self.lr}. Lower it.")
        if self.decay_style == "WSD" and not (
            self.wsd_decay_iters or self.wsd_decay_samples or self.wsd_decay_tokens or self.wsd_decay_fraction
        ):
            raise UserError("optimizer.decay_style=WSD needs the final decay's length: set optimizer.wsd_decay_iters.")
        if self.weight_decay_style == "constant" and self.start_weight_decay != self.end_weight_decay:
            raise UserError(
                "optimizer.start_weight_decay and optimizer.end_weight_decay differ, but "
                "optimizer.weight_decay_style is constant. Set it to linear or cosine."
            )
        if self.min_loss_scale > self.initial_loss_scale:
            raise UserError("optimizer.min_loss_scale is above optimizer.initial_loss_scale. Lower it.")
