import itertools
import random

import numpy as np
import pytest

from jaxgpt.errors import UserError
from jaxgpt.train.progress import Progress, RemainingSteps
from tests.support import small_config


def by_hand(batch, ramp, skipped, iters, samples):
    """Each step's samples, one at a time, with the ramp-up in Megatron's own arithmetic."""
    order, steps, trained = (n for n in itertools.count() if n not in skipped), [], 0
    while len(steps) != iters:
        size = batch
        if ramp and trained <= ramp[2]:
            size = ramp[0] + ramp[1] * int(trained / (ramp[2] / ((batch - ramp[0]) // ramp[1])) + 1e-9)
        if samples and trained + size > samples:
            break
        steps.append(list(itertools.islice(order, size)))
        trained += size
    return steps


def read(remaining):
    return [remaining.positions(np.arange(first, first + size)).tolist() for first, size in remaining]


@pytest.mark.parametrize("seed", range(60))
def test_any_course_reads_what_counting_by_hand_does_from_any_step(seed):
    rng = random.Random(seed)
    first, increment = rng.randint(1, 4), rng.randint(1, 3)
    batch = first + increment * rng.randint(1, 4)
    ramp = rng.choice([None, (first, increment, rng.randint(1, 90))])
    ranges = [(start, start + rng.randint(1, 15)) for start in rng.sample(range(70), rng.randint(0, 4))]
    iters, samples = rng.choice([(rng.randint(1, 25), None), (None, rng.randint(batch, 150))])
    config = small_config(
        train__global_batch_size=batch,
        train__iters=iters,
        train__samples=samples,
        train__rampup_batch_size=ramp and " ".join(map(str, ramp)),
        train__skip_samples=", ".join(f"{start}-{end}" for start, end in ranges),
    )
    steps = by_hand(batch, ramp, {n for pair in ranges for n in range(*pair)}, iters, samples)
    assert read(RemainingSteps(config)) == steps
    assert RemainingSteps(config).split_sizes()[0] > steps[-1][-1]
    for done in range(1, len(steps) + 1):
        remaining = RemainingSteps(config, Progress(done, steps[done - 1][-1] + 1, sum(map(len, steps[:done]))))
        assert (read(remaining), remaining.last_step) == (steps[done:], len(steps))


@pytest.mark.parametrize("seed", range(20))
def test_tokens_and_a_list_of_batches_hold_through_changes_of_length(seed):
    rng = random.Random(seed)
    stages = {0: rng.randint(1, 6)} | {48 * rng.randint(1, 60): rng.randint(1, 6) for _ in range(3)}
    text = ", ".join(f"{tokens / 1000}K:{size}" for tokens, size in stages.items())
    settings = {"train__batch_size_schedule": text, "train__global_batch_size": max(stages.values())}
    at, total = Progress(), rng.randint(2000, 4000)
    for length, steps in ((16, rng.randint(1, 9)), (48, rng.randint(1, 3)), (8, None)):
        config = small_config(train__iters=None, train__tokens=total, model__seq_length=length, **settings)
        for _, size in itertools.islice(RemainingSteps(config, at), steps):
            assert size == stages[max(tokens for tokens in stages if tokens <= at.consumed_tokens)]
            samples = at.trained_samples + size
            at = Progress(at.step + 1, samples, samples, at.consumed_tokens + size * length)
    assert (
        0 <= total - at.consumed_tokens < 8 * stages[max(tokens for tokens in stages if tokens <= at.consumed_tokens)]
    )


def test_the_splits_are_sized_as_in_megatron():
    remaining = RemainingSteps(small_config(train__iters=25, train__eval_interval=10, train__eval_iters=3))
    assert remaining.split_sizes() == (200, 72, 24)
    assert [remaining.evaluation_spans(step, 72)[0][0] for step in (10, 20, 25)] == [0, 24, 48]


def test_epochs_count_whole_samples_of_the_training_split(tmp_path):
    (tmp_path / "text.txt").write_text("0123456789abcde\n" * 101)
    remaining = RemainingSteps(
        small_config(train__iters=None, train__epochs=2.5, data__path=tmp_path / "text.txt", data__split="1")
    )
    assert (remaining.total_samples, remaining.last_step) == (250, 31)
    assert remaining.notes() == ["The last 2 of 250 samples don't fill a batch, and are left out."]
    longer = small_config(
        train__iters=None, train__epochs=4, model__seq_length=32, data__path=tmp_path / "text.txt", data__split="1"
    )
    assert RemainingSteps(longer, Progress(24, 192, 192, 192 * 16)).tokens_at_end == 4 * 1600


def test_a_ramp_up_of_any_length_is_counted_at_once():
    remaining = RemainingSteps(small_config(train__iters=10**12, train__rampup_batch_size=f"4 4 {4 * 10**11}"))
    assert (remaining[10**11 - 1], remaining[10**11]) == ((4 * 10**11 - 4, 4), (4 * 10**11, 8))


def test_counters_past_2_to_the_31_stay_right():
    remaining = RemainingSteps(small_config(train__iters=2**40), Progress(2**33, 2**36 + 5, 2**36))
    assert remaining[-1] == (2**43 - 8, 8)
    assert remaining.positions(remaining[0][0]) == 2**36 + 5


@pytest.mark.parametrize(
    ("settings", "start", "stop"),
    [({"train__exit_interval": 4}, 4, 8), ({"train__exit_interval": 4}, 9, 10), ({"train__exit_at_iter": 7}, 0, 7)],
)
def test_where_a_start_stops(settings, start, stop):
    assert (
        RemainingSteps(small_config(train__iters=10, **settings), Progress(start, 8 * start, 8 * start)).stop_step
        == stop
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__rampup_batch_size": "2 4 100"}, "Use an increment of 3 or 6"),
        ({"train__rampup_batch_size": "16 4 100"}, "above train.global_batch_size"),
        ({"train__rampup_batch_size": "2 0 100"}, "three whole numbers"),
        ({"train__rampup_batch_size": "2 2"}, "three whole numbers"),
        ({"train__batch_size_schedule": "0:4 1K:16"}, "Set that to 16"),
        ({"train__batch_size_schedule": "0:4 1K:8 1000:2"}, "no count twice"),
        ({"train__batch_size_schedule": "1K:8"}, "from 0"),
        ({"train__batch_size_schedule": "0:8.5"}, "must be pairs"),
        ({"train__iters": None, "train__tokens": 15}, "don't fill its first batch"),
        ({"train__skip_samples": "9-9"}, "lies after its start"),
        ({"train__iters": None}, "has no length"),
        ({"train__iters": None, "train__samples": 7}, "don't fill its first batch"),
    ],
)
def test_impossible_courses_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        RemainingSteps(small_config(**settings))
