"""Small conversations and templates, and a reading of marks that is apart from the step's."""

import json
import random

import numpy as np

from jaxgpt.config import DataConfig
from jaxgpt.data.chat.sources import ChatSources
from jaxgpt.data.marks import UNSCORED, ids_of
from jaxgpt.data.sample_index import DatasetSplit
from jaxgpt.data.tokenizer import load_tokenizer

END = "<|endoftext|>"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
UNMARKED = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }};{% endfor %}" + PROMPT
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 1}}}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "<a>"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds é", "parameters": PARAMETERS}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def exchange(*texts):
    return {"messages": [(user, assistant)[number % 2](text) for number, text in enumerate(texts)]}


def random_records(count, seed=0, words=("a", "cat", "sat", "é", "\n"), most_words=2, most_turns=2):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(words, k=rng.randint(0, most_words))) + rng.choice("xyz")

    return [exchange(*(text() for _ in range(2 * rng.randint(1, most_turns)))) for _ in range(count)]


def write(path, records):
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
    return str(path)


def sources(folder, template="builtin:plain", seq_length=4096, **settings):
    """`template` is a name, or a template's text."""
    if template and "{" in template:
        (folder / "template.jinja").write_text(template)
        template = str(folder / "template.jinja")
    data = DataConfig(chat=True, chat_template=template, cache_dir=str(folder / "cache"), **settings)
    return ChatSources(data, 0, seq_length)


def packed(chats, name):
    dataset = chats.open(name)
    return chats.pack(DatasetSplit(name, dataset, 0, len(dataset))).dataset


def is_scored(tokens):
    return tokens & UNSCORED == 0


def shown(tokens):
    """The text of bytes, with what is scored in braces and the end token as $."""
    edges = np.flatnonzero(np.diff(is_scored(tokens))) + 1
    pieces = [load_tokenizer("byte").decode(piece).replace(END, "$") for piece in np.split(ids_of(tokens), edges)]
    return "".join(f"{{{piece}}}" if number % 2 else piece for number, piece in enumerate(pieces))


def conversations_in(row):
    """Without the padding."""
    return [piece for piece in np.split(row, np.flatnonzero(row < 0)[1:]) if is_scored(piece).any()]
