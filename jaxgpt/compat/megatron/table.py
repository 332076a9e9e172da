"""The flags that are honoured, and with `idle` and `missing` all flags. The reference and `--help` are made from it."""

import dataclasses
import re

from jaxgpt.compat.galvatron import SCHEDULES, ZERO_STAGES
from jaxgpt.compat.megatron.dialects import DIALECTS, GALVATRON_MODELS, LLAMA, SIZE_KEYS
from jaxgpt.compat.megatron.flag import Flag, adjusted, choice, off_if_empty, only_in, rule, several, switch, value
from jaxgpt.compat.megatron.idle import IDLE
from jaxgpt.compat.megatron.missing import FEATURES
from jaxgpt.config import SETTINGS
from jaxgpt.data.tokenizer import MEGATRON_TYPES

TOKENIZERS = MEGATRON_TYPES | {"HFTokenizer": "huggingface", "PretrainedFromHF": "huggingface"}
SPLITS = ("train", "valid", "test")
_SPLIT_KEYS = " ".join(f"data.{split}_path" for split in SPLITS)
FSDP_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_POSITIONS = {"learned_absolute": "learned_absolute", "rope": "rope", "yarn": "rope", "none": "none"}
_POSITIONS |= {"absolute": "learned_absolute", "rotary": "rope"}


def _positions(kind: str) -> dict[str, str]:
    return {"model.position_embedding_type": _POSITIONS[kind]} | (
        {"model.rotary_scaling": kind} if kind == "yarn" else {}
    )


def _ramp(text: str) -> str | None:
    """A ramp-up whose numbers may be written as in Python: 9_765_625."""
    return SETTINGS["train.rampup_batch_size"].parse(re.sub(r"(?<=\d)_(?=\d)", "", text))


# fmt: off
_MODEL = [
    value("--num-layers --encoder-num-layers", "model.num_layers"),
    value("--hidden-size", "model.hidden_size"),
    value("--num-attention-heads -a", "model.num_attention_heads"),
    value("--ffn-hidden-size", "model.ffn_hidden_size"),
    value("--kv-channels", "model.kv_channels"),
    rule("--group-query-attention", None, "model.num_query_groups", "Query heads share key-value heads."),
    rule("--num-query-groups", int, "model.num_query_groups", "How many, under `--group-query-attention`. Unset: 1."),
    value("--num-key-value-heads", "model.num_query_groups"),
    value("--seq-length --encoder-seq-length -s", "model.seq_length"),
    value("--max-position-embeddings", "model.max_position_embeddings"),
    dataclasses.replace(
        choice("--position-embedding-type", "model.position_embedding_type", _POSITIONS), sets=_positions
    ),
    rule("--use-rotary-position-embeddings", None, "model.position_embedding_type", "RoPE, whatever the type says."),
    rule("--no-position-embedding", None, "model.position_embedding_type", "No learned positions: RoPE, or none."),
    value("--rotary-percent", "model.rotary_percent"),
    value("--rotary-base --rope-theta --rotary-position-embeddings-theta", "model.rotary_base"),
    value("--rotary-seq-len-interpolation-factor", "model.rotary_interpolation_factor"),
    rule("--use-rope-scaling", None, "model.rotary_scaling", "Llama 3's scaling, from a context of 8192."),
    rule("--rope-scaling-factor", float, "model.rotary_interpolation_factor", "Its factor. Unset: 8.", least=0),
    rule("--rotary-scaling-factor", float, "model.rotary_interpolation_factor",
         "The factor of `--position-embedding-type yarn`. Unset: 1.", least=0),
    rule("--yarn-original-max-position-embeddings", int, "model.rotary_original_length",
         "The context before YaRN. Unset: 4096."),
    rule("--yarn-beta-fast", float, "model.rotary_fast_turns", "YaRN leaves faster channels. Unset: 32.", least=0),
    rule("--yarn-beta-slow", float, "model.rotary_slow_turns", "It fully scales slower ones. Unset: 1.", least=0),
    rule("--yarn-correction-range-round-to-int", None, "model.rotary_truncate",
         "Its ramp ends at whole channels, which is the default."),
    rule("--no-yarn-correction-range-round-to-int", None, "model.rotary_truncate", "The ends are not rounded."),
    rule("--mscale", float, "model.rotary_attention_factor",
         "YaRN multiplies queries and keys by 1 + this x ln(factor) / 10. Unset: 1.", least=0),
    rule("--mscale-all-dim", float, "model.rotary_attention_factor", "And divides them likewise. Unset: 0.", least=0),
    rule("--no-rope-freq", str, "model.rotary_pattern",
         "Every Nth layer has no RoPE; or those with a 1 in a list, such as `([0]*3+[1])*2`."),
    rule("--window-size", str, "model.sliding_window", "`N,0`: a token sees itself and the N before it."),
    rule("--window-attn-skip-freq", str, "model.window_pattern",
         "Every Nth layer has no window; or those with a 0 in a list."),
    switch("--qk-layernorm", {"model.qk_norm": "head"}, "A norm on each head's queries and keys."),
    rule("--qk-l2-norm", None, "model.qk_norm optimizer.groups", "The same with frozen gains. It needs RMSNorm."),
    choice("--normalization", "model.normalization", {"LayerNorm": "layernorm", "RMSNorm": "rmsnorm"}),
    value("--norm-epsilon --layernorm-epsilon", "model.norm_epsilon"),
    switch("--apply-layernorm-1p", {"model.zero_centered_gain": True}),
    switch("--apply-residual-connection-post-layernorm", {"model.post_norm_residual": True}),
    switch("--swiglu", {"model.activation": "swiglu"}, "A gated MLP."),
    rule("--glu-activation", ("swiglu", "geglu"), "model.activation",
         "The same, with a default width of 4 x hidden. `geglu` gates by exact GELU."),
    switch("--squared-relu", {"model.activation": "relu2"}, "ReLU, squared."),
    switch("--openai-gelu", {"model.activation": "gelu_tanh"}, "The tanh form of GELU, which is the default."),
    rule("--no-bias-gelu-fusion", None, "model.activation", "Exact GELU: only the fused kernel has the tanh form."),
    rule("--onnx-safe", str, "model.activation", "Exact GELU, whatever the value."),
    switch("--add-bias-linear", {"model.bias": True}, "Biases on the linear layers, which is the default."),
    switch("--disable-bias-linear", {"model.bias": False},
           "No biases on the linear layers, and so exact GELU. LayerNorms keep theirs."),
    switch("--add-qkv-bias", {"model.qkv_bias": True}, "Biases on queries, keys and values, even without the others."),
    switch("--untie-embeddings-and-output-weights", {"model.tie_embeddings": False}, "The head has its own weights."),
    value("--hidden-dropout", "model.hidden_dropout"),
    value("--attention-dropout", "model.attention_dropout"),
    value("--init-method-std", "model.init_method_std"),
    value("--embedding-init-method-std", "model.embedding_init_std"),
    value("--make-vocab-size-divisible-by", "model.make_vocab_size_divisible_by"),
    rule("--padded-vocab-size --pad-vocab-size-to", int, "model.vocab_size", "Rows of the embedding and the head."),
]
_RUN = [
    value("--micro-batch-size --batch-size", "train.micro_batch_size"),
    value("--global-batch-size", "train.global_batch_size",
          meaning="Samples in a step. Unset: micro-batch x data replicas x accumulation steps."),
    dataclasses.replace(value("--rampup-batch-size", "train.rampup_batch_size", shape="N..."), read=_ramp),
    dataclasses.replace(
        rule("--step-batch-size-schedule", str, "train.batch_size_schedule train.global_batch_size",
             "The batch from each number of tokens on."),
        shape="TOKENS:N...",
    ),
    value("--train-iters", "train.iters"),
    value("--train-samples", "train.samples", meaning="Train on this many samples."),
    rule("--train-tokens", int, "train.samples", "Stop after this many tokens, unless the run ends sooner."),
    value("--seed", "train.seed"),
    switch("--deterministic-mode", {"compiler.deterministic": True}),
    adjusted(value("--exit-interval", "train.exit_interval"), lambda steps: steps or None),
    adjusted(value("--exit-duration-in-mins", "train.exit_after_minutes"), lambda minutes: minutes or None),
    adjusted(value("--eval-iters", "train.eval_iters", meaning="Batches in an evaluation. 0 or less turns it off."),
             lambda batches: max(batches, 0)),
    rule("--eval-interval", int, "train.eval_interval", "Steps between evaluations.", least=None),
    rule("--eval-global-batch-size", int, "train.eval_iters", "The size of the batches that `--eval-iters` counts."),
    rule("--distributed-timeout-minutes", float, "train.stall_timeout_seconds",
         "A process that makes no progress for this long ends the job."),
]
_OPTIMIZER = [
    choice("--optimizer", "optimizer.name", {"adam": None, "adamw": None, "muon": "muon", "dist_muon": "muon"},
           "Both Adams have decoupled weight decay, as in Megatron. `dist_muon` is Muon with ZeRO-1."),
    value("--lr", "optimizer.lr"),
    value("--min-lr", "optimizer.min_lr", meaning="Rate at the end of decay."),
    rule("--decoupled-lr", float, "optimizer.groups",
         "Peak rate of the token embedding and the head, whose schedule is a multiple of the others'.", least=0),
    rule("--decoupled-min-lr", float, "",
         "Where that should end; a warning says if it ends elsewhere. Unset: `--min-lr`.", least=0),
    value("--lr-decay-style", "optimizer.decay_style"),
    value("--lr-decay-iters", "optimizer.decay_iters"),
    value("--lr-decay-samples", "optimizer.decay_samples"),
    rule("--lr-decay-tokens", int, "optimizer.decay_samples", "The same in tokens. It wins over both."),
    value("--lr-wsd-decay-iters", "optimizer.wsd_decay_iters"),
    value("--lr-wsd-decay-samples", "optimizer.wsd_decay_samples"),
    value("--lr-wsd-decay-style", "optimizer.wsd_decay_style"),
    value("--lr-warmup-fraction --warmup", "optimizer.warmup_fraction"),
    value("--lr-warmup-iters", "optimizer.warmup_iters"),
    value("--lr-warmup-samples", "optimizer.warmup_samples"),
    rule("--lr-warmup-tokens", int, "optimizer.warmup_samples", "The same in tokens. It wins over the others.",
         least=0),
    value("--lr-warmup-init", "optimizer.warmup_init_lr"),
    value("--weight-decay", "optimizer.weight_decay"),
    value("--start-weight-decay", "optimizer.start_weight_decay"),
    value("--end-weight-decay", "optimizer.end_weight_decay"),
    value("--weight-decay-incr-style", "optimizer.weight_decay_style"),
    rule("--apply-wd-to-qk-layernorm", None, "optimizer.groups", "QK-norms have weight decay, which must be constant."),
    rule("--no-weight-decay-cond-type", ("apply_wd_to_qk_layernorm",), "optimizer.groups", "The same."),
    value("--adam-beta1", "optimizer.beta1"),
    value("--adam-beta2", "optimizer.beta2"),
    value("--adam-eps", "optimizer.eps"),
    value("--muon-momentum", "optimizer.muon_momentum", meaning="Decay of Muon's momentum. Unset: 0.9."),
    switch("--muon-nesterov --muon-use-nesterov", {"optimizer.muon_nesterov": True}),
    value("--muon-num-ns-steps", "optimizer.muon_steps"),
    value("--muon-coefficient-type", "optimizer.muon_coefficients", meaning="Of those steps. Unset: `quintic`."),
    value("--muon-scale-mode", "optimizer.muon_scale_mode"),
    value("--muon-extra-scale-factor", "optimizer.muon_scale", meaning="And by this. Unset: 1."),
    adjusted(value("--clip-grad", "optimizer.clip_grad"), lambda norm: max(norm, 0)),
    switch("--override-opt_param-scheduler --override-lr-scheduler", {"checkpoint.scheduler": "config"},
           "On resume, the flags' schedule replaces the checkpoint's."),
    switch("--use-checkpoint-opt_param-scheduler --use-checkpoint-lr-scheduler", {"checkpoint.scheduler": "checkpoint"},
           "On resume, the checkpoint's schedule replaces the flags'."),
]
_PRECISION = [
    switch("--fp16", {"train.precision": "fp16"}, "Compute in fp16, with a loss scale."),
    switch("--bf16", {"train.precision": "bf16"}, "Compute in bf16."),
    rule("--fp8-format", ("hybrid", "e4m3"), "train.fp8 train.fp8_format", "The layers' matmuls run in this fp8."),
    switch("--fp8-hybrid", {"train.fp8": True, "train.fp8_format": "hybrid"}, "As `--fp8-format hybrid`."),
    switch("--fp8-e4m3", {"train.fp8": True, "train.fp8_format": "e4m3"}, "As `--fp8-format e4m3`."),
    rule(
        "--fp8-recipe", ("tensorwise", "delayed", "mxfp8", "blockwise", "custom"), "train.fp8",
        "Scales are always `tensorwise`. `delayed` runs that way, with a warning; scales by block are refused.",
    ),
    adjusted(value("--loss-scale", "optimizer.loss_scale"), lambda scale: scale or None),
    value("--initial-loss-scale", "optimizer.initial_loss_scale"),
    value("--min-loss-scale --min-scale", "optimizer.min_loss_scale"),
    value("--loss-scale-window", "optimizer.loss_scale_window"),
    value("--hysteresis", "optimizer.hysteresis"),
    switch("--fp32-residual-connection", {"model.fp32_residual": True}),
]
_PARALLEL = [
    value("--tensor-model-parallel-size --model-parallel-size", "parallel.tensor"),
    value("--pipeline-model-parallel-size", "parallel.pipeline"),
    rule("--num-layers-per-virtual-pipeline-stage", int, "parallel.virtual_stages", "Interleave chunks of this size."),
    value("--num-virtual-stages-per-pipeline-rank", "parallel.virtual_stages"),
    rule("--decoder-first-pipeline-num-layers", int, "parallel.stage_layers",
         "Layers on the first stage. The stages that have no number share the rest evenly."),
    rule("--decoder-last-pipeline-num-layers", int, "parallel.stage_layers", "Layers on the last stage."),
    rule("--account-for-embedding-in-pipeline-split", None, "parallel.stage_layers",
         "The embedding counts as a layer."),
    rule("--account-for-loss-in-pipeline-split", None, "parallel.stage_layers", "The head counts as a layer."),
    rule("--pipeline-model-parallel-layout", str, "parallel.stage_layers parallel.virtual_stages",
         "The layers of each chunk, in Megatron's notation."),
    switch("--sequence-parallel", {"parallel.sequence": True}),
    value("--context-parallel-size", "parallel.context"),
    several(rule("--cp-comm-type", str, "parallel.context_method",
                 "`p2p` is the ring, and `a2a` the all-to-all. Unset, or with a warning for any other form: `auto`.")),
    rule("--ds-sequence-parallel-size", int, "parallel.context parallel.context_method",
         "DeepSpeed's Ulysses: this context degree, by all-to-all."),
    rule("--global_cp_deg", int, "parallel.context parallel.context_method", "Galvatron's context degree, by a ring."),
    rule("--use-ulysses", None, "parallel.context parallel.context_method",
         "Galvatron's Ulysses: `--global_tp_deg` is a context degree, by all-to-all."),
    switch("--use-distributed-optimizer", {"parallel.zero": 1}, "ZeRO-1."),
    rule("--num-distributed-optimizer-instances", int, "parallel.zero_group",
         "How many ZeRO groups the data and context replicas form. With FSDP, that is HSDP."),
    rule("--outer-dp-sharding-strategy", tuple(FSDP_STAGES), "parallel.zero_group",
         "With Megatron's FSDP, any but `no_shard` splits the state across those groups too, so they become one."),
    rule("--enable-full-sharding-in-hsdp", None, "parallel.zero_group", "The same."),
    rule("--use-torch-fsdp2", None, "parallel.zero", "ZeRO-3."),
    rule("--torch-fsdp2-no-reshard-after-forward", None, "parallel.zero", "With that, ZeRO-2."),
    rule("--use-megatron-fsdp --use-custom-fsdp", None, "parallel.zero", "ZeRO-3, or the stage that the next gives."),
    rule("--data-parallel-sharding-strategy", tuple(FSDP_STAGES), "parallel.zero", "ZeRO stage 0, 1, 2 or 3."),
    rule("--checkpoint-activations", None, "parallel.recompute", "Full recomputation. It wins over the next two."),
    rule("--recompute-activations", None, "parallel.recompute", "Selective recomputation. It wins over the next."),
    choice("--recompute-granularity", "parallel.recompute", {"full": "full", "selective": "selective"}),
    rule("--recompute-method", ("uniform", "block"), "parallel.recompute_layers",
         "`uniform` recomputes every layer; `block` only the first layers of each stage."),
    rule("--activations-checkpoint-method", ("uniform", "block"), "parallel.recompute parallel.recompute_layers",
         "Full recomputation by this method."),
    rule("--recompute-num-layers --checkpoint-num-layers --activations-checkpoint-num-layers", int,
         "parallel.recompute_layers", "How many, under `block`. Under `uniform`, each is still recomputed on its own.",
         least=0),
    rule("--local_rank", int, "", "This process's place on its host, as `LOCAL_RANK`.", least=-1),
]
_DATA = [
    rule("--data-path", list, "data.path", "Dataset prefixes or text files, each perhaps after a weight."),
    rule("--train-data-path", list, "data.train_path", "Training data, used whole."),
    rule("--valid-data-path", list, "data.valid_path", "Validation data. Each dataset gets a loss of its own."),
    rule("--test-data-path", list, "data.test_path", "Test data."),
    rule("--data-args-path", str, "data.path", "A file that holds the words of `--data-path`."),
    rule("--per-split-data-args-path", str, _SPLIT_KEYS, "A JSON file with those of `train`, `valid` and `test`."),
    *(rule(f"--{split}-weighted-split-paths", list, f"data.{split}_path",
           "BigScience's `NAME: WEIGHT START:END PATH, ...`: whole datasets, or one blend that the splits share.")
      for split in SPLITS),
    *(rule(f"--{split}-weighted-split-paths-path", str, f"data.{split}_path", "A file that holds the same.")
      for split in SPLITS),
    off_if_empty(value("--data-cache-path", "data.cache_dir")),
    value("--split", "data.split", shape="N,N,N...", meaning="Shares for training, validation and test."),
    switch("--mock-data", {"data.path": "builtin:mock"}, "Random tokens."),
    rule("--tokenizer-type", tuple(TOKENIZERS), "data.tokenizer_type", "Unset: `GPT2BPETokenizer`."),
    rule("--vocab-file", str, "data.tokenizer", "The vocabulary of a GPT-2 or BERT tokenizer."),
    rule("--merge-file", str, "data.merge_file", "The merges of a GPT-2 tokenizer."),
    rule("--tokenizer-model --tokenizer-name-or-path", str, "data.tokenizer",
         "A SentencePiece file, or a Hugging Face name or folder."),
    rule("--vocab-size", int, "model.vocab_size data.tokenizer",
         "The vocabulary. For `NullTokenizer` it is the end-of-document id, and the vocabulary is one more."),
    rule("--null-tokenizer-eod-id", int, "data.eod_id",
         "Another end-of-document id. Megatron's default from 0.18 on is `--vocab-size` less 1.", least=0),
    switch("--reset-position-ids", {"data.reset_position_ids": True}),
    switch("--reset-attention-mask", {"data.reset_attention_mask": True}),
    switch("--dataloader-inter-document-masking", {"data.reset_attention_mask": True, "data.reset_position_ids": True},
           "Both of those. Documents must end with the end-of-document token."),
    switch("--eod-mask-loss", {"data.eod_mask_loss": True}),
    value("--num-workers", "data.num_workers"),
]
_OUTPUT = [
    rule("--save", str, "checkpoint.save", "The workdir. A run resumes from the newest checkpoint in it."),
    rule("--load", str, "checkpoint.resume_from", "A run to go on from, while `--save` holds no checkpoint."),
    rule("--ckpt-step --load-tag --load_iteration", str, "checkpoint.resume_from",
         "The step under `--load`, as N or `global_stepN`. Unset or 0: the newest."),
    rule("--finetune", None, "checkpoint.init_from", "Take only the weights under `--load`, and start at step 1."),
    rule("--exit-on-missing-checkpoint", None, "checkpoint.resume_from",
         "`--load` must hold a checkpoint, even when it is also `--save`."),
    value("--pretrained-checkpoint", "checkpoint.init_from"),
    switch("--no-load-optim", {"checkpoint.load_optimizer": False}, "Adam's moments and the schedule start afresh."),
    adjusted(value("--save-interval --persistent-save-interval", "checkpoint.interval"), abs),
    rule("--save-retain-interval", int, "checkpoint.keep checkpoint.keep_every",
         "Keep only the newest checkpoint, and those at multiples of this."),
    rule("--non-persistent-save-interval", int, "checkpoint.interval checkpoint.keep",
         "Also save this often, and keep only the newest of those. It must divide `--save-interval`."),
    value("--log-interval", "train.log_interval"),
    switch("--log-num-zeros-in-grad", {"log.zeros_in_grad": True}),
    switch("--log-params-norm", {"log.params_norm": True}),
    switch("--log-throughput", {"log.throughput": True}),
    off_if_empty(value("--tensorboard-dir", "log.tensorboard_dir")),
    off_if_empty(value("--wandb-project", "log.wandb_project")),
    dataclasses.replace(
        rule("--profile", ("0", "1", "pt", "pt-full"), "log.profile_steps log.step_profile",
             "Alone or with `pt`, write a profiler trace. With 1, as in Galvatron, report memory and step time."),
        shape="[0|1|pt|pt-full]",
    ),
    rule("--profile-step-start", int, "log.profile_steps", "The trace starts after this step. Unset: 10.", least=0),
    rule("--profile-step-end", int, "log.profile_steps", "The trace ends with this step. Unset: 12."),
    rule("--profile_steps", str, "log.profile_steps", "With `pt`, the first and last step. Unset: `2,3`."),
]
_EVALUATION = [
    rule("--task", ("LAMBADA",), "", "Evaluate the model under `--load`, as `jaxgpt eval lambada`, and don't train."),
    rule("--valid-data", str, "", "The task's JSON Lines file."),
    rule("--strict-lambada", None, "", "The whole last word must be right, not only the last token."),
]
_DEEPSPEED = [
    rule("--deepspeed --deepscale", None, "parallel.zero", "DeepSpeed's settings: its file, or without one ZeRO-1."),
    rule("--deepspeed_config --deepscale_config", str, "",
         "A DeepSpeed JSON file. It wins over flags, and the log says where."),
    value("--zero-stage", "parallel.zero"),
    rule("--deepspeed-activation-checkpointing", None, "parallel.recompute",
         "Full recomputation, unless another flag asks for selective."),
]
_DOMINO = [
    switch("--domino", {"parallel.domino": 2}, "Halves of a micro-batch hide each other's tensor collectives."),
    switch("--llama-model", LLAMA, "RoPE, RMSNorm, SwiGLU, no biases, untied."),
]
_GALVATRON = [
    value("--galvatron_config_path", "parallel.strategy"),
    value("--pp_deg", "parallel.pipeline"),
    choice("--pipeline_type", "parallel.schedule", SCHEDULES),
    rule("--global_tp_deg", int, "parallel.tensor", "Tensor degree. -1 leaves it unset.", least=-1),
    choice("--global_tp_consec", "parallel.strided", {"1": False, "0": True, "-1": None},
           "1: a tensor group is adjacent ranks; 0: strided."),
    rule("--chunks", int, "train.accumulation_steps", "Micro-batches in a step. -1 chooses.", least=-1),
    rule("--default_dp_type", tuple(ZERO_STAGES), "parallel.zero", "ZeRO stage 0, 2 or 3."),
    rule("--sdp", bool, "parallel.zero", "ZeRO-3 for the layers, whatever the default type."),
    rule("--embed_sdp", bool, "parallel.vocab_zero3", "The same for the embedding and head."),
    value("--vocab_tp", "parallel.vocab_tensor"),
    choice("--global_checkpoint", "parallel.recompute", {"0": "none", "1": "full"}, "Full recomputation."),
    value("--mixed_precision", "train.precision"),
    value("--allow_tf32", "compiler.allow_tf32"),
    value("--global_train_batch_size", "train.global_batch_size"),
    value("--epochs -e", "train.epochs", meaning="Train on this many passes over the data."),
    value("--dropout_prob", "model.hidden_dropout", "model.attention_dropout", meaning="Both dropouts."),
    rule("--adam_weight_decay", float, "optimizer.weight_decay", "As `--weight-decay`, which wins.", least=0),
    rule("--model_size", tuple(GALVATRON_MODELS), " ".join(SIZE_KEYS), "A named model. It wins over the size flags."),
    value("--num_hidden_layers", "model.num_layers"),
    rule("--set_model_config_manually", bool, "", "The size flags win over `--model_size`."),
    rule("--set_layernum_manually", bool, "", "Only the number of layers does."),
    rule("--set_seqlen_manually", bool, "", "Only the sequence length does."),
    rule("--check_loss", bool, "", "Compare the layout with one device and stop, as `jaxgpt train --check-loss`."),
    rule("--profile_forward", bool, "log.step_profile_forward", "With `--profile 1`, also time the forward pass."),
    rule("--profile_type", ("allocated", "reserved"), "log.step_profile", "Report memory in use, or the allocator's."),
    rule("--save_profiled_memory", bool, "log.step_profile_file", "Write the report to `step_profile.json`."),
    rule("--exit_after_profiling", bool, "train.exit_interval", "With `--profile 1`, stop after 20 steps. Unset: 1."),
]
_ONEFLOW = [
    rule("--dataset", list, "data.path", "As `--data-path`."),
    value("--learning-rate", "optimizer.lr"),
    value("--num-accumulation-steps", "train.accumulation_steps"),
    switch("--save-init", {"checkpoint.save_initial": True}),
    rule("--save-last", None, "checkpoint.save", "Save the last step, as every run with `--save` does."),
    choice("--metric-print-format", "log.format", {"table": "table", "normal": "pairs"},
           "OneFlow's table, or `name=value,` pairs."),
    rule("--profile-transformer-layer", None, "log.profile_steps", "Write a profiler trace, as `--profile` does."),
    rule("--num-nodes", int, "", "Checked against the devices found."),
    rule("--num-gpus-per-node", int, "", "Checked against the devices found."),
    rule("--node-ips", str, "", "Checked against `--num-nodes`. Processes meet through their launcher."),
]
_OURS = [
    rule("--dialect", tuple(DIALECTS), "", "Whose defaults apply. Unset: that of the flags given, else Megatron's."),
    rule("--print-config", None, "", "Print the config as JSON, which `jaxgpt train --config` reads, and stop."),
]
# fmt: on

HONOURED: dict[str, list[Flag]] = {
    "This command": _OURS,
    "Model": _MODEL,
    "Run": _RUN,
    "Optimizer": _OPTIMIZER,
    "Precision": _PRECISION,
    "Parallel": _PARALLEL,
    "Data": _DATA,
    "Output": _OUTPUT,
    "Evaluation": _EVALUATION,
    "DeepSpeed": _DEEPSPEED,
    "Domino": only_in("domino", _DOMINO),
    "Galvatron": only_in("galvatron", _GALVATRON),
    "OneFlow": only_in("oneflow", _ONEFLOW),
}

NO_EFFECT: list[Flag] = [*IDLE, *(flag for feature in FEATURES for flag in feature.settings)]
REFUSED: list[Flag] = [flag for feature in FEATURES for flag in feature.flags]
FLAGS: list[Flag] = [*(flag for group in HONOURED.values() for flag in group), *NO_EFFECT, *REFUSED]
