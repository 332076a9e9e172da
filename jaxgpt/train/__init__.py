"""The fused step: the objective, the state, and the strategy that they run under."""
