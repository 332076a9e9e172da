"""Which tokenizer a start uses: the config's, a model's or a checkpoint's. Each comes with a config that fits it."""

import contextlib
import itertools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgpt.checkpoint.format import SavedCheckpoint
from jaxgpt.config import Config, DataConfig
from jaxgpt.data.chat.template import for_training
from jaxgpt.data.document_ends import start_tokens_in
from jaxgpt.data.indexed import IndexedDataset
from jaxgpt.data.paths import parse_paths
from jaxgpt.data.record import read_record
from jaxgpt.data.sources import indexed_prefixes
from jaxgpt.data.tokenizer import Tokenizer, configured_tokenizer, load_tokenizer
from jaxgpt.data.tokenizer_types import special_ids
from jaxgpt.errors import UserError
from jaxgpt.util.paths import expand_home

if TYPE_CHECKING:
    from jaxgpt.checkpoint.stored_model import StoredModel

logger = logging.getLogger(__name__)

_TOKENIZER_KEYS = ("data.tokenizer", "data.tokenizer_type", "data.merge_file")
_DATASETS_ASKED = 8  # the others are checked as they are opened


def from_config(config: Config) -> tuple[Config, Tokenizer]:
    given = configured_tokenizer(config.data)
    tokenizer = _with_start(config.data, given, _start_in_data(config.data, given) or ())
    if given.start_tokens and not tokenizer.start_tokens and config.data.prepend_bos is None:
        logger.info(
            "The tokenizer would begin a text with the start token %s, and this run trains without it. For one, set "
            "data.prepend_bos=true, and preprocess with --prepend-bos.",
            given.spell(given.start_tokens),
        )
    return _fitted(config, tokenizer, tokenizer.vocab_size), _with_template(config.data, tokenizer)


def from_model(config: Config, model: "StoredModel", name: str) -> tuple[Config, Tokenizer]:
    theirs = model.tokenizer_for_training()
    given = _same_tokenizer(config, theirs, name) if "data.tokenizer" in config.chosen else None
    # The data is read with the config's tokenizer, which must then be the model's in every detail.
    if given is None or _details(given, config.data) != _details(theirs, config.data):
        config = config.override(_tokenizer_settings(model.tokenizer_source))
    in_data = _start_in_data(config.data, theirs)
    config, tokenizer = _going_on(config, theirs, theirs.start_tokens if in_data is None else in_data, name)
    return config, _with_template(config.data, tokenizer)


def from_checkpoint(config: Config, saved: SavedCheckpoint) -> tuple[Config, Tokenizer]:
    if config.checkpoint.init_from and "data.tokenizer" not in config.chosen:
        config = config.override({key: saved.settings[key] for key in _TOKENIZER_KEYS})
    theirs = load_tokenizer(saved.tokenizer_folder)
    if any(config[key] != saved.settings[key] for key in _TOKENIZER_KEYS):
        _same_tokenizer(config, theirs, saved.path)
    config, tokenizer = _going_on(config, theirs, theirs.start_tokens, saved.path)
    return config, _with_template(for_data(config, saved).data, tokenizer)


def for_data(config: Config, saved: SavedCheckpoint) -> Config:
    """A checkpoint's tokenizer and chat template have travelled with it, and the originals may be out of reach."""
    settings, template = _tokenizer_settings(str(saved.tokenizer_folder)), config.data.chat_template
    is_saved = template and saved.settings.get("data.chat") and template == saved.settings.get("data.chat_template")
    if is_saved and not expand_home(str(template)).is_file():  # a file is read again, so that an edit is noticed
        settings["data.chat_template"] = None
    return config.override(settings)


def _with_template(data: DataConfig, tokenizer: Tokenizer) -> Tokenizer:
    if not data.chat:
        return tokenizer
    tokenizer, template = for_training(data, tokenizer)
    start, prompt = tokenizer.start_tokens, template.prompt([{"role": "user", "content": "Hi"}], {})
    if tuple(prompt[: len(start)]) != start:
        logger.warning(
            "This model's documents begin with %s, and its conversations won't: the chat template of %s leaves it out.",
            *(tokenizer.spell(start), template.name),
        )
    elif data.prepend_bos is False and (bos := tokenizer.bos_tokens) and tuple(prompt[: len(bos)]) == bos:
        logger.warning(
            "Despite data.prepend_bos=false, conversations begin with %s: the chat template of %s writes it.",
            *(tokenizer.spell(bos), template.name),
        )
    return tokenizer


def _tokenizer_settings(source: str) -> dict[str, Any]:
    return dict(zip(_TOKENIZER_KEYS, (source, "auto", None), strict=True))


def _details(tokenizer: Tokenizer, data: DataConfig) -> tuple[object, ...]:
    return tokenizer.fingerprint, tokenizer.eod, tokenizer.bos_tokens, tokenizer.settings if data.chat else None


def _same_tokenizer(config: Config, theirs: Tokenizer, source: str | Path) -> Tokenizer:
    if not (given := configured_tokenizer(config.data)).serves_for(theirs):
        raise UserError(
            f"data.tokenizer={config.data.tokenizer} is not the tokenizer that {source} was trained with "
            f"({theirs.name}), so its ids would mean other things. Use that one."
        )
    return given


def _going_on(
    config: Config, theirs: Tokenizer, start: tuple[int, ...], source: str | Path
) -> tuple[Config, Tokenizer]:
    """From a trained model's tokenizer. Documents begin with `start`, unless the config says otherwise."""
    tokenizer = _with_start(config.data, theirs.ending_with(config.data.eod_id), start)
    if tokenizer.eod != theirs.eod:
        logger.info("Documents now end with the id %s. In %s they ended with %s.", tokenizer.eod, source, theirs.eod)
    if tokenizer.start_tokens != theirs.start_tokens:
        has_start, is_asked = bool(tokenizer.start_tokens), config.data.prepend_bos is not None
        logger.warning(
            "%s was trained %s the start token %s, and this run trains %s it, as %s. Its prompts and its export will "
            "follow this run.%s",
            source,
            "without" if has_start else "with",
            theirs.spell(tokenizer.start_tokens or theirs.start_tokens),
            "with" if has_start else "without",
            "data.prepend_bos says" if is_asked else "its data is",
            "" if is_asked or has_start else " To keep the start token, preprocess with --prepend-bos.",
        )
    return _fitted(config, tokenizer, _ids_in_data(tokenizer, config.model.vocab_size)), tokenizer


def _with_start(data: DataConfig, tokenizer: Tokenizer, otherwise: tuple[int, ...]) -> Tokenizer:
    if data.prepend_bos is False:
        return tokenizer.starting_with(())
    tokenizer = tokenizer.starting_with(otherwise)
    return tokenizer.with_bos("data.prepend_bos") if data.prepend_bos else tokenizer


def _start_in_data(data: DataConfig, tokenizer: Tokenizer) -> tuple[int, ...] | None:
    """What the documents of the indexed training data begin with. None if there is none, or it does not agree."""
    found = set()
    with contextlib.suppress(UserError):  # reported when the data is opened
        names, _ = parse_paths(data.train_path or data.path or "builtin:mock", "data.path")
        for prefix in itertools.islice(itertools.chain.from_iterable(map(indexed_prefixes, names)), _DATASETS_ASKED):
            dataset = IndexedDataset(prefix)
            found.add(start_tokens_in(dataset, read_record(dataset), tokenizer))
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def _ids_in_data(tokenizer: Tokenizer, rows: int) -> int:
    """A model may lack rows for special tokens, such as padding, that were added to its tokenizer later."""
    if tokenizer.kind != "huggingface" or not 0 < rows < tokenizer.vocab_size:
        return tokenizer.vocab_size
    never_in_text = special_ids(tokenizer.backend) - {tokenizer.eod, *tokenizer.start_tokens}
    return rows if never_in_text.issuperset(range(rows, tokenizer.vocab_size)) else tokenizer.vocab_size


def _fitted(config: Config, tokenizer: Tokenizer, least_size: int) -> Config:
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < least_size:
        raise UserError(
            f"model.vocab_size={size} is smaller than the {tokenizer.vocab_size} ids of the tokenizer "
            f"{tokenizer.name}. Set it to 0, which takes the tokenizer's."
        )
    if config.data.reset_attention_mask and tokenizer.eod in tokenizer.start_tokens:
        logger.warning(
            "The start token is also the end-of-document token, so data.reset_attention_mask hides it from the text "
            "that follows. Preprocess without --prepend-bos: the end token already stands between documents."
        )
    return config.override({"model.vocab_size": size} | ({"data.prepend_bos": True} if tokenizer.start_tokens else {}))
