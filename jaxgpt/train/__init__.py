"""The fused step, and the loop, checkpoints and metrics around it."""
