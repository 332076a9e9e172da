"""Real chat templates, which are fetched or found in installed packages, against transformers."""

import datetime
import functools
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from jaxgpt.data.chat.template import _PLAIN_TEMPLATE, PLAIN
from jaxgpt.data.marks import ids_of
from jaxgpt.run.models import open_model
from tests.chat.support import (
    CALL,
    TOOLS,
    assistant,
    conversations_in,
    exchange,
    is_scored,
    packed,
    random_records,
    sources,
    user,
    write,
)
from tests.layouts import make_trainer
from tests.support import model_settings, small_config

pytestmark = pytest.mark.peer

SMOLLM2, SMOLLM3, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2"
WORDS = ("The", "naïve", "日本語", "\N{GRINNING FACE}", "1984", " ", "\n", "\t", "it's", "{{ x }}", "<b>", '"')
RECORDS = [
    *random_records(40, words=WORDS, most_words=8, most_turns=3),
    {"messages": [{"role": "system", "content": "Be brief."}, user(" Why?\n"), assistant("Because. ")]},
]
USES_TOOLS = {
    "messages": [user("1+1?"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "2"}, assistant("Two.")],
    "tools": TOOLS,
}


@functools.cache
def load(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def with_tokens_of(template, folder):
    """GPT-2's tokenizer with a template and its special tokens, for a model that is not to be had."""
    tokenizer = load.__wrapped__(GPT2)
    special = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": special})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder / "tokenizer")
    return str(folder / "tokenizer")


def compare(name, records, folder, masked, template=None):
    """`masked(tokenizer, record)` gives transformers' ids and assistant's mask."""
    theirs, chats = load(name), sources(folder, template, tokenizer=name, chat_date=datetime.date.today().isoformat())
    dataset = chats.open(write(folder / "chats.jsonl", records))
    for number, record in enumerate(records):
        found = masked(theirs, record)
        assert ids_of(dataset[number]).tolist() == found.input_ids
        assert is_scored(dataset[number]).tolist() == found.assistant_masks
        assert template or found.input_ids == apply(theirs, record).input_ids


def apply(tokenizer, record, **options):
    options |= record.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), **options)


def masked_by(template, **options):
    """transformers has masks only for a template with `{% generation %}` blocks. None is the tokenizer's own."""
    return functools.partial(apply, chat_template=template, return_assistant_tokens_mask=True, **options)


def marked_smollm2():
    """Its reply and the end token, in a block."""
    template = load(SMOLLM2).chat_template
    reply = "message['content'] + '<|im_end|>'"
    assert template.count(f" + {reply} + ") == 1
    block = "{% generation %}{{ REPLY }}{% endgeneration %}"
    choice = f"}}}}{{% if message.role == 'assistant' %}}{block}{{% else %}}{{{{ REPLY }}}}{{% endif %}}{{{{"
    return template.replace(f" + {reply} + ", choice.replace("REPLY", reply))


def test_smollm2_whose_replies_are_derived(tmp_path):
    records = [*RECORDS, exchange("Say <|im_end|>", "\n\n<|im_end|> it is")]
    compare(SMOLLM2, records, tmp_path, masked_by(marked_smollm2()))


def test_smollm3_which_marks_its_replies_and_writes_the_date(tmp_path):
    options = [{"chat_template_kwargs": {"enable_thinking": False}}, {"tools": TOOLS}]
    compare(SMOLLM3, [*RECORDS, *(RECORDS[0] | each for each in options)], tmp_path, masked_by(None))


def test_llama_4_with_its_tool_calls(tmp_path):
    from transformers.models.llama4.processing_llama4 import chat_template

    def masked(tokenizer, record):
        reply = r"(?s)(?<=assistant<\|header_end\|>\n\n)(.*?<\|eot\|>)"
        pieces = re.split(reply, apply(tokenizer, record, tokenize=False))
        template = "{% for a, b in pairs %}{{ a }}{% generation %}{{ b }}{% endgeneration %}{% endfor %}"
        return masked_by(template, pairs=list(zip(pieces[:-1:2], pieces[1::2], strict=True)))(tokenizer, record)

    compare(with_tokens_of(chat_template, tmp_path), [*RECORDS, USES_TOOLS], tmp_path, masked)


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama3", "llama3_1", "qwen2_5", "qwen3_instruct_2507", "gemma3", "phi3", "mistral"])
def test_derived_replies_are_those_that_trl_marks(tmp_path, name):
    """TRL has published templates, each beside a copy with blocks. It is only read, never imported."""
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("pip install --no-deps trl")
    folder = Path(package.origin).parent / "chat_templates"
    template, marked = ((folder / f"{name}{ending}.jinja").read_text() for ending in ("", "_training"))

    def masked(tokenizer, record):
        """TRL's blocks go on past the token at which a model stops."""
        found, has_ended, special = masked_by(marked)(tokenizer, record), False, tokenizer.all_special_ids
        for place, (token, is_reply) in enumerate(zip(found.input_ids, list(found.assistant_masks), strict=True)):
            found.assistant_masks[place] = is_reply and not has_ended
            has_ended = is_reply and (has_ended or token in special)
        return found

    compare(
        with_tokens_of(template, tmp_path), [*RECORDS, *[USES_TOOLS] * ("tool_calls" in template)], tmp_path, masked
    )


def test_the_built_in_template_with_gpt_2s_tokenizer(tmp_path):
    compare(GPT2, [*RECORDS, USES_TOOLS], tmp_path, masked_by(_PLAIN_TEMPLATE), PLAIN)


@pytest.mark.parametrize("name", ["random", pytest.param(SMOLLM2, marks=pytest.mark.long)])
def test_the_loss_of_a_packed_batch_is_transformers_on_each_conversation_alone(tmp_path, name):
    import torch
    import transformers

    tokenizer = load(SMOLLM2)
    if name == "random":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
        settings = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(settings).save_pretrained(name := str(tmp_path / "model"))
    records = [exchange("What is the capital of France?", "Paris."), *random_records(5, 1, WORDS)]
    rows = packed(sources(tmp_path, None, 160, tokenizer=SMOLLM2), write(tmp_path / "chats.jsonl", records))
    tokens = np.array([[*rows[number], rows[0][0]] for number in range(len(rows))])
    assert sum(len(conversations_in(row)) for row in tokens) == len(records) > len(rows)
    model = open_model(name)
    settings = {"model.seq_length": 160, "train.global_batch_size": len(rows), "data.chat": True}
    trainer = make_trainer(small_config(**model_settings(model.config) | settings))
    total, count = trainer.evaluate(trainer.init_state(model.weights()), trainer.place_batch(tokens, 0, None))

    theirs, losses = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    for record in records:
        found = masked_by(marked_smollm2(), return_tensors="pt")(tokenizer, record)
        with torch.no_grad():
            loss = theirs(found.input_ids, labels=found.input_ids.where(found.assistant_masks == 1, -100)).loss
        losses += [float(loss)] * int(found.assistant_masks.sum())
    print(f"ours {total / count:.7f}, transformers' {np.mean(losses):.7f}, over {len(losses)} tokens")
    assert count == len(losses)
    assert total / count == pytest.approx(np.mean(losses), 1e-5)
