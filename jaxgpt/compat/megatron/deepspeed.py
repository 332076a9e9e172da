"""DeepSpeed's JSON file. Where it and a flag disagree, it wins."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxgpt.compat.megatron.draft import Draft
from jaxgpt.config import SETTINGS
from jaxgpt.config.setting import Setting
from jaxgpt.errors import UserError, did_you_mean
from jaxgpt.json_files import naming, read_json_object

KEYS = {
    "train_batch_size": "train.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.accumulation_steps",
    "steps_per_print": "train.log_interval",
    "zero_optimization.stage": "parallel.zero",
    "gradient_clipping": "optimizer.clip_grad",
    "wall_clock_breakdown": "log.time_breakdown",
    "bf16.enabled": "train.precision",
    "fp16.enabled": "train.precision",
    "fp16.loss_scale": "optimizer.loss_scale",
    "fp16.initial_scale_power": "optimizer.initial_loss_scale",
    "fp16.loss_scale_window": "optimizer.loss_scale_window",
    "fp16.hysteresis": "optimizer.hysteresis",
    "fp16.min_loss_scale": "optimizer.min_loss_scale",
}
# A name stands for its whole section.
NO_EFFECT = {
    "gradients are always accumulated in fp32": """prescale_gradients gradient_predivide_factor data_types
        communication_data_type fp32_allreduce fp16.auto_cast bf16.immediate_grad_update""",
    "XLA chooses and overlaps the collectives": """zero_optimization.overlap_comm zero_optimization.reduce_scatter
        zero_optimization.reduce_bucket_size zero_optimization.allgather_partitions
        zero_optimization.allgather_bucket_size zero_optimization.round_robin_gradients
        zero_optimization.stage3_prefetch_bucket_size zero_optimization.zero_hpz_partition_size sparse_gradients""",
    "XLA manages memory": """activation_checkpointing zero_optimization.contiguous_gradients
        zero_optimization.sub_group_size zero_optimization.stage3_max_live_parameters
        zero_optimization.stage3_max_reuse_distance zero_optimization.stage3_param_persistence_threshold""",
    "nothing is offloaded to the host": """zero_optimization.offload_optimizer zero_optimization.offload_param
        zero_optimization.cpu_offload zero_force_ds_cpu_optimizer aio""",
    "checkpoints are always whole, written in the background, and free of the layout": """checkpoint
        zero_optimization.elastic_checkpoint zero_optimization.stage3_gather_16bit_weights_on_model_save
        zero_optimization.stage3_gather_fp16_weights_on_model_save""",
    "bf16 needs no loss scale": """bf16.loss_scale bf16.initial_scale_power bf16.loss_scale_window bf16.hysteresis
        bf16.min_loss_scale""",
    "these are DeepSpeed's own checks and reports": """zero_allow_untested_optimizer flops_profiler comms_logger
        dump_state memory_breakdown tensorboard wandb csv_monitor""",
}
_REASONS = {name: reason for reason, names in NO_EFFECT.items() for name in names.split()}
_SECTIONS = ("zero_optimization", "fp16", "bf16")


def apply_deepspeed_file(draft: Draft, path: str) -> None:
    content = read_json_object(path)
    with naming(f"In the DeepSpeed file {path}"):
        stated, faults = {}, []
        for name, given in _entries(content):
            if name in KEYS:
                if given != "auto":  # which leaves it to the flags
                    stated[name] = _parse(name, given)
            elif name in _REASONS:
                draft.idle[_REASONS[name]].append(name)
            elif (given.get("enabled") if isinstance(given, dict) else given) is False:
                draft.idle["their values turn them off"].append(name)
            elif name in ("optimizer", "scheduler"):
                faults.append(f"the section {name!r} is not read. Take it out, and use --lr and the flags beside it.")
            else:
                faults.append(f"jaxgpt does not have {name!r}.{_hint(name) or ' Take it out.'}")
        if faults:
            raise UserError("\n".join(faults))
        switches = {kind: stated.pop(f"{kind}.enabled") for kind in ("fp16", "bf16") if f"{kind}.enabled" in stated}
        if sum(switches.values()) > 1:
            raise UserError("fp16 and bf16 are both enabled. Keep one.")
    if any(switches.values()) or draft["train.precision"] in switches:
        draft.overrule("train.precision", next((kind for kind, on in switches.items() if on), "fp32"), path)
    if switches.get("fp16"):
        draft.defaults["optimizer.initial_loss_scale"] = 2.0**16
    for name, value in stated.items():
        if name.startswith("fp16.") and draft["train.precision"] != "fp16":
            draft.idle["the run is not in fp16"].append(name)
        else:
            draft.overrule(KEYS[name], value, path)


def _hint(name: str) -> str:
    """Compared without their section, whose long name would make all of its keys look alike."""
    section, _, key = name.rpartition(".")
    beside = (known.rpartition(".") for known in (*KEYS, *_REASONS, *_SECTIONS))
    return did_you_mean(key, [other for its_section, _, other in beside if its_section == section])


def _entries(content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, given in content.items():
        section = "bf16" if name == "bfloat16" else name
        if section not in _SECTIONS:
            yield name, given
        elif isinstance(given, dict):
            yield from ((f"{section}.{key}", value) for key, value in given.items())
        else:
            raise UserError(f"{name} must be an object between {{ and }}, not {given!r}.")


def _parse(name: str, given: Any) -> Any:
    if name.endswith(".enabled"):
        return Setting(name, bool, False, "").parse(given)
    if name == "fp16.initial_scale_power":
        return 2.0 ** Setting(name, int, 0, "", least=0, most=127).parse(given)
    if name == "fp16.loss_scale":
        return Setting(name, float, 0, "", least=0).parse(given) or None  # 0 asks for the dynamic scale
    if name == "fp16.min_loss_scale" and given == 0:
        return 2.0**-126  # no floor but that of fp32
    return dataclasses.replace(SETTINGS[KEYS[name]], key=name, default=0).parse(given)
