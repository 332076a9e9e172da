"""The GPT in Flax NNX, with placements declared on its parameters."""
