"""Time and memory of the step under a strategy, predicted without compiling it."""
