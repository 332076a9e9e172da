"""Text to tokens and back, where one piece of text follows another."""

from collections.abc import Sequence

from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError

LONGEST_TEXT = 1 << 24
"""Characters. A tokenizer needs some hundred bytes for each token of a text."""


def encode(tokenizer: Tokenizer, text: str, longest: float = LONGEST_TEXT) -> list[int]:
    if not isinstance(text, str):
        raise UserError(f"Expected text, not {type(text).__name__}.")
    if len(text) > longest:
        raise UserError(f"The text that begins {text[:40]!a} has over {longest:,} characters. Give a shorter one.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{text[:40]!a} is not valid Unicode. Give text as UTF-8.") from None
    return tokenizer.encode(text)


def as_prompt(tokenizer: Tokenizer, tokens: Sequence[int], start_tokens: Sequence[int]) -> list[int]:
    """After what the model expects first. An empty prompt stands for the start of a document."""
    if list(tokens[: len(start_tokens)]) != list(start_tokens):
        return [*start_tokens, *tokens]
    return list(tokens) if tokens or tokenizer.eod is None else [tokenizer.eod]


def split_pair(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The continuation's tokens as it has them after its context, or on its own if a token would straddle the two.

    Always on its own would be wrong for SentencePiece, which starts every text with a space.
    """
    before, alone = encode(tokenizer, context), encode(tokenizer, continuation)
    whole = tokenizer.encode(context + continuation)
    return before, whole[len(before) :] if whole[: len(before)] == before else alone


class TextStream:
    """The text that new tokens add to a prompt.

    A token can't be decoded alone: it may be part of a character, and whether a space comes before it depends on
    what it follows. So each is decoded after the last piece of text, and held back until it ends a character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._before = tokenizer, list(prompt)
        self._held: list[int] = []
        self.tokens: list[int] = []
        self.text = ""

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self._held.append(token)
        if not self._pending().endswith("\N{REPLACEMENT CHARACTER}"):
            self.flush()

    def flush(self) -> str:
        """All the text so far, with what was held back."""
        if piece := self._pending():
            self.text += piece
            self._before, self._held = self._held, []
        return self.text

    def _pending(self) -> str:
        return self._tokenizer.decode(self._before + self._held)[len(self._tokenizer.decode(self._before)) :]
