"""Which tokenizer a start uses: the config's, a model's or a checkpoint's. Each comes with a config that fits it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgpt.checkpoint_files import SavedCheckpoint
from jaxgpt.config import Config
from jaxgpt.data.tokenizer import Tokenizer, configured_tokenizer, load_tokenizer
from jaxgpt.errors import UserError

if TYPE_CHECKING:
    from jaxgpt.compat.stored_model import StoredModel

_TOKENIZER_KEYS = ("data.tokenizer", "data.tokenizer_type", "data.merge_file")


def from_config(config: Config) -> tuple[Config, Tokenizer]:
    tokenizer = configured_tokenizer(config.data)
    return _with_vocabulary(config, tokenizer), tokenizer


def from_model(config: Config, model: "StoredModel", name: str) -> tuple[Config, Tokenizer]:
    if "data.tokenizer" in config.chosen:
        _require_same_tokenizer(config, model.tokenizer, name)
    else:
        config = config.override(_tokenizer_settings(model.tokenizer_source))
    return _with_vocabulary(config, model.tokenizer), model.tokenizer


def from_checkpoint(config: Config, saved: SavedCheckpoint) -> tuple[Config, Tokenizer]:
    if config.checkpoint.init_from and "data.tokenizer" not in config.chosen:
        config = config.override({key: saved.settings[key] for key in _TOKENIZER_KEYS})
    tokenizer = load_tokenizer(saved.tokenizer_folder)
    if any(config[key] != saved.settings[key] for key in _TOKENIZER_KEYS):
        _require_same_tokenizer(config, tokenizer, saved.path)
    return _with_vocabulary(config, tokenizer), tokenizer


def for_data(config: Config, saved: SavedCheckpoint) -> Config:
    """A checkpoint's tokenizer has travelled with it, and the original may be out of reach."""
    return config.override(_tokenizer_settings(str(saved.tokenizer_folder)))


def _tokenizer_settings(source: str) -> dict[str, Any]:
    return dict(zip(_TOKENIZER_KEYS, (source, "auto", None), strict=True))


def _require_same_tokenizer(config: Config, theirs: Tokenizer, source: str | Path) -> None:
    if configured_tokenizer(config.data).fingerprint != theirs.fingerprint:
        raise UserError(
            f"data.tokenizer={config.data.tokenizer} is not the tokenizer that {source} was trained with "
            f"({theirs.name}), so its ids would mean other things. Use that one."
        )


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size={size} is smaller than the {tokenizer.vocab_size} ids of the tokenizer "
            f"{tokenizer.name}. Set it to 0, which takes the tokenizer's."
        )
    return config.override({"model.vocab_size": size})
