"""DeepSpeed's JSON file. Where it and a flag disagree, it wins."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxgpt.compat.megatron import idle
from jaxgpt.compat.megatron.deepspeed_optimizer import apply_optimizer, apply_scheduler, parse_as
from jaxgpt.compat.megatron.draft import TURNED_OFF, Draft
from jaxgpt.compat.megatron.flag import refusal
from jaxgpt.config.setting import Setting
from jaxgpt.errors import UserError, did_you_mean
from jaxgpt.util.json_files import naming, read_json_object

_MICS = "zero_optimization.mics_shard_size"
KEYS = {
    "train_batch_size": "train.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.accumulation_steps",
    "zero_optimization.stage": "parallel.zero",
    _MICS: "parallel.zero_group",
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


def _zero(names: str) -> str:
    """The full names of ZeRO's keys. DeepSpeed reads those of stage 3 with or without their prefix."""
    spellings = (spelling for name in names.split() for spelling in (name, name.removeprefix("stage3_")))
    return "".join(f" zero_optimization.{name}" for name in dict.fromkeys(spellings))


# A name stands for its whole section.
NO_EFFECT = {
    "it paces DeepSpeed's own line, and the loss line follows --log-interval": "steps_per_print",
    idle.FP32_GRADIENTS: """prescale_gradients gradient_predivide_factor data_types communication_data_type
        seq_parallel_communication_data_type fp32_allreduce fp16.auto_cast bf16.immediate_grad_update""",
    idle.FP32_STATE: "fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states",
    idle.FUSED: "compile graph_harvesting",
    idle.TRAFFIC: "sparse_gradients disable_allgather pipeline"
    + _zero("""overlap_comm reduce_scatter reduce_bucket_size allgather_partitions allgather_bucket_size
        round_robin_gradients use_multi_rank_bucket_allreduce stage3_prefetch_bucket_size stage3_allgather_sequential
        stage3_use_all_reduce_for_fetch_params"""),
    idle.MEMORY: "activation_checkpointing"
    + _zero("""contiguous_gradients sub_group_size memory_efficient_linear stage3_max_live_parameters
        stage3_max_reuse_distance stage3_param_persistence_threshold stage3_model_persistence_threshold
        stage3_module_granularity_threshold"""),
    idle.ZERO: _zero("mics_hierarchical_params_gather legacy_stage1"),
    "weights have no second copy in a smaller group; `parallel.zero_group` gathers in one, and copies all state": _zero(
        "zero_hpz_partition_size"
    ),
    idle.NO_OFFLOAD: "zero_force_ds_cpu_optimizer aio"
    + _zero("""offload_optimizer offload_param cpu_offload cpu_offload_param cpu_offload_params
        cpu_offload_use_pin_memory"""),
    idle.CHECKPOINTS: "checkpoint nebula zero_optimization.stage3_gather_fp16_weights_on_model_save"
    + _zero("elastic_checkpoint load_from_fp32_weights stage3_gather_16bit_weights_on_model_save"),
    "bf16 needs no loss scale": """bf16.loss_scale bf16.initial_scale_power bf16.loss_scale_window bf16.hysteresis
        bf16.min_loss_scale""",
    "every step has a whole batch": "dataloader_drop_last",
    "these are DeepSpeed's own checks and reports": """zero_allow_untested_optimizer flops_profiler comms_logger timers
        dump_state memory_breakdown tensorboard wandb comet csv_monitor bf16.check_grad_overflow"""
    + _zero("ignore_unused_parameters log_trace_cache_warnings enable_sanity_checks"),
}
# Refused unless they are off.
MISSING = {
    "curriculum learning or token dropping": "curriculum_learning data_efficiency",
    "compression": "compression_training quantize_training",
    "quantised collectives": _zero(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"
    ),
    "layer dropping": "progressive_layer_drop",
    "sparse attention": "sparse_attention",
    "a batch size that DeepSpeed chooses": "elasticity autotuning",
    "precision chosen for each operation": "amp torch_autocast",
    "a hysteresis that each clean step refills": "fp16.consecutive_hysteresis",
}
_REASONS = {name: reason for reason, names in NO_EFFECT.items() for name in names.split()}
_FEATURES = {name: feature for feature, names in MISSING.items() for name in names.split()}
_SECTIONS = ("zero_optimization", "fp16", "bf16")
_OPTIMIZER_SECTIONS = {"optimizer": apply_optimizer, "scheduler": apply_scheduler}
# Where the methods of `compression_training` and `data_efficiency` are turned on.
_INNER_SWITCHES = ("shared_parameters", "data_routing", "data_sampling")
_DYNAMIC_SCALE = {
    "fp16.loss_scale": None,
    "fp16.initial_scale_power": 2.0**16,
    "fp16.loss_scale_window": 1000,
    "fp16.hysteresis": 2,
    "fp16.min_loss_scale": 1.0,
}


def apply(draft: Draft) -> None:
    enabled, path = draft.take("--deepspeed"), draft.take("--deepspeed_config")
    if not path:
        if enabled:
            draft.defaults["parallel.zero"] = 1
        return
    if not enabled:
        draft.warnings.append(f"{path} is read, although there is no --deepspeed.")
    content = read_json_object(path)
    stated = _read(draft, content, path)
    for name, apply_section in _OPTIMIZER_SECTIONS.items():
        told = len(draft.warnings)
        with _noting_faults(draft, path):
            if not _is_off(content.get(name)):
                apply_section(draft, content[name], path)
        if len(draft.warnings) > told:
            draft.warnings.append(f"Megatron-DeepSpeed itself follows the flags, and not the file's {name!r} section.")
    with _noting_faults(draft, path):
        _precision(draft, stated, path)
    shard_size = stated.pop(_MICS, "auto")
    for name, value in stated.items():
        if name.startswith("fp16.") and draft["train.precision"] != "fp16":
            draft.idle["the run is not in fp16"].append(name)
        elif value != "auto":  # which leaves it to the flags
            draft.overrule(KEYS[name], value, path)
    if shard_size != "auto" and shard_size > 0 and draft["parallel.zero"] == 3:
        draft.overrule(KEYS[_MICS], shard_size, path)
    elif shard_size != "auto":
        draft.idle["MiCS needs ZeRO-3 and a size above 0"].append(_MICS)
    if enabled and draft["train.precision"] == "fp16":
        _loss_scale(draft, stated, path)


@contextlib.contextmanager
def _noting_faults(draft: Draft, path: str) -> Iterator[None]:
    with draft.noting_faults(), naming(f"In the DeepSpeed file {path}"):
        yield


def _read(draft: Draft, content: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The checked values of those keys that are in `KEYS`."""
    stated = {}
    for name, given in _entries(content):
        with _noting_faults(draft, path):
            if name in KEYS:
                stated[name] = given if given == "auto" else _parse(name, given)
            elif name in _SECTIONS:
                raise UserError(f"{name} must be an object between {{ and }}, not {given!r}.")
            elif name in _REASONS:
                draft.idle[_REASONS[name]].append(name)
            elif _is_off(given):
                draft.idle[TURNED_OFF].append(name)
            elif name in _FEATURES:
                raise UserError(refusal(name, _FEATURES[name]))
            elif name not in _OPTIMIZER_SECTIONS:
                raise UserError(f"the key {name!r} is unknown.{_hint(name)}")
    return stated


def _is_off(given: Any) -> bool:
    """Whether it is false or null; or a section that is not enabled, or has only such sections."""
    if not isinstance(given, dict):
        return given is False or given is None
    if given.get("enabled") is False:
        return True
    if switches := [given[name] for name in _INNER_SWITCHES if name in given]:
        return all(map(_is_off, switches))
    return all(isinstance(part, dict) and _is_off(part) for part in given.values())


def _precision(draft: Draft, stated: dict[str, Any], path: str) -> None:
    given = {kind: stated.pop(f"{kind}.enabled", "auto") for kind in ("fp16", "bf16")}
    switches = {kind: on for kind, on in given.items() if on != "auto"}
    if sum(switches.values()) > 1:
        raise UserError("fp16 and bf16 are both enabled. Keep one.")
    if any(switches.values()) or draft["train.precision"] in switches:
        draft.overrule("train.precision", next((kind for kind, on in switches.items() if on), "fp32"), path)
    if switches.get("fp16"):
        draft.defaults["optimizer.initial_loss_scale"] = _DYNAMIC_SCALE["fp16.initial_scale_power"]


def _loss_scale(draft: Draft, stated: Mapping[str, Any], path: str) -> None:
    """Give what the file leaves out DeepSpeed's default, and not a flag's value: it scales the loss itself."""
    for name, default in _DYNAMIC_SCALE.items():
        key = KEYS[name]
        if name not in stated and not draft.is_native(key):
            draft.earlier[key] = draft[key]
            draft.defaults[key] = default
            if key in draft.values:
                draft.overrule(key, default, path)


def _hint(name: str) -> str:
    """The nearest known key, compared without the section, whose long name would make all its keys look alike."""
    section, _, key = name.rpartition(".")
    beside = (known.rpartition(".") for known in (*KEYS, *_REASONS, *_SECTIONS, *_OPTIMIZER_SECTIONS))
    return did_you_mean(key, [other for its_section, _, other in beside if its_section == section])


def _entries(content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, given in content.items():
        section = "bf16" if name == "bfloat16" else name
        if section in _SECTIONS and isinstance(given, dict):
            yield from ((f"{section}.{key}", value) for key, value in given.items())
        else:
            yield section, given


def _parse(name: str, given: Any) -> Any:
    if name.endswith(".enabled"):
        return Setting(name, bool, False, "").parse(given)
    if name == _MICS:
        return Setting(name, int, -1, "", least=-1).parse(given)
    if name == "fp16.initial_scale_power":
        return 2.0 ** Setting(name, int, 0, "", least=0, most=127).parse(given)
    if name == "fp16.loss_scale":
        return Setting(name, float, 0, "", least=0).parse(given) or None  # 0 asks for the dynamic scale
    if name == "fp16.min_loss_scale" and given == 0:
        return 2.0**-126  # no floor but that of fp32
    return parse_as(KEYS[name], name, given)
