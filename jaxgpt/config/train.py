"""The `train`, `checkpoint` and `log` groups."""

from dataclasses import dataclass

from jaxgpt.config.limits import MOST_BATCH, MOST_FLOAT, MOST_SAMPLES
from jaxgpt.config.setting import setting


@dataclass(frozen=True)
class TrainConfig:
    """The length, batches and precision of a run."""

    iters: int | None = setting(None, "The step to end at.", least=1, most=MOST_SAMPLES)
    samples: int | None = setting(None, "Train on this many samples, in place of `iters`.", least=1, most=MOST_SAMPLES)
    tokens: int | None = setting(None, "Train on this many tokens, in place of `iters`.", least=1, most=MOST_SAMPLES)
    epochs: float | None = setting(
        None, "Train on this many passes over the data, in place of `iters`.", above=0, most=1e9
    )
    global_batch_size: int = setting(512, "Samples in a step.", least=1, most=MOST_BATCH, resume="noted")
    micro_batch_size: int | None = setting(
        None,
        "Samples that one data replica holds at once. Unset: chosen from the model's size.",
        least=1,
        most=MOST_BATCH,
    )
    accumulation_steps: int | None = setting(
        None, "Micro-batches in a step. Unset: what the batch sizes give.", least=1, most=MOST_BATCH
    )
    rampup_batch_size: str | None = setting(
        None, 'Grow the batch: "START INCREMENT SAMPLES", as in Megatron.', resume="noted"
    )
    batch_size_schedule: str | None = setting(
        None,
        'The batch from each count of tokens on, as in "0:384 200B:768". The largest is `global_batch_size`.',
        resume="noted",
    )
    precision: str = setting(
        "bf16", "Precision of compute. Master weights are fp32.", choices=("fp32", "bf16", "fp16"), resume="loss_scale"
    )
    fp8: bool = setting(
        False, "The layers' large matmuls run in fp8, forward and backward. GPUs from Ada on.", resume="noted"
    )
    fp8_format: str = setting(
        "hybrid",
        "`hybrid` has e4m3 values and e5m2 gradients; `e4m3` has e4m3 for both.",
        choices=("hybrid", "e4m3"),
        resume="noted",
    )
    loss: str = setting(
        "cross_entropy",
        "What is minimised: `cross_entropy`, or a loss that you have registered.",
        names="loss",
        resume="noted",
    )
    z_loss: float = setting(
        0.0,
        "Adds this times the squared log of the softmax's denominator to the loss. PaLM's is 1e-4.",
        least=0,
        most=MOST_FLOAT,
        resume="noted",
    )
    callbacks: str | None = setting(None, "Callbacks that you have registered, between commas.", names="callback")
    seed: int = setting(1234, "Fixes the initial weights, sample order and dropout masks.", least=0, below=2**32)
    log_interval: int = setting(10, "Steps between log lines.", least=1)
    eval_interval: int = setting(1000, "Steps between evaluations.", least=1)
    eval_iters: int = setting(10, "Global batches in an evaluation. 0 turns evaluation off.", least=0, most=10**7)
    eval_data: str = setting(
        "next",
        "Each evaluation reads the `next` samples, as in Megatron, or the same `fixed` ones, so that they compare.",
        choices=("next", "fixed"),
        resume="noted",
    )
    eval_samples: int | None = setting(
        None,
        "Samples in a `fixed` evaluation. Unset: those of `eval_iters` batches, when the run first had a fixed one.",
        least=1,
        most=10**9,
    )
    exit_at_iter: int | None = setting(None, "Save and stop at this step. The schedule is unchanged.", least=1)
    exit_interval: int | None = setting(None, "Save and stop at the next multiple of this step count.", least=1)
    exit_after_minutes: float | None = setting(None, "Save and stop after this much wall-clock time.", above=0)
    early_exit_status: int = setting(
        0, "The exit status of a run that has saved and stopped before its end.", least=0, most=255
    )
    skip_samples: str | None = setting(None, 'Training samples to step over, such as "5120-6144" (end excluded).')
    max_skipped_steps: int = setting(50, "This many non-finite gradients in a row stop the run.", least=1)
    skip_spikes: bool = setting(
        False, "Skip a step whose loss or gradient norm is far above those of the steps before it.", resume="noted"
    )
    spike_deviations: float = setting(
        6.0, "A spike is this many standard deviations above the mean.", least=1, most=1e6, resume="noted"
    )
    spike_window: int = setting(
        128,
        "The steps that a step is compared with. None is skipped until half of them are known.",
        least=8,
        most=10**4,
        resume="noted",
    )
    max_skipped_spikes: int = setting(
        5,
        "After this many spikes in a row, the next is trained on as the new level.",
        least=1,
        most=10**4,
        resume="noted",
    )
    stall_timeout_seconds: float = setting(
        1800.0, "A process that makes no progress for this long ends the job.", above=0
    )

    @property
    def varies_batch(self) -> bool:
        return bool(self.rampup_batch_size or self.batch_size_schedule)


@dataclass(frozen=True)
class CheckpointConfig:
    """Saving and loading."""

    save: bool = setting(True, "Write checkpoints. The last step is then always saved.")
    interval: int = setting(1000, "Steps between checkpoints. 0 saves only at the end.", least=0)
    keep: int = setting(3, "How many of the newest checkpoints to keep. 0 keeps all.", least=0)
    keep_every: int | None = setting(None, "Also keep every checkpoint whose step is a multiple of this.", least=1)
    save_initial: bool = setting(False, "Save the state before the first step.")
    init_from: str | None = setting(None, "A model whose weights, architecture and tokenizer start a new run.")
    resume_from: str | None = setting(None, "Another run, or one checkpoint of it, whose whole state to go on from.")
    load_optimizer: bool = setting(
        True, "With `resume_from`, also load the optimizer's state and the schedule's clock."
    )
    allow_new_rope: bool = setting(False, "Let RoPE's base and scaling differ from the checkpoint's.")
    scheduler: str = setting(
        "check",
        "Who wins when scheduler settings differ from the checkpoint's. `check` makes that an error.",
        choices=("check", "config", "checkpoint"),
    )


@dataclass(frozen=True)
class LogConfig:
    """What a run reports."""

    format: str = setting(
        "auto",
        "`auto` is a progress bar on a terminal and `plain` lines elsewhere. `megatron` is Megatron's line; "
        "`table` and `pairs` are OneFlow's.",
        choices=("auto", "plain", "megatron", "table", "pairs"),
    )
    throughput: bool = setting(False, "Add TFLOP/s per GPU to Megatron's line.")
    zeros_in_grad: bool = setting(False, "Count the zeros in the gradient.")
    params_norm: bool = setting(False, "Report the norm of the parameters.")
    grad_norm_by_layer: bool = setting(False, "Record the norm of each layer's gradient.")
    update_norm_by_layer: bool = setting(False, "Record the norm of the change in each layer's weights.")
    activation_rms_by_layer: bool = setting(False, "Record the RMS of each layer's output.")
    max_logit: bool = setting(False, "Report the largest of the head's logits.")
    time_breakdown: bool = setting(False, "Print where the time went at every log line, not only at the end.")
    profile_steps: str | None = setting(None, 'Write a profiler trace of these steps, such as "10-12" (end included).')
    step_profile: str = setting(
        "off",
        "At the end, report the step's time and memory, with the peak of the memory in use or of the allocator's pool.",
        choices=("off", "allocated", "reserved"),
    )
    step_profile_forward: bool = setting(False, "With `step_profile`, also time the forward pass alone.")
    step_profile_file: str | None = setting(None, "With `step_profile`, write its figures to this JSON file.")
    tensorboard_dir: str | None = setting(None, "Where TensorBoard events go. Unset: `tensorboard` in the workdir.")
    wandb_project: str | None = setting(None, "Also log to this Weights & Biases project.")
    sample_tokens: int = setting(0, "Print a generated sample of this length when training ends.", least=0, most=10**5)
