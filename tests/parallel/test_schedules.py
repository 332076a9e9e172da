import itertools
import random

import numpy as np
import pytest

from jaxgpt.parallel.schedules import IDLE, MICRO_BATCH, SLOT, timetable

SHAPES = list(itertools.product([2, 3, 4], [1, 2, 5, 12], [1, 2, 3]))
SHAPES += [(draw.randint(2, 9), draw.randint(1, 40), draw.randint(1, 5)) for draw in map(random.Random, range(25))]


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_playing_a_table_takes_every_micro_batch_through_every_chunk(schedule):
    for stages, micro_batches, chunks in SHAPES:
        table, last = timetable(schedule, stages, micro_batches, chunks), stages * chunks - 1
        sent_on, sent_back, stash, outputs, finished = {}, {}, {}, set(), []
        for forward, backward in zip(table.forward, table.backward, strict=True):
            arrived_on, arrived_back, sent_on, sent_back = sent_on, sent_back, {}, {}
            for stage in range(stages):
                m, chunk, slot = forward[stage]
                if m != IDLE:
                    position = chunk * stages + stage
                    assert position == 0 or arrived_on.get(stage) == (m, position - 1)
                    assert (stage, slot) not in stash and slot < table.slots
                    stash[stage, slot] = sent_on[(stage + 1) % stages] = (m, position)
                    outputs |= {m} if position == last else set()
                m, chunk, slot = backward[stage]
                if m != IDLE:
                    position = chunk * stages + stage
                    assert stash.pop((stage, slot), None) == (m, position)
                    if position == last:
                        outputs.remove(m)
                    else:
                        assert arrived_back.get(stage) == (m, position + 1)
                    sent_back[(stage - 1) % stages] = (m, position)
                    finished += [m] * int(position == 0)
            assert len(outputs) <= table.waiting_outputs
        assert sorted(finished) == list(range(micro_batches)) and not stash


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_the_cheap_counts_are_those_of_the_tables(schedule):
    for shape in SHAPES:
        table = timetable(schedule, *shape)
        forward, backward = (each[..., MICRO_BATCH] != IDLE for each in (table.forward, table.backward))
        for works, first in (forward, 0), (backward, table.first_backward):
            assert np.flatnonzero(works.any(axis=1)).tolist() == list(range(first, first + table.forward_ticks)), shape
        assert len(backward) == table.ticks and backward[-1].any(), shape
        # A tick's forward pass comes before its backward pass frees a slot.
        held = np.cumsum(forward, axis=0) - np.cumsum(backward, axis=0) + backward
        assert table.slots == held.max() == table.forward[..., SLOT].max() + 1, shape
        assert table.duration(2, 5) == sum(max(2 * f + 5 * b) for f, b in zip(forward, backward, strict=True)), shape


def test_1f1b_holds_a_fixed_number_of_micro_batches_and_gpipe_all():
    assert [timetable("1f1b", 4, count).slots for count in (2, 8, 64)] == [2, 7, 7]
    assert [timetable("gpipe", 4, count).slots for count in (2, 8, 64)] == [2, 8, 64]


@pytest.mark.parametrize(("stages", "micro_batches", "chunks"), [(4, 8, 1), (4, 32, 2), (8, 32, 4), (16, 256, 1)])
def test_1f1b_idles_no_more_than_the_ideal(stages, micro_batches, chunks):
    share = timetable("1f1b", stages, micro_batches, chunks).idle_share()
    assert share == pytest.approx((stages - 1) / (micro_batches * chunks + stages - 1))
