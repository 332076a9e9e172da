"""The model that the speed benchmarks take when no --config is given."""

import argparse

SMALL_GPT2 = {
    "model.num_layers": 6,
    "model.hidden_size": 384,
    "model.num_attention_heads": 6,
    "model.seq_length": 256,
    "model.vocab_size": 8192,
    "train.global_batch_size": 8,
    "train.precision": "fp32",
}


def preset_and_flags(args: argparse.Namespace) -> tuple[str, dict[str, object]]:
    return (args.config, args.config_flags) if args.config else ("gpt2_124m", SMALL_GPT2 | args.config_flags)
