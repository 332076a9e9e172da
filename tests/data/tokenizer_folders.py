"""Small tokenizers in the layouts that transformers 4 and 5 save, and text that tells them apart."""

import functools
import io
import json
import pydoc_data.topics
import shutil

import sentencepiece
import tokenizers

AWKWARD = [
    "Hello, World! It's a naïve café of 1984.",
    " leading",
    " ",
    "  two  spaces\tand\n\nlines    end ",
    "日本語 русский \U0001f600 \ufb01 e\u0301 \u2460",
    "<s> a<s>b </s> c<unk>",
    "x<|endoftext|> y [CLS] a [SEP]b",
    "a newword NEWWORD  <strip>  b<tool> c[MYPAD]<|im_end|>d",
    "foo <sep>x<sep> a<ctl> b <0x41>",
    "",
]
_LIKE_LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
_SYMBOLS = {"user_defined_symbols": ["<sep>", "<sep>x", "▁▁▁▁", "foo", "\n", "\u2460"], "control_symbols": ["<ctl>"]}
PIECES = {
    "llama": {"model_type": "bpe", **_LIKE_LLAMA},
    "bpe with symbols": {"model_type": "bpe", "byte_fallback": True, **_SYMBOLS},
    "bpe with no first space": {"model_type": "bpe", "add_dummy_prefix": False, **_LIKE_LLAMA, **_SYMBOLS},
    "bpe with a last space": {"model_type": "bpe", "treat_whitespace_as_suffix": True},
    "unigram": {"model_type": "unigram", "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    "unigram with symbols": {"model_type": "unigram", "byte_fallback": True, **_SYMBOLS},
    "characters": {"model_type": "char"},
}
ROLES = {"pad_token": "[MYPAD]", "eos_token": "<|im_end|>", "additional_special_tokens": ["<tool>"]}
_ADDED = [("newword", False), ("<strip>", False), ("[MYPAD]", True), ("<|im_end|>", True), ("<tool>", True)]


def train_pieces(lines, **options):
    model, quiet = io.BytesIO(), {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **quiet, **options)
    return model.getvalue()


@functools.cache
def pieces(kind):
    lines = "\n".join(pydoc_data.topics.topics.values())[:15_000].splitlines()
    return train_pieces(lines, vocab_size=450, **PIECES[kind])


def write_vocabulary(folder, tokenizer_files, vocabulary):
    """`vocabulary` is a file of the `tokenizer_files` fixture or a key of PIECES. Gives the number of its ids."""
    folder.mkdir(parents=True, exist_ok=True)
    if vocabulary in PIECES:
        (folder / ("spiece.model" if vocabulary == "unigram" else "tokenizer.model")).write_bytes(pieces(vocabulary))
        return sentencepiece.SentencePieceProcessor(model_proto=pieces(vocabulary)).get_piece_size()
    shutil.copy(tokenizer_files / vocabulary, folder / vocabulary.replace("bpe", "tokenizer"))
    if vocabulary == "vocab.json":
        shutil.copy(tokenizer_files / "merges.txt", folder)
    if vocabulary == "vocab.txt":
        return (folder / vocabulary).read_bytes().count(b"\n")
    return tokenizers.Tokenizer.from_file(str(tokenizer_files / "bpe.json")).get_vocab_size()


def write_settings(folder, size, layout, **options):
    """With five tokens added after the `size` of the vocabulary, and a chat template."""
    added = {
        size + number: {"content": content, "special": special, "normalized": not special}
        | dict.fromkeys(("lstrip", "rstrip"), content == "<strip>")
        for number, (content, special) in enumerate(_ADDED)
    }
    options |= {"model_max_length": 77, "padding_side": "left"}
    files = {"added_tokens.json": {token["content"]: number for number, token in added.items()}}
    if layout == "before 4.34":
        files |= {"special_tokens_map.json": ROLES, "tokenizer_config.json": options | {"chat_template": "{{ 1 }}"}}
    else:
        files |= {"tokenizer_config.json": options | ROLES | {"added_tokens_decoder": added}}
        (folder / "chat_template.jinja").write_text("{{ 1 }}")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def write_words(folder, adds_start=True):
    """Ids: <unk> 0, <s> 1, </s> 2, <pad> 3, <stop> 4, and the letters a to h from 5."""
    special = ["<unk>", "<s>", "</s>", "<pad>", "<stop>"]
    words = {word: token for token, word in enumerate([*special, *"abcdefgh"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    if adds_start:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ 1 }}", "model_max_length": 77}
    settings |= {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return write_files(folder, {name: content.encode() for name, content in files.items()})
