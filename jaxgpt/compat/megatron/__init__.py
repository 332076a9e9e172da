"""The launch scripts of Megatron, Megatron-DeepSpeed, Domino, Galvatron and OneFlow GPT, translated into a config.

Every flag is in `table` (honoured), `idle` (without effect) or `missing` (refused). `translate` sets the keys that
flags state outright, then runs the rules for the rest.
"""
