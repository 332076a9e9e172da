"""Against what megatron-core 0.16.1 produced."""

import json
import shlex
import zlib

import numpy as np
import pytest

from jaxgpt.data.run_data import RunData
from tests.support import small_config


@pytest.mark.parametrize("number", range(4))
def test_samples_are_megatrons(shared, number):
    cases = json.loads((shared / "megatron/sample_order.json").read_text())
    assert len(cases) == 4
    case = cases[number]
    words = [str(shared / "megatron" / path) for path in case["paths"]]
    if case["weights"]:
        words = [word for pair in zip(map(str, case["weights"]), words, strict=True) for word in pair]
    config = small_config(
        data__path=shlex.join(words),
        data__split=case["split"],
        model__seq_length=case["seq_length"],
        model__vocab_size=50257,
        train__seed=case["seed"],
    )
    data = RunData(config, *case["requested"])
    splits = {"train": data.train, **data.valid, **({"test": data.test} if data.test else {})}
    found = {
        split: [zlib.crc32(row.astype("<i4").tobytes()) for row in samples.read(np.arange(len(samples)))]
        for split, samples in splits.items()
    }
    assert found == case["crc32"]
    assert data.train.read([0])[0].tolist() == case["first_train_sample"]
