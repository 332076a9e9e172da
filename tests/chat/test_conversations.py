"""From a file of conversations to marked tokens."""

import gzip
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from jaxgpt.config import DataConfig
from jaxgpt.data.chat import sandbox
from jaxgpt.data.sources import Sources
from jaxgpt.errors import UserError
from tests.chat.support import CALL, END, PROMPT, TOOLS, UNMARKED, assistant, exchange, shown, sources, user, write

GOOD = exchange("q", "a")
SYSTEM = {"role": "system", "content": "s"}
MARKED = UNMARKED.replace(
    "{{ m.content }}{{ eos_token }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content + eos_token }}{% endif %}",
)


@pytest.fixture
def read(tmp_path):
    def texts(records, *template, **settings):
        dataset = sources(tmp_path, *template, **settings).open(write(tmp_path / "chats.jsonl", records))
        return [shown(dataset[number]) for number in range(len(dataset))]

    return texts


@pytest.mark.parametrize("template", [UNMARKED, MARKED], ids=["derived", "marked"])
def test_the_loss_falls_on_replies_and_their_end_token(read, template, caplog):
    parts = [{"type": "text", "text": "q"}, {"type": "text", "text": "1"}]
    both = "[user]q1$;[assistant]{a1$};[user]q2$;[assistant]{a2$};"
    last = "[user]q1$;[assistant]a1$;[user]q2$;[assistant]{a2$};"
    cases = [
        (exchange("q1", "a1", "q2", "a2") | {"id": 7, "prompt": "q1", "tools": None}, both),
        (exchange(parts, "a1", "q2", "a2"), both),
        ({"prompt": exchange("q1", "a1", "q2")["messages"], "completion": [assistant("a2")]}, last),
        ({"messages": [user("q1"), assistant("a1", weight=0), user("q2"), assistant("a2", weight=1)]}, last),
        ({"prompt": "q", "completion": "é", "system": "s"}, "[system]s$;[user]q$;[assistant]{é$};"),
        ({"messages": [SYSTEM, user("a"), assistant("a"), user("a")], "system": "s"}, None),
    ]
    expected = [text or "[system]s$;[user]a$;[assistant]{a$};[user]a$;" for _, text in cases]
    assert read([record for record, _ in cases], template) == expected
    assert not caplog.records


def test_the_built_in_template_writes_tools_and_calls(read):
    call, result = {"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "2"}
    record = {"messages": [user("q"), call, result, assistant("a")], "tools": '[{"name": "<é>"}]'}
    assert read([record]) == [
        'tools:\n[{"name": "<é>"}]\n\nuser:\nq\n\nassistant:\n'
        '{<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>$}tool:\n2\n\nassistant:\n{a$}'
    ]


def test_a_template_gets_variables_and_a_fixed_date(read):
    template = "{{ strftime_now('%d %b %Y') }} {{ mood }} {{ documents }} {{ tools }} " + UNMARKED
    record = GOOD | {"chat_template_kwargs": {"mood": "calm"}, "documents": [1]}
    assert read([record], template)[0].startswith("01 Jan 2026 calm [1] None [user]")
    assert read([record], template, chat_date="2024-07-26")[0].startswith("26 Jul 2024 calm")
    with pytest.raises(UserError, match="a day such as"):
        DataConfig(chat_date="26/07/2024")


def test_replies_are_found_where_a_template_drops_earlier_reasoning(read, caplog):
    template = UNMARKED.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}")
    # The user quotes the reply, so a search for its text would go wrong.
    messages = [user("[assistant]a"), assistant("a", reasoning="r1 "), user("a"), assistant("b", thinking="r2 ")]
    assert read([GOOD, {"messages": messages}], template)[1] == (
        "[user][assistant]a$;[assistant]{a$};[user]a$;[assistant]{r2 b$};"
    )
    assert re.search(r"drop earlier reasoning.*1 of 2 conversations, first at .*chats.jsonl, line 2", caplog.text)


def test_blocks_inside_a_macro_are_not_trusted(read):
    macro = "{% macro say(m) %}{% generation %}{{ m.content }}{% endgeneration %}{% endmacro %}"
    assert read([GOOD], macro + UNMARKED.replace("m.content", "say(m)")) == ["[user]q$;[assistant]{a$};"]


@pytest.mark.parametrize(
    ("record", "template", "warning"),
    [
        (exchange(f"q{END}", "a"), UNMARKED, "spells out a special token"),
        (exchange("q", " "), UNMARKED, "A reply is empty"),
        (GOOD | {"tools": TOOLS}, UNMARKED, "no use of `tools`"),
        (GOOD | {"documents": [{"text": "d"}]}, "{# documents #}" + UNMARKED, "no use of `documents`"),
        (GOOD | {"chat_template_kwargs": {"think": False}}, UNMARKED, "no use of a key of"),
        ({"messages": [user("q"), assistant("a", thinking="a")]}, UNMARKED, "leaves out a message's reasoning"),
        (
            GOOD | {"system": "Be brief"},
            UNMARKED.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out the text",
        ),
        (GOOD, MARKED.replace(" + eos_token }}{% endgeneration %}", "}}{% endgeneration %}{{ eos_token }}"), "to stop"),
    ],
)
def test_doubts_are_reported_at_every_start(read, caplog, record, template, warning):
    for _ in range(2):
        caplog.clear()
        read(["", record], template)
        assert re.search(f"{warning}.*line 2", caplog.text) and len(caplog.records) == 1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"messages": [{"role": "us', "not valid JSON"),
        ('{"messages": [], "messages": []}', "twice"),
        ({"messages": []}, "must be a list such as"),
        ({"messages": json.dumps(GOOD["messages"])}, "must be a list such as"),
        ({"messages": ["q"]}, "Message 1 must be an object"),
        ({"prompt": "q", "completion": None}, "`prompt` and `completion`, and has only"),
        ({"text": "plain"}, "It needs `messages`"),
        (exchange("q"), "no message of the role 'assistant'"),
        ({"messages": [user("q"), assistant("a", weight=0)]}, "no message of the role 'assistant'"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "`weight` of message 2"),
        ({"messages": [{"role": "human", "content": "q"}, assistant("a")]}, "Message 1 has the role 'human'"),
        (exchange("q", None), "`content` of message 2 is null"),
        (exchange("q", 4), "`content` of message 2 is 4"),
        (exchange([{"type": "image", "url": "a.png"}], "a"), "Only text is read"),
        (exchange("q", "\ud800"), "not valid Unicode"),
        (exchange("q", "stop"), r"fails on it \(No stopping\)"),
        (exchange("count", "a", "q", "a"), "not certain which text is message 2"),
        ({"messages": [user("q"), assistant("", tool_calls=[CALL])]}, "would leave out"),
        (GOOD | {"tools": "[{"}, "`tools` is a string that is not valid JSON"),
        ({"conversations": [{"from": "human", "value": "q"}]}, "ShareGPT"),
    ],
)
def test_a_broken_conversation_is_named_by_file_and_line(read, tmp_path, record, cause):
    template = (
        "{{ raise_exception('No stopping') if messages[-1].content == 'stop' }}{# tool_calls #}"
        "{{ messages | map(attribute='content') | join | length if messages[0].content == 'count' }}"
    )
    with pytest.raises(UserError, match=rf"chats.jsonl, line 3: .*{cause}") as error:
        read([GOOD, "", record, GOOD], template + UNMARKED)
    assert "preprocess" not in str(error.value)
    assert not [entry for entry in (tmp_path / "cache").iterdir() if entry.is_dir()]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "byte has no chat template"),
        ("builtin:chatml", "only built-in template"),
        ("absent.jinja", "no such template"),
        ("byte", "holds no chat template"),
        ("\n{% for m in messages %}", "line 2 is not valid Jinja"),
        (UNMARKED.replace("{{ eos_token }}", "<|im_end|>"), "holds no special token"),
        ("{{ eos_token }}" + PROMPT, "does not write the messages"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ strftime_now.__globals__.keys() }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% for a in range(999) %}{% for b in [0] * 999 %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10 ** 12 }}", "longer than"),
        ("{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}", "longer than"),
        ("{% for _ in range(99) %}{{ 'a' * 10 ** 6 }}{% endfor %}", "longer than"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(read, monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "MOST_STEPS", 5000)
    with pytest.raises(UserError, match=cause):
        read([GOOD], template)


def test_a_folder_or_a_glob_of_parquet_and_compressed_files_is_one_source(read, tmp_path):
    other = CALL | {"function": {"name": "negate", "arguments": {"b": "x"}}}
    records = [GOOD, *({"messages": [user("q"), assistant(None, tool_calls=[call])]} for call in (CALL, other))]
    expected, folder = read(records), tmp_path / "published"
    (folder / ".cache").mkdir(parents=True)
    for name in ("README.md", "dataset_info.json", ".cache/c.jsonl"):
        (folder / name).write_text("{}")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b"\n" + Path(tmp_path / "chats.jsonl").read_bytes()))
    for name in (str(folder), f"{folder}/[ab].*"):
        dataset = sources(tmp_path).open(name)
        assert [shown(dataset[number]) for number in range(len(dataset))] == expected * 2
        assert [dataset.place(2), dataset.place(3)] == [f"{folder}/a.parquet, row 3", f"{folder}/b.jsonl.gz, line 2"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([GOOD, exchange("q", None)]), folder / "a.parquet")
    with pytest.raises(UserError, match=r"a.parquet, row 2: The `content` of message 2 is null"):
        sources(tmp_path).open(str(folder))


def test_other_files_are_plain_text_and_conversations_need_the_key(read, tmp_path):
    plain = sources(tmp_path).open(write(tmp_path / "plain.jsonl", [{"text": "ab", "prompt": "p"}]))
    assert plain[0].tolist() == [97, 98, 256]
    assert read([{"turns": GOOD["messages"]}], json_key="turns") == read([GOOD])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([GOOD]), tmp_path / "chats.parquet")
    for name in ("chats.jsonl", "chats.parquet"):
        with pytest.raises(UserError, match=r"set data.chat=true"):
            Sources(DataConfig(), 0).open(str(tmp_path / name))
    with pytest.raises(UserError, match="holds no conversations"):
        read([""])


def test_what_the_template_writes_is_not_reported(read, caplog):
    template = "{{ documents[0].text if documents }}{{ style }}" + UNMARKED.replace(
        "m.content", "m.thinking ~ m.content"
    )
    record = {"messages": [user("q"), assistant("a", reasoning="r")], "documents": [{"text": "d"}]}
    assert read([record | {"chat_template_kwargs": {"style": "s"}}], template) == ["ds[user]q$;[assistant]{ra$};"]
    assert not caplog.records


def test_a_chosen_key_wins_and_plain_text_beside_it_is_still_read(read, tmp_path):
    both = GOOD | {"revised": exchange("q", "b")["messages"], "text": "t"}
    assert read([both], UNMARKED) == ["[user]q$;[assistant]{a$};"]
    assert read([both], UNMARKED, json_key="revised") == ["[user]q$;[assistant]{b$};"]
    for other in (GOOD, {"prompt": "q", "completion": "a"}, GOOD | {"revised": "b"}):
        with pytest.raises(UserError, match=r"chats.jsonl, line 2: It has no list .* data.json_key=revised"):
            read([both, other], json_key="revised")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["ab"]}), tmp_path / "plain.parquet")
    for name in (write(tmp_path / "plain.jsonl", [{"text": "ab"}]), str(tmp_path / "plain.parquet")):
        assert sources(tmp_path, json_key="revised").open(name)[0].tolist() == [97, 98, 256]
