"""What every kind of stored model offers."""

import abc
import functools
from typing import Any

from jaxgpt.config import ModelConfig
from jaxgpt.data.tokenizer import Tokenizer, load_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network


class StoredModel(abc.ABC):
    precision = "fp32"
    """Of the stored weights."""

    def __init__(self, name: str, config: ModelConfig, tokenizer_source: str) -> None:
        self.name, self.config, self.tokenizer_source = name, config, tokenizer_source
        self._load_tokenizer = functools.partial(load_tokenizer, tokenizer_source)

    @abc.abstractmethod
    def weights(self, abstract: Any = None) -> Any:
        """The logical parameter tree: sharded as `abstract` says, or NumPy arrays without it."""

    @abc.abstractmethod
    def lazy_weights(self) -> Any:
        """The same tree, of LazyArrays."""

    def network(self, tensor: int = 1, precision: str = "fp32") -> Network:
        """The model on this process's devices."""
        return Network(self.config, self.lazy_weights(), tensor, precision)

    def use_tokenizer(self, name: str, kind: str, merge_file: str | None) -> None:
        """For a model that was trained on ids alone. Call it before anything else asks for the tokenizer."""
        load = functools.partial(load_tokenizer, name, kind, merge_file)
        given, own = load(), self.tokenizer
        if own.kind != "null" and own.fingerprint != given.fingerprint:
            raise UserError(f"{self.name} has its own tokenizer ({own.name}), and {name} differs. Leave it out.")
        if given.vocab_size > self.config.vocab_size:
            raise UserError(
                f"The tokenizer {name} has {given.vocab_size} ids, and the model only {self.config.vocab_size}. "
                "Give the one that its data was made with."
            )
        self.tokenizer, self._load_tokenizer = given, load

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    @functools.cached_property
    def prompt_tokenizer(self) -> Tokenizer:
        """In a prompt, unlike in data, a special token's spelling stands for the token."""
        return self._load_tokenizer(parse_special=True)

    @functools.cached_property
    def start_tokens(self) -> tuple[int, ...]:
        """What the model expects before a prompt. Training here adds nothing."""
        return ()

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        return () if self.tokenizer.eod is None else (self.tokenizer.eod,)
