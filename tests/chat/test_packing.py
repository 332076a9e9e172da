"""Conversations in rows."""

import logging

import numpy as np
import pytest

from jaxgpt.data.chat import dataset as chat_dataset
from jaxgpt.data.chat import packing
from jaxgpt.data.marks import STARTS, UNSCORED
from jaxgpt.data.sample_index import DatasetSplit
from jaxgpt.data.splits import epoch_samples
from jaxgpt.errors import UserError
from tests.chat.support import UNMARKED, conversations_in, exchange, packed, random_records, shown, sources, write
from tests.data.support import everything, run_data
from tests.support import small_config


@pytest.mark.parametrize("seed", range(5))
def test_each_length_goes_in_the_fullest_row_that_has_room(seed):
    random = np.random.default_rng(seed)
    capacity = int(random.integers(5, 60))
    lengths = random.integers(1, capacity + 1, 300)
    rows, rooms = packing.best_fit(lengths, capacity), {}
    for number in np.argsort(-lengths, kind="stable"):
        room = rooms.get(rows[number], capacity)
        assert room == min((each for each in rooms.values() if each >= lengths[number]), default=capacity)
        rooms[rows[number]] = room - lengths[number]
    assert sorted(rooms) == list(range(len(rooms)))


def test_rows_hold_each_conversation_of_their_split_once_and_whole(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(packing, "_TOKENS_AT_ONCE", 1000)
    monkeypatch.setattr(chat_dataset, "_BATCH_CHARACTERS", 1000)
    caplog.set_level(logging.INFO)
    chats, name = sources(tmp_path, seq_length=200), write(tmp_path / "chats.jsonl", random_records(200))
    dataset = chats.open(name)
    part = chats.pack(DatasetSplit(name, dataset, 20, 180))
    rows, lines = part.dataset, []
    assert (part.start, part.stop, set(rows.lengths)) == (0, len(rows), {200})
    for number in range(len(rows)):
        row, end = rows[number], 0
        for (offset, place), tokens in zip(rows.places(number), conversations_in(row), strict=True):
            lines.append(int(place.removeprefix(f"{name}, line ")))
            assert offset == end and tokens.tolist() == dataset[lines[-1] - 1].tolist()
            end += len(tokens)
        assert row[end:].tolist() == [STARTS | UNSCORED | 256, *[UNSCORED | 256] * 200][: 200 - end]
    assert sorted(lines) == list(range(21, 181))
    fill = dataset.lengths[20:180].sum() / rows.tokens
    assert fill > 0.95 and f"160 conversations in {len(rows)} rows, {fill:.1%} full" in caplog.text


def test_a_long_conversation_is_never_cut_in_silence(tmp_path, caplog):
    records = [exchange("q", "a" * 8), exchange("q", "b" * 12), exchange("q" * 11, "c"), exchange("q" * 10, "d")]
    name = write(tmp_path / "chats.jsonl", records)

    def rows(rule, length=30):
        found = packed(sources(tmp_path, UNMARKED, length, chat_overlong=rule), name)
        return [shown(found[number]) for number in range(len(found))]

    with pytest.raises(UserError, match=r"line 2: the conversation has 34 tokens.* 3 of the 4 .*data.chat_overlong"):
        rows("error")
    assert rows("drop") == ["[user]q$;[assistant]{aaaaaaaa$};"]
    assert "line 2: 3 are dropped." in caplog.text
    assert rows("truncate")[1:] == ["[user]q$;[assistant]{bbbbbbbbbb}", "[user]qqqqqqqqqq$;[assistant]{d}"]
    assert "line 2: 2 are truncated, and lose their end; 1 are dropped" in caplog.text
    with pytest.raises(UserError, match="none of its 4 conversations"):
        rows("truncate", 20)


def test_the_fingerprint_follows_tokens_and_masks_and_not_names(tmp_path):
    def fingerprint(file, records, template=UNMARKED):
        return packed(sources(tmp_path, template, 64), write(tmp_path / file, records)).fingerprint

    records = [exchange("q", "a", "q", "a")]
    same_ids = [{"prompt": records[0]["messages"][:3], "completion": "a"}]
    first = fingerprint("a.jsonl", records)
    assert fingerprint("b.jsonl", ["", *records]) == first
    assert first not in (fingerprint("a.jsonl", same_ids), fingerprint("a.jsonl", records, UNMARKED.replace(";", ",")))


def test_each_epoch_has_every_row_once_however_long_the_run(tmp_path):
    name = write(tmp_path / "chats.jsonl", random_records(40))
    settings = {"data__chat": True, "data__chat_template": "builtin:plain", "model__seq_length": 200}
    rows = run_data(name, **settings).train.parts[0].dataset
    assert epoch_samples(small_config(data__train_path=name, **settings)) == len(rows)
    one, three = (everything(run_data(name, epochs * len(rows), **settings).train) for epochs in (1, 3))
    assert (one == three[: len(rows)]).all()
    for epoch in np.split(three, 3):
        assert sorted(epoch[:, :-1].tolist()) == sorted(rows[number].tolist() for number in range(len(rows)))
