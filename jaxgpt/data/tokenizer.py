"""From a name, a folder or a file to a tokenizer."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

import tokenizers

from jaxgpt.config import DataConfig
from jaxgpt.data.tokenizer_types import (
    DESCRIPTION_FILE,
    DESCRIPTION_FORMAT,
    END_OF_TEXT,
    ByteTokenizer,
    HuggingFaceTokenizer,
    NullTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    byte_level_bpe,
)
from jaxgpt.errors import UserError
from jaxgpt.hub import HubError, find_on_hub
from jaxgpt.json_files import check_format, read_stored_object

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
    "auto": ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"),
    "gpt2_bpe": ("vocab.json",),
    "sentencepiece": ("tokenizer.model", "spiece.model"),
    "wordpiece_lower": ("vocab.txt",),
    "wordpiece_cased": ("vocab.txt",),
}
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

Find = Callable[[str], Path | None]
"""Gives a tokenizer's file by its name, if it has one."""


def configured_tokenizer(data: DataConfig) -> Tokenizer:
    return load_tokenizer(data.tokenizer, data.tokenizer_type, data.merge_file)


def load_tokenizer(
    name: str | Path, kind: str = "auto", merge_file: str | None = None, parse_special: bool = False
) -> Tokenizer:
    """`name` is `byte`, a hub name, a tokenizer file, a Hugging Face folder, or a folder that `save` wrote."""
    name, path = str(name), Path(name).expanduser()
    kind = "auto" if kind == "huggingface" else kind
    if name == "byte" and kind == "auto" and not merge_file:
        return ByteTokenizer(parse_special)
    for folder in (path, path / "tokenizer"):  # the second is a workdir's
        if (folder / DESCRIPTION_FILE).is_file():
            return _reopen(folder, parse_special)
    if kind == "null":
        if not re.fullmatch(r"[1-9][0-9]{0,8}", name):
            raise UserError(f"The null tokenizer takes its number of ids as the tokenizer, such as 1000, not {name!r}.")
        return NullTokenizer(int(name))
    if kind not in _FILES:
        raise UserError(f"There is no tokenizer type {kind!r}. The types are {', '.join(_FILES)}, huggingface, null.")
    file, find = _locate(name, _FILES[kind])
    try:
        return _open(name, file, find, kind, merge_file, parse_special)
    except (UserError, OSError):
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(
            f"{file} could not be read as a tokenizer of type {kind} ({error}). Give a tokenizer.json, a SentencePiece "
            "model, a vocab.json with its merges, or a WordPiece vocab.txt, and the type that goes with it."
        ) from error


def _reopen(folder: Path, parse_special: bool) -> Tokenizer:
    description = read_stored_object(folder / DESCRIPTION_FILE)
    check_format(description, DESCRIPTION_FORMAT, folder / DESCRIPTION_FILE, ("format", "kind", "name", "eod"))
    kind, name = description["kind"], description["name"]
    if kind in ("byte", "null"):
        return ByteTokenizer(parse_special) if kind == "byte" else NullTokenizer(int(name))
    file = folder / ("tokenizer.model" if kind == "sentencepiece" else "tokenizer.json")
    try:
        if kind == "sentencepiece":
            return SentencePieceTokenizer(name, file.read_bytes(), parse_special)
        return HuggingFaceTokenizer(name, tokenizers.Tokenizer.from_file(str(file)), description["eod"], parse_special)
    except Exception as error:
        raise UserError(f"{file} is damaged ({error}). Restore it, or name the tokenizer {name!r} itself.") from error


def _locate(name: str, candidates: tuple[str, ...]) -> tuple[Path, Find]:
    path = Path(name).expanduser()
    folder = path if path.is_dir() else path.parent

    def on_disk(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    if path.is_file():
        return path, on_disk
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix not in (".json", ".model", ".txt")
    if not path.is_dir() and (name == "byte" or not is_hub_name):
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
            f"Hugging Face hub ({error}). Check the name and the network, or give a local folder."
        ) from error


def _open(name: str, file: Path, find: Find, kind: str, merge_file: str | None, parse_special: bool) -> Tokenizer:
    if kind == "auto":
        kind = _guess_kind(file, find)
    if merge_file and kind != "gpt2_bpe":
        raise UserError(f"A merge file goes with a vocab.json, and {file} is not one. Leave {merge_file} out.")
    if kind == "sentencepiece":
        return SentencePieceTokenizer(name, file.read_bytes(), parse_special)
    if kind == "gpt2_bpe":
        backend = byte_level_bpe(read_stored_object(file), _read_merges(file, find, merge_file))
    elif kind.startswith("wordpiece"):
        backend = _wordpiece(file, lowercase=kind == "wordpiece_lower")
    else:
        backend = tokenizers.Tokenizer.from_str(_read_text(file))
    # A file under another name may lie among the settings of some other model.
    eod = _end_of_document(backend, find if file.name in _FILES["auto"] else lambda _: None)
    return HuggingFaceTokenizer(name, backend, eod, parse_special)


def _guess_kind(file: Path, find: Find) -> str:
    if file.suffix.lower() == ".json":
        return "huggingface" if isinstance(read_stored_object(file).get("model"), dict) else "gpt2_bpe"
    if file.suffix.lower() != ".txt":
        return "sentencepiece"
    settings = find("tokenizer_config.json")
    lowercase = read_stored_object(settings).get("do_lower_case") if settings else None
    if lowercase is None:
        raise UserError(
            f"{file} looks like a WordPiece vocabulary, which doesn't say whether text is lower-cased. "
            "Set the tokenizer type to wordpiece_lower or wordpiece_cased."
        )
    return "wordpiece_lower" if lowercase else "wordpiece_cased"


def _read_text(file: Path) -> str:
    content = file.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if utf16 else "utf-8-sig")


def _read_lines(file: Path) -> list[str]:
    return re.split(r"\r\n|\r|\n", _read_text(file).rstrip("\r\n"))  # splitlines would also cut at U+2028, a token


def _read_merges(vocabulary: Path, find: Find, merge_file: str | None) -> list[tuple[str, str]]:
    file = Path(merge_file).expanduser() if merge_file else find("merges.txt")
    if file is None or not file.is_file():
        missing = f"there is no {merge_file}" if merge_file else "there is no merges.txt beside it"
        raise UserError(f"{vocabulary} needs its merges, and {missing}. Set --merge-file, or data.merge_file.")
    merges = []
    for number, line in enumerate(_read_lines(file), 1):
        if not (pair := line.split()) or line.startswith("#version"):
            continue
        if len(pair) != 2:
            raise UserError(f"{file}, line {number}: a merge is two tokens, not {line[:60]!r}. Is this the merge file?")
        merges.append((pair[0], pair[1]))
    return merges


def _wordpiece(file: Path, lowercase: bool) -> tokenizers.Tokenizer:
    vocabulary = {line.strip(" \t"): token for token, line in enumerate(_read_lines(file))}
    if "[UNK]" not in vocabulary:
        raise UserError(f"{file} is not a WordPiece vocabulary: it has no [UNK] line.")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.add_special_tokens([word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in vocabulary])
    return backend


def _end_of_document(backend: tokenizers.Tokenizer, find: Find) -> int | None:
    settings = find("tokenizer_config.json")
    stated = read_stored_object(settings).get("eos_token") if settings else None
    if isinstance(stated, dict):
        stated = stated.get("content")
    for spelling in (stated, *_USUAL_END_TOKENS):
        if isinstance(spelling, str) and (token := backend.token_to_id(spelling)) is not None:
            return token
    return None
