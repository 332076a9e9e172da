"""What `jaxgpt plan` prints."""

import dataclasses
from typing import Any

from jaxgpt.cluster.hardware import peak_flops
from jaxgpt.explain.saving import saving_bytes
from jaxgpt.model.counts import flops_per_token, parameter_count
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import Estimate
from jaxgpt.plan.planner import UNCHECKED_SHARE, Outcome
from jaxgpt.util.text import GIB, columns, size_text


def summarise(outcome: Outcome, cost_model: CostModel, time_factor: float) -> dict[str, Any]:
    """The chosen plan's figures stand at the top level, and again as the first of `plans`."""
    plans = [_describe(plan, cost_model, time_factor) for plan in outcome.plans]
    return {
        **plans[0],
        "compiled_peak_bytes": outcome.compiled_peak_bytes,
        "budget_bytes": outcome.budget,
        "parameters": parameter_count(cost_model.config.model),
        "device": cost_model.hardware.device,
        "devices": cost_model.hardware.devices,
        "hardware_source": cost_model.hardware.source,
        "model_measurements": len(cost_model.measurements),
        "attention": cost_model.kernel(outcome.plans[0].strategy.context).name,
        "not_modelled": cost_model.left_out(),
        "plans": plans,
        "rejected": [
            _describe(plan, cost_model, time_factor) | {"compiled_peak_bytes": peak} for plan, peak in outcome.rejected
        ],
    }


def _describe(plan: Estimate, cost_model: CostModel, time_factor: float) -> dict[str, Any]:
    model, train, strategy = cost_model.config.model, cost_model.config.train, plan.strategy
    seconds = time_factor * plan.step_seconds
    samples_per_second = strategy.global_batch_size / seconds
    peak = peak_flops(cost_model.hardware.device, train.precision)
    flops = samples_per_second * model.seq_length * flops_per_token(model)
    samples = cost_model.config.planned_samples  # as many whichever batch the plan has
    return {
        "description": str(strategy),
        "predicted_step_seconds": seconds,
        "predicted_peak_bytes": plan.peak_bytes,
        "saving_bytes": saving_bytes(cost_model.config, strategy),
        "tokens_per_second": samples_per_second * model.seq_length,
        "mfu": peak and flops / (peak * strategy.devices),
        "days": samples and samples / samples_per_second / 86400,
        "seconds": {kind: time_factor * value for kind, value in plan.seconds.items()},
        "memory": plan.memory,
        "strategy": dataclasses.asdict(strategy),
    }


def as_text(summary: dict[str, Any]) -> str:
    kinds = list(summary["memory"])
    rows = [["plan", "step s", "tokens/s", "MFU", "days", "peak GiB", *kinds]]
    for number, plan in enumerate(summary["plans"], start=1):
        sizes = [plan["predicted_peak_bytes"], *plan["memory"].values()]
        rows.append(
            [
                str(number),
                f"{plan['predicted_step_seconds']:.4g}",
                f"{plan['tokens_per_second']:,.0f}",
                "-" if plan["mfu"] is None else f"{plan['mfu']:.1%}",
                "-" if plan["days"] is None else f"{plan['days']:{',.0f' if plan['days'] >= 100 else '.3g'}}",
                *(f"{size / GIB:.{2 if sizes[0] > GIB else 4}f}" for size in sizes),
            ]
        )
    total, budget = summary["predicted_step_seconds"], size_text(summary["budget_bytes"])
    shares = [f"{kind} {value / total:.1%}" for kind, value in summary["seconds"].items() if value >= total / 2000]
    if (compiled := summary["compiled_peak_bytes"]) is None:
        verdict = f"Not compiled, so plans were held to {UNCHECKED_SHARE:.0%} of the budget of {budget}."
    else:
        verdict = f"Plan 1 fits: compiled, it needs {size_text(compiled)} of the budget of {budget}."
    measured = f" and {summary['model_measurements']} measurements of the model" * bool(summary["model_measurements"])
    lines = [
        f"{summary['parameters']:,} parameters on {summary['devices']} x {summary['device']}.",
        f"Predicted from the {summary['hardware_source']}{measured}.",
        *(f"The predictions leave out {name}." for name in summary["not_modelled"]),
        "",
        columns(rows),
        "",
        *(f"{number}: {plan['description']}" for number, plan in enumerate(summary["plans"], start=1)),
        "",
        f"Plan 1's time: {', '.join(shares)}.",
        *(
            f"Passed over, since it compiled to {size_text(plan['compiled_peak_bytes'])}: {plan['description']}"
            for plan in summary["rejected"]
        ),
        verdict,
    ]
    return "\n".join(lines)
