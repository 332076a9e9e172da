import itertools

import pytest

from jaxgpt.parallel.schedules import IDLE, timetable

SHAPES = list(itertools.product([2, 3, 4], [1, 2, 5, 12], [1, 2, 3]))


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
                    assert position == 0 or arrived_on[stage] == (m, position - 1)
                    assert (stage, slot) not in stash and slot < table.slots
                    stash[stage, slot] = sent_on[(stage + 1) % stages] = (m, position)
                    outputs |= {m} if position == last else set()
                m, chunk, slot = backward[stage]
                if m != IDLE:
                    position = chunk * stages + stage
                    assert stash.pop((stage, slot)) == (m, position)
                    if position == last:
                        outputs.remove(m)
                    else:
                        assert arrived_back[stage] == (m, position + 1)
                    sent_back[(stage - 1) % stages] = (m, position)
                    finished += [m] * int(position == 0)
            assert len(outputs) <= table.waiting_outputs
        assert sorted(finished) == list(range(micro_batches)) and not stash


def test_1f1b_holds_a_fixed_number_of_micro_batches_and_gpipe_all():
    assert [timetable("1f1b", 4, count).slots for count in (2, 8, 64)] == [2, 7, 7]
    assert [timetable("gpipe", 4, count).slots for count in (2, 8, 64)] == [2, 8, 64]


@pytest.mark.parametrize(("stages", "micro_batches", "chunks"), [(4, 8, 1), (4, 32, 2), (8, 32, 4), (16, 256, 1)])
def test_1f1b_idles_no_more_than_the_ideal(stages, micro_batches, chunks):
    share = timetable("1f1b", stages, micro_batches, chunks).idle_share()
    assert share == pytest.approx((stages - 1) / (micro_batches * chunks + stages - 1))


def test_evaluation_needs_only_the_first_ticks():
    table = timetable("1f1b", 3, 4, 2)
    working = (table.forward[..., 0] != IDLE).sum(axis=1)
    assert working[: table.forward_ticks].sum() == 3 * 4 * 2 and working[table.forward_ticks - 1]
