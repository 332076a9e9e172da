"""From a name, a folder or a file to a tokenizer."""

import re
from pathlib import Path
from typing import Any

import tokenizers

from jaxgpt.config import DataConfig
from jaxgpt.data.hub import HubError, find_on_hub, is_hub_name
from jaxgpt.data.streams import encoding_of
from jaxgpt.data.tokenizer_classes import as_transformers_reads, class_name
from jaxgpt.data.tokenizer_settings import Find, Settings, read_optional, read_settings
from jaxgpt.data.tokenizer_types import (
    DESCRIPTION_FILE,
    DESCRIPTION_FORMAT,
    ByteTokenizer,
    HuggingFaceTokenizer,
    NullTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    byte_level_bpe,
)
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import check_format, read_stored_object
from jaxgpt.util.paths import expand_home

__all__ = ["MEGATRON_TYPES", "Tokenizer", "configured_tokenizer", "load_tokenizer"]

MEGATRON_TYPES = {
    "GPT2BPETokenizer": "gpt2_bpe",
    "SentencePieceTokenizer": "sentencepiece",
    "GPTSentencePieceTokenizer": "sentencepiece",
    "Llama2Tokenizer": "sentencepiece",
    "BertWordPieceLowerCase": "wordpiece_lower",
    "BertWordPieceCase": "wordpiece_cased",
    "HuggingFaceTokenizer": "huggingface",
    "NullTokenizer": "null",
}

# The files that stand for each kind in a folder or on the hub, the preferred one first.
_FILES = {
    "auto": ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt"),
    "gpt2_bpe": ("vocab.json",),
    "sentencepiece": ("tokenizer.model", "spiece.model"),
    "wordpiece_lower": ("vocab.txt",),
    "wordpiece_cased": ("vocab.txt",),
}
_MOST_NULL_IDS = 999_999_999


def configured_tokenizer(data: DataConfig) -> Tokenizer:
    return load_tokenizer(data.tokenizer, data.tokenizer_type, data.merge_file, eod=data.eod_id)


def load_tokenizer(
    name: str | Path,
    kind: str = "auto",
    merge_file: str | None = None,
    parse_special: bool = False,
    eod: int | None = None,
) -> Tokenizer:
    """`name` is `byte`, a hub name, a tokenizer file, a Hugging Face folder, or a folder that `save` wrote.

    `eod` takes the place of the tokenizer's own end-of-document id.
    """
    name, path = str(name), expand_home(name)
    kind = "auto" if kind == "huggingface" else kind
    if name == "byte" and kind == "auto" and not merge_file:
        return ByteTokenizer(parse_special).ending_with(eod)
    for folder in (path, path / "tokenizer"):  # the second is a workdir's
        if (folder / DESCRIPTION_FILE).is_file():
            return _reopen(folder, parse_special).ending_with(eod)
    if kind == "null":
        return _null(name, eod)
    if kind not in _FILES:
        raise UserError(f"There is no tokenizer type {kind!r}. The types are {', '.join(_FILES)}, huggingface, null.")
    file, find = _locate(name, _FILES[kind])
    try:
        return _open(name, file, find, kind, merge_file, parse_special).ending_with(eod)
    except (UserError, OSError):
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(
            f"{file} could not be read as a tokenizer of type {kind} ({error}). Give a tokenizer.json, a SentencePiece "
            "model, a vocab.json with its merges, or a WordPiece vocab.txt, and the type that goes with it."
        ) from error


def _null(name: str, eod: int | None) -> Tokenizer:
    if not re.fullmatch(r"[1-9][0-9]{0,18}", name) or int(name) > _MOST_NULL_IDS:
        raise UserError(
            f"The null tokenizer takes its number of ids as the tokenizer, from 1 to {_MOST_NULL_IDS:,}, "
            f"not {name[:40]!r}."
        )
    if eod is not None and not 0 <= eod <= _MOST_NULL_IDS:
        raise UserError(f"The null tokenizer's end-of-document id must be from 0 to {_MOST_NULL_IDS:,}, not {eod}.")
    return NullTokenizer(int(name), None if eod is None else max(int(name), eod + 1)).ending_with(eod)


def _reopen(folder: Path, parse_special: bool) -> Tokenizer:
    description = read_stored_object(folder / DESCRIPTION_FILE)
    check_format(description, DESCRIPTION_FORMAT, folder / DESCRIPTION_FILE, ("format", "kind", "name", "eod"))
    kind, name = description["kind"], description["name"]
    file = folder / {"sentencepiece": "tokenizer.model", "huggingface": "tokenizer.json"}.get(kind, DESCRIPTION_FILE)
    try:
        return _as_described(_saved(file, description, parse_special), description)
    except Exception as error:
        raise UserError(f"{file} is damaged ({error}). Restore it, or name the tokenizer {name!r} itself.") from error


def _saved(file: Path, description: dict[str, Any], parse_special: bool) -> Tokenizer:
    kind, name = description["kind"], description["name"]
    if kind == "byte":
        return ByteTokenizer(parse_special)
    if kind == "null":
        return NullTokenizer(int(name), description.get("vocab_size"))
    if kind == "sentencepiece":
        return SentencePieceTokenizer(name, file.read_bytes(), parse_special)
    own_eod = description.get("own_eod", description["eod"])
    return HuggingFaceTokenizer(name, tokenizers.Tokenizer.from_str(file.read_text("utf-8")), own_eod, parse_special)


def _as_described(tokenizer: Tokenizer, description: dict[str, Any]) -> Tokenizer:
    if "settings" not in description:  # version 0.1.0 saved none, and never wrote a start token
        tokenizer.is_from_first_release = True
        return (Settings().describe(tokenizer) if tokenizer.kind == "huggingface" else tokenizer).starting_with(())
    tokenizer.settings, tokenizer.bos_tokens = description["settings"], tuple(description["bos_tokens"])
    tokenizer.is_from_first_release = description["is_from_first_release"]
    tokenizer.main_file = lambda: description["main_file"]
    tokenizer = tokenizer.starting_with(description["start_tokens"]).ending_with(description["eod"])
    return tokenizer.stopping_at(description["stop_tokens"])


def _locate(name: str, candidates: tuple[str, ...]) -> tuple[Path, Find]:
    path = expand_home(name)
    folder = path if path.is_dir() else path.parent

    def on_disk(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    if path.is_file():
        return path, on_disk
    may_be_on_hub = is_hub_name(name) and path.suffix not in (".json", ".model", ".txt")
    if not path.is_dir() and (name == "byte" or not may_be_on_hub):
        raise UserError(f"There is no tokenizer file or folder {name!r}. Give its path, a hub name, or `byte` alone.")
    find = on_disk if path.is_dir() else lambda file: _from_hub(name, file)
    for candidate in candidates:
        if file := find(candidate):
            return file, find
    place = name if path.is_dir() else f"{name!r} is not a file or folder here, and on the Hugging Face hub it"
    raise UserError(f"{place} holds no tokenizer: none of {', '.join(candidates)}. Check the name and the type.")


def _from_hub(name: str, file: str) -> Path | None:
    try:
        return find_on_hub(name, file)
    except HubError as error:
        raise UserError(
            f"The tokenizer {name!r} is not a file or folder here, and its {file} could not be fetched from the "
            f"Hugging Face hub ({error})."
        ) from error


def _open(name: str, file: Path, find: Find, kind: str, merge_file: str | None, parse_special: bool) -> Tokenizer:
    """A folder is read as AutoTokenizer reads it. A file that is named, by its path or its type, gives its own ids."""
    is_folder = kind == "auto" and not expand_home(name).is_file()
    # A file under another name may lie among the settings of some other model.
    settings = read_settings(find, name) if file.name in _FILES["auto"] else Settings()
    their_class = class_name(settings, find) if is_folder else None
    if kind == "auto":
        kind = _guess_kind(file, find, their_class)
    if merge_file and kind != "gpt2_bpe":
        raise UserError(f"A merge file goes with a vocab.json, and {file} is not one. Leave {merge_file} out.")
    tokenizer_json = None
    if kind == "sentencepiece":
        plain = settings.describe(SentencePieceTokenizer(name, file.read_bytes(), parse_special))
    else:
        backend = _backend(file, find, kind, merge_file, settings)
        tokenizer_json = backend.to_str() if is_folder and kind == "huggingface" else None
        settings = settings.with_padding_of(backend)
        plain = settings.tokenizer(name, backend, parse_special)
    if not is_folder or not (their_class or settings.options or settings.added):
        return plain
    tokenizer = as_transformers_reads(plain, tokenizer_json, settings, their_class)
    tokenizer.main_file = lambda: (plain.vocabulary_fingerprint, plain.fingerprint)
    return tokenizer


def _guess_kind(file: Path, find: Find, their_class: str | None) -> str:
    if file.suffix.lower() == ".json":
        return "huggingface" if isinstance(read_stored_object(file).get("model"), dict) else "gpt2_bpe"
    if file.suffix.lower() != ".txt":
        return "sentencepiece"
    lowercase = read_optional(find, "tokenizer_config.json").get("do_lower_case", True if their_class else None)
    if lowercase is None:
        raise UserError(
            f"{file} looks like a WordPiece vocabulary, which doesn't say whether text is lower-cased. "
            "Set the tokenizer type to wordpiece_lower or wordpiece_cased."
        )
    return "wordpiece_lower" if lowercase else "wordpiece_cased"


def _backend(file: Path, find: Find, kind: str, merge_file: str | None, settings: Settings) -> tokenizers.Tokenizer:
    if kind == "gpt2_bpe":
        return byte_level_bpe(_read_vocabulary(file), _read_merges(file, find, merge_file))
    if kind == "huggingface":
        return tokenizers.Tokenizer.from_str(_read_text(file))
    return _wordpiece(file, kind == "wordpiece_lower", str(settings.named.get("unk_token") or "[UNK]"))


def _read_text(file: Path) -> str:
    content = file.read_bytes()
    return content.decode(encoding_of(content))


def _read_lines(file: Path) -> list[str]:
    return re.split(r"\r\n|\r|\n", _read_text(file).rstrip("\r\n"))  # splitlines would also cut at U+2028, a token


def _read_vocabulary(file: Path) -> dict[str, int]:
    vocabulary = read_stored_object(file)
    for spelling, token in vocabulary.items():
        if not isinstance(token, int) or token < 0:
            raise UserError(
                f"{file} is no tokenizer.json, and no vocab.json either: {spelling[:40]!r} has {str(token)[:40]!r} "
                "where its id, a whole number, would be. Check the path."
            )
    return vocabulary


def _read_merges(vocabulary: Path, find: Find, merge_file: str | None) -> list[tuple[str, str]]:
    file = expand_home(merge_file) if merge_file else find("merges.txt")
    if file is None or not file.is_file():
        missing = f"there is no {merge_file}" if merge_file else "there is no merges.txt beside it"
        raise UserError(f"{vocabulary} needs its merges, and {missing}. Set --merge-file, or data.merge_file.")
    if not file.stat().st_size:
        raise UserError(f"{file} is empty. Copy it again; if there are no merges, write the line `#version: 0.2`.")
    merges = []
    for number, line in enumerate(_read_lines(file), 1):
        if not (pair := line.split()) or line.startswith("#version"):
            continue
        if len(pair) != 2:
            raise UserError(f"{file}, line {number}: a merge is two tokens, not {line[:60]!r}. Is this the merge file?")
        merges.append((pair[0], pair[1]))
    return merges


def _wordpiece(file: Path, lowercase: bool, unknown: str) -> tokenizers.Tokenizer:
    vocabulary = {line.strip(" \t"): token for token, line in enumerate(_read_lines(file))}
    unknown = "[UNK]" if "[UNK]" in vocabulary else unknown
    if unknown not in vocabulary:
        raise UserError(f"{file} is not a WordPiece vocabulary: it has no {unknown} line.")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.add_special_tokens([word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in vocabulary])
    return backend
