"""The public Python API. Later releases keep these names and signatures; every other module may change."""

import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxgpt.checkpoint.stored_model import StoredModel
from jaxgpt.cluster.backend import start_devices
from jaxgpt.data.chat.conversation import read_messages
from jaxgpt.data.chat.template import ChatTemplate
from jaxgpt.errors import UserError
from jaxgpt.inference.generate import Generation
from jaxgpt.inference.network import Network
from jaxgpt.inference.sampling import Sampling
from jaxgpt.inference.score import all_logits, score_continuations
from jaxgpt.inference.text import TextStream, as_prompt, encode, split_pair
from jaxgpt.run import run_job
from jaxgpt.run.models import open_to_run
from jaxgpt.run.settings import config_for
from jaxgpt.util.json_files import naming
from jaxgpt.util.paths import local_path

if TYPE_CHECKING:
    from ml_collections import ConfigDict

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    log_probability: float
    """Of the whole text, in nats."""
    tokens: int
    is_greedy: bool
    """Whether every token is the model's first choice."""


class Model:
    """A model on this process's devices, with its tokenizer. `load_model` makes one."""

    def __init__(self, stored: StoredModel, network: Network) -> None:
        self._network, self._tokenizer = network, stored.prompt_tokenizer
        self._start_tokens, self._stop_tokens = stored.start_tokens, stored.stop_tokens
        self._name, self._chat_tokenizer = stored.name, stored.tokenizer

    @property
    def context_length(self) -> int:
        return self._network.context

    def encode(self, text: str) -> list[int]:
        """Adds no token."""
        return encode(self._tokenizer, text, longest=math.inf)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def logits(self, tokens: ArrayLike) -> np.ndarray:
        """Ids of [length] or [rows, length] -> fp32 logits, with the vocabulary as one more dimension."""
        ids = np.asarray(tokens)
        if ids.ndim not in (1, 2) or not ids.size or ids.dtype.kind not in "iu" or ids.shape[-1] > self.context_length:
            raise UserError(
                f"logits takes whole numbers of shape [length] or [rows, length], with a length from 1 to "
                f"{self.context_length}, not {ids.dtype} of shape {list(ids.shape)}."
            )
        return all_logits(self._network, np.atleast_2d(ids)).reshape(*ids.shape, -1)

    def score(self, texts: Sequence[str], contexts: Sequence[str] | None = None) -> list[Score]:
        """How likely each text is after its context, or at the start of a document."""
        texts = _listed(texts, "texts")
        contexts = [""] * len(texts) if contexts is None else _listed(contexts, "contexts")
        if len(contexts) != len(texts):
            raise UserError(f"There are {len(texts)} texts and {len(contexts)} contexts. Give one for each.")
        pairs = [split_pair(self._tokenizer, *pair) for pair in zip(contexts, texts, strict=True)]
        found = score_continuations(self._network, [(self._as_prompt(before), after) for before, after in pairs])
        return [Score(float(logs.sum()), len(logs), bool(is_greedy.all())) for logs, is_greedy in found]

    def generate(
        self,
        prompts: Sequence[str],
        *,
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[str]:
        """Each prompt's continuation, up to the end of a document. Temperature 0 is greedy."""
        tokens = [self._as_prompt(encode(self._tokenizer, prompt)) for prompt in _listed(prompts, "prompts")]
        sampling = Sampling(temperature, top_k, top_p, seed)
        streams = [TextStream(self._tokenizer, prompt) for prompt in tokens]
        return _texts(Generation(self._network, tokens, max_new_tokens, sampling, self._stop_tokens), streams)

    def chat(
        self,
        conversations: Sequence[Sequence[Mapping[str, Any]]],
        *,
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        variables: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The assistant's next message in each list of messages. The template gets `variables`, such as `tools`."""
        template, prompts = self._template, []
        for number, messages in enumerate(conversations, 1):
            if isinstance(messages, str | Mapping):
                raise UserError("`conversations` is a list of lists of messages. Put a single one in brackets.")
            with naming(f"Conversation {number}"):
                prompts.append(template.prompt(read_messages(messages), dict(variables or {})))
        sampling, stop_tokens = Sampling(temperature, top_k, top_p, seed), (*self._stop_tokens, *template.end_tokens)
        streams = [TextStream(self._tokenizer, []) for _ in prompts]
        return _texts(Generation(self._network, prompts, max_new_tokens, sampling, stop_tokens), streams)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._chat_tokenizer, self._name)

    def _as_prompt(self, tokens: Sequence[int]) -> list[int]:
        return as_prompt(self._tokenizer, tokens, self._start_tokens)


def load_model(model: str | os.PathLike[str], *, tensor: int = 1, precision: str = "fp32") -> Model:
    """Open a workdir, a checkpoint in it, an average, a Hugging Face folder or a hub name.

    `tensor` devices share each matrix, and the others are data parallel. `precision` is fp32, bf16 or fp16.
    """
    stored = open_to_run(model)
    start_devices()
    return Model(stored, stored.network(tensor, precision))


def train_model(
    config: "str | os.PathLike[str] | ConfigDict",
    workdir: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
) -> None:
    """As `jaxgpt train`: a preset, file, workdir or ConfigDict, with settings like {"train.iters": 10} over it."""
    source = Path(config) if isinstance(config, os.PathLike) else config
    folder = local_path(workdir, "The workdir")
    if status := run_job(config_for(folder, source, settings or {}), folder):
        logger.warning("train.early_exit_status=%d is for the command line. Here, read status.json.", status)


def _texts(generation: Generation, streams: list[TextStream]) -> list[str]:
    for number, token in generation:
        streams[number].add(token)
    return [stream.flush() for stream in streams]


def _listed(texts: Sequence[str], name: str) -> list[str]:
    if isinstance(texts, str | bytes):
        raise UserError(f"`{name}` is a list of texts. Put a single one in brackets.")
    return list(texts)
