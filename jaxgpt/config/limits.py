"""Limits that several settings share. Each is far past any real run, and short of where a count or an fp32 breaks."""

MOST_SAMPLES = 10**15
MOST_BATCH = 2**22
MOST_LAYERS = 10_000
MOST_PIPELINED = 2**16
"""Micro-batches in a pipeline's step, each of which has rows in its timetable."""
MOST_DEVICES = 2**20
MOST_COUNT = 2**31 - 1
"""Of what the step counts in an int32."""
MOST_FLOAT = 3.4e38
DIVISOR = {"least": 1.2e-38, "most": MOST_FLOAT}
"""The range of what the step divides by: devices take a smaller fp32 for 0."""
MOST_SHARE = 0.9999999
"""Of what the step takes from 1: in fp32, a number much closer is 1."""
