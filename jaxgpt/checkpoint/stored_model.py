"""What every kind of stored model offers, and our own kind."""

import abc
import functools
import logging
from typing import Any

import jax

from jaxgpt.checkpoint.format import SavedCheckpoint, read_weights, require_arrays
from jaxgpt.checkpoint.stored_arrays import open_stored
from jaxgpt.config import ModelConfig
from jaxgpt.data.hub import commit_of
from jaxgpt.data.tokenizer import Tokenizer, load_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network
from jaxgpt.model.gpt import Gpt
from jaxgpt.parallel.logical import put_as
from jaxgpt.util.lazy_arrays import LazyArray
from jaxgpt.util.paths import FolderAlias, expand_home
from jaxgpt.util.trees import map_named

logger = logging.getLogger(__name__)


class StoredModel(abc.ABC):
    precision = "fp32"
    """Of the stored weights."""
    model_type: str | None = None
    """The Hugging Face family that it was imported from, before any training here."""

    def __init__(self, name: str, config: ModelConfig, tokenizer_source: str) -> None:
        self.name, self.config, self.tokenizer_source = name, config, tokenizer_source
        self.branch_point: dict[str, Any] | None = None
        """Where in a run its weights come from, if they do."""
        self._load_tokenizer = functools.partial(load_tokenizer, tokenizer_source)

    @abc.abstractmethod
    def lazy_weights(self) -> Any:
        """The logical parameter tree, of LazyArrays."""

    def weights(self, abstract: Any = None) -> Any:
        """The same tree, read: sharded as `abstract` says, or NumPy arrays without it."""
        if abstract is None:
            return jax.tree.map(lambda array: array[:], self.lazy_weights())
        return jax.tree.map(put_as, self.lazy_weights(), abstract)

    @property
    def origin(self) -> dict[str, Any]:
        """Which model this is, however it was named."""
        commit = commit_of(self.name)
        return {"model": f"{self.name.partition('@')[0]}@{commit}" if commit else str(expand_home(self.name).resolve())}

    def network(self, tensor: int = 1, precision: str = "fp32") -> Network:
        """The model on this process's devices."""
        return Network(self.config, self.lazy_weights(), tensor, precision)

    def use_tokenizer(self, name: str, kind: str, merge_file: str | None) -> None:
        """For a model that was trained on ids alone. Call it before anything else asks for the tokenizer."""
        load = functools.partial(load_tokenizer, name, kind, merge_file)
        given, own = load(), self.tokenizer
        if own.kind != "null" and not given.serves_for(own):
            raise UserError(f"{self.name} has its own tokenizer ({own.name}), and {name} differs. Leave it out.")
        if given.vocab_size > self.config.vocab_size:
            raise UserError(
                f"The tokenizer {name} has {given.vocab_size} ids, and the model only {self.config.vocab_size}. "
                "Give the one that its data was made with."
            )
        self.tokenizer, self._load_tokenizer = given.starting_with(own.start_tokens), load
        if own.kind == "null" and given.start_tokens and not own.start_tokens:
            logger.info("No start token is added. If the model's documents began with one, give --prepend-bos.")

    def use_start_token(self, is_wanted: bool) -> None:
        """For a model whose files are wrong about its documents' start token, or don't say."""
        self.tokenizer = self.tokenizer.with_bos("--prepend-bos") if is_wanted else self.tokenizer.starting_with(())

    def tokenizer_for_training(self) -> Tokenizer:
        """With all that a run which starts from this model hands on to its own checkpoints."""
        return self.tokenizer

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    @functools.cached_property
    def prompt_tokenizer(self) -> Tokenizer:
        """In a prompt, unlike in data, a special token's spelling stands for the token."""
        splits = self.tokenizer.settings.get("split_special_tokens")
        return self._load_tokenizer(parse_special=not splits)

    @property
    def start_tokens(self) -> tuple[int, ...]:
        """What the model's documents begin with, and so its prompts."""
        return self.tokenizer.start_tokens

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        return tuple(token for token in (self.tokenizer.eod, *self.tokenizer.stop_tokens) if token is not None)


class CheckpointModel(StoredModel):
    """The model in one of our checkpoints."""

    def __init__(self, saved: SavedCheckpoint) -> None:
        saved.verify("tokenizer/")
        super().__init__(str(saved.path), saved.model, str(saved.tokenizer_folder))
        self._saved, self._load_tokenizer = saved, saved.reading()(self._load_tokenizer)
        self.model_type, self.branch_point = saved.model_type, saved.branch_point

    @property
    def origin(self) -> dict[str, Any]:
        return super().origin | {"step": self._saved.step}

    def weights(self, abstract: Any = None) -> Any:
        return read_weights(self._saved, abstract)

    def lazy_weights(self) -> Any:
        def lazy(name: str, _: Any) -> LazyArray:
            stored = open_stored(alias, name)
            return LazyArray(stored.shape, self._saved.reading()(stored.read))

        self._saved.verify("params/")
        with self._saved.reading():
            folder, shapes = self._saved.tree("params"), Gpt(self.config).logical_shapes()
            require_arrays(folder, shapes)
            alias = FolderAlias(folder)
            return map_named(lazy, shapes)
