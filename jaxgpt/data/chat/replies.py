"""Which tokens of a conversation are the assistant's."""

import bisect
import contextlib
import operator
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from jaxgpt.data.chat.conversation import REASONING_FIELDS, Conversation, Message
from jaxgpt.data.chat.sandbox import Span
from jaxgpt.data.chat.template import PLACEHOLDER, ChatTemplate
from jaxgpt.data.marks import STARTS, UNSCORED
from jaxgpt.errors import UserError

REWRITTEN = (
    "The chat template writes a reply otherwise than it prompts for it, or changes it once more messages follow, as "
    "those do that drop earlier reasoning. Each reply is learnt as it stands in the whole conversation"
)
UNENDED = (
    "The chat template's {% generation %} block leaves out the token that ends a reply, so the model will not learn to "
    "stop there. Move the token into the block"
)
LEFT_OUT = "The chat template leaves out the text of a message"
NO_REASONING = "The chat template leaves out a message's reasoning, so the model won't see it"
UNUSED = "The chat template makes no use of `{}`, so the model won't see them"
UNUSED_KWARGS = "The chat template makes no use of a key of `chat_template_kwargs`"
EMPTY = "A reply is empty, which teaches the model to say nothing"


class Rendered(NamedTuple):
    text: str
    replies: list[Span]
    """Those that the loss falls on."""
    warnings: set[str]


def render(template: ChatTemplate, conversation: Conversation) -> Rendered:
    messages, variables = conversation.messages, conversation.variables
    text = template.text(messages, variables)
    scored = [number for number in conversation.replies if conversation.is_scored(number)]
    warnings = _omissions(template, conversation, text)
    if template.chosen_for(variables).marks_generation:
        spans = _marked(template, conversation)
        starts = {start for start, _ in spans}
        if any(text.startswith(template.endings, stop) for _, stop in spans if stop not in starts):
            warnings.add(UNENDED)
        return Rendered(text, spans, warnings)
    spans = []
    for number in scored:
        if not (span := _after_prompt(template, conversation, number, text)):
            span = _by_substitution(template, conversation, number, text)
            warnings.add(REWRITTEN)
        spans.append(span)
    return Rendered(text, spans, warnings)


def marked_tokens(encoding: tokenizers.Encoding, replies: list[Span]) -> np.ndarray:
    """Ids with their marks. As in transformers, a token that lies partly in a reply belongs to it."""
    tokens, offsets = np.array(encoding.ids, np.int32) | UNSCORED, encoding.offsets
    for start, stop in replies:
        first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
        tokens[first : bisect.bisect_left(offsets, stop, key=operator.itemgetter(0))] &= ~UNSCORED
    tokens[:1] |= STARTS | UNSCORED
    if (tokens & UNSCORED).all():
        raise UserError("The chat template marks none of it as the assistant's. Check its {% generation %} blocks.")
    return tokens


def _marked(template: ChatTemplate, conversation: Conversation) -> list[Span]:
    """The template's own blocks, less those that an unscored reply adds."""

    def blocks(count: int) -> list[Span]:
        return template.render(conversation.messages[:count], conversation.variables)[1] if count else []

    unscored = (number for number in conversation.replies if not conversation.is_scored(number))
    left_out = {block for number in unscored for block in range(len(blocks(number)), len(blocks(number + 1)))}
    return [span for block, span in enumerate(blocks(len(conversation.messages))) if block not in left_out]


def _after_prompt(template: ChatTemplate, conversation: Conversation, number: int, text: str) -> Span | None:
    """What the model would write after the prompt for this reply, if the whole text begins with both."""
    messages, variables = conversation.messages, conversation.variables
    with contextlib.suppress(UserError):  # a template may refuse a conversation's beginning
        prompt = template.render(messages[:number], variables, prompts=True)[0]
        answered = template.render(messages[: number + 1], variables)[0] if messages[number + 1 :] else text
        # A tool call may end with another token.
        reply, end, rest = answered[len(prompt) :].rpartition(template.last_end)
        reply = reply + end or rest.rstrip()
        if reply and answered.startswith(prompt) and text.startswith(prompt + reply):
            return len(prompt), len(prompt + reply)
    return None


def _by_substitution(template: ChatTemplate, conversation: Conversation, number: int, text: str) -> Span:
    """The stretch that changes, while nothing else does, when another reply takes this one's place."""
    messages = list(conversation.messages)
    messages[number] = {"role": "assistant", "content": PLACEHOLDER}
    with contextlib.suppress(UserError):
        before, _, after = template.render(messages, conversation.variables)[0].partition(PLACEHOLDER)
        ending = next(filter(after.startswith, template.endings), None)
        if ending and text.startswith(before) and text[len(before) :].endswith(after):
            return len(before), len(text) - len(after) + len(ending)
    raise UserError(
        f"It is not certain which text is message {number + 1}: the chat template of {template.name} writes it "
        "otherwise as the conversation goes on. In a copy of the template, put {% generation %} and "
        "{% endgeneration %} around what the assistant writes, and give that as data.chat_template."
    )


def _omissions(template: ChatTemplate, conversation: Conversation, text: str) -> set[str]:
    """Warnings of what the model won't see."""
    messages, variables, warnings = conversation.messages, conversation.variables, set()

    def probe(changed: list[Message], given: dict[str, Any] = variables) -> str | None:
        with contextlib.suppress(UserError):
            return template.render(changed, given)[0]
        return None

    source = template.chosen_for(variables).source
    for key, value in variables.items():
        if key not in ("tools", "documents"):
            warnings |= set() if key in source else {UNUSED_KWARGS}
        elif value and (key not in source or probe(messages, variables | {key: None}) == text):
            warnings.add(UNUSED.format(key))
    if reasoned := {number for number, message in enumerate(messages) if message.get("reasoning_content")}:
        marked = dict.fromkeys(REASONING_FIELDS, PLACEHOLDER)
        written = probe(
            [message | marked if number in reasoned else message for number, message in enumerate(messages)]
        )
        if written and written.count(PLACEHOLDER) < len(reasoned):
            warnings.add(NO_REASONING)
    for number, message in enumerate(messages):
        content = message.get("content", "").strip()
        if content not in text:  # it may only have been escaped or edited
            written = probe([*messages[:number], message | {"content": PLACEHOLDER}, *messages[number + 1 :]])
            if written and PLACEHOLDER not in written:
                warnings.add(LEFT_OUT)
        if message["role"] == "assistant" and not content and not message.get("tool_calls"):
            warnings.add(EMPTY)
    return warnings
