"""The launch scripts of Megatron, Megatron-DeepSpeed, Domino, Galvatron and OneFlow GPT, translated into a config.

`table` lists every flag. `translate` sets the keys that flags state outright, then runs the rules for the rest.
"""
