import json
import shutil

import pytest
import sentencepiece
import tokenizers

from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.errors import UserError
from tests.data.support import TEXTS

KINDS = [
    ("bpe.json", "auto"),
    ("vocab.json", "gpt2_bpe"),
    ("unigram.json", "huggingface"),
    ("pieces.model", "sentencepiece"),
    ("vocab.txt", "wordpiece_lower"),
    ("vocab.txt", "wordpiece_cased"),
]


def test_a_closed_vocabulary_serves_the_text_that_it_covers(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"up": 0, "down": 1}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.fingerprint and tokenizer.encode("down up") == [1, 0]
    with pytest.raises(UserError, match="token for unknown words"):
        tokenizer.encode("sideways")


def test_bytes():
    tokenizer = load_tokenizer("byte")
    assert (tokenizer.vocab_size, tokenizer.eod) == (257, 256)
    for text in TEXTS:
        assert tokenizer.encode(text) == list(text.encode())
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode([97, 256, 0xC3, 9999]) == "a<|endoftext|>\ufffd"


def test_the_byte_tokenizer_survives_as_a_hugging_face_file(tmp_path):
    tokenizer = load_tokenizer("byte")
    tokenizer.backend.save(str(tmp_path / "tokenizer.json"))
    again, text = load_tokenizer(tmp_path), "".join(map(chr, range(0x900))) + "\U0001f600"
    assert again.encode(text) == list(text.encode())
    assert (again.fingerprint, again.eod) == (tokenizer.fingerprint, 256)


def test_null():
    tokenizer = load_tokenizer("100", "null")
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.encode(" 5 0\n99")) == (101, 100, [5, 0, 99])
    for text in ("101", "-1", "1.5", "five"):
        with pytest.raises(UserError, match="from 0 to 100"):
            tokenizer.encode(text)


def test_each_type_gives_its_librarys_ids(tokenizer_files, prose):
    text, folder = prose[:2000] + " Naïve CAFÉ", tokenizer_files
    bpe = tokenizers.Tokenizer.from_file(str(folder / "bpe.json")).encode(text).ids
    expected = [
        bpe,
        bpe,
        tokenizers.Tokenizer.from_file(str(folder / "unigram.json")).encode(text).ids,
        sentencepiece.SentencePieceProcessor(str(folder / "pieces.model")).encode(text),
        *(
            tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=lower).encode(text).ids[1:-1]
            for lower in (True, False)
        ),
    ]
    loaded = [load_tokenizer(folder / file, kind) for file, kind in KINDS]
    assert [tokenizer.encode(text) for tokenizer in loaded] == expected
    fingerprints = [tokenizer.fingerprint for tokenizer in loaded]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 5


@pytest.mark.parametrize(("name", "kind"), [*KINDS, ("byte", "auto"), ("50", "null")])
def test_a_saved_tokenizer_is_the_same(tokenizer_files, tmp_path, name, kind):
    tokenizer = load_tokenizer(tokenizer_files / name if "." in name else name, kind)
    tokenizer.save(tmp_path / "tokenizer")
    for again in (load_tokenizer(tmp_path / "tokenizer"), load_tokenizer(tmp_path, kind)):
        assert (again.fingerprint, again.vocab_size) == (tokenizer.fingerprint, tokenizer.vocab_size)
        assert again.eod == tokenizer.eod is not None
        assert again.decode(again.encode("12 34")) == tokenizer.decode(tokenizer.encode("12 34"))


@pytest.mark.parametrize(
    ("name", "kind", "spelling"),
    [
        ("byte", "auto", "<|endoftext|>"),
        ("bpe.json", "auto", "<|endoftext|>"),
        ("unigram.json", "auto", "</s>"),
        ("pieces.model", "auto", "</s>"),
        ("vocab.txt", "wordpiece_cased", "[SEP]"),
    ],
)
def test_a_special_tokens_spelling_is_text_unless_asked(tokenizer_files, name, kind, spelling):
    name, text = tokenizer_files / name if "." in name else name, f"one {spelling} two"
    plain, parsing = load_tokenizer(name, kind), load_tokenizer(name, kind, parse_special=True)
    assert plain.eod not in plain.encode(text)
    assert parsing.encode(text).count(parsing.eod) == 1


def test_saved_truncation_padding_and_start_tokens_are_not_applied(tokenizer_files, tmp_path, prose):
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_files / "bpe.json"))
    expected = [backend.encode(text).ids for text in (prose[:500], "a")]
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.model.dropout = 0.5
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_tokens(["<|im_end|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_batch([prose[:500], "a"]) == expected
    assert tokenizer.eod == tokenizer.vocab_size - 1 == backend.token_to_id("<|im_end|>")
    assert tokenizer.eod not in tokenizer.encode("<|im_end|>")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_vocabularies_saved_on_windows(tokenizer_files, tmp_path, encoding):
    for name in ("vocab.json", "merges.txt", "vocab.txt", "bpe.json"):
        (tmp_path / name).write_text((tokenizer_files / name).read_text("utf-8") + "\n", encoding, newline="\r\n")
    for name, kind in (("vocab.json", "auto"), ("vocab.txt", "wordpiece_cased"), ("bpe.json", "auto")):
        saved, clean = (load_tokenizer(folder / name, kind) for folder in (tmp_path, tokenizer_files))
        assert saved.fingerprint == clean.fingerprint
        assert saved.files() == clean.files()


def test_mistakes_are_named(tokenizer_files, tmp_path):
    shutil.copy(tokenizer_files / "vocab.json", tmp_path)
    (tmp_path / "junk.model").write_text("junk")
    (tmp_path / "empty").mkdir()
    (tmp_path / "none.txt").touch()
    (tmp_path / "texts.json").write_text('{"a": "0"}')
    load_tokenizer("byte").save(tmp_path / "newer")
    (tmp_path / "newer/jaxgpt_tokenizer.json").write_text('{"format": 3}')
    for arguments, message in [
        ([tmp_path / "absent.json"], "no tokenizer file"),
        ([tmp_path / "empty"], "holds no tokenizer"),
        ([tmp_path / "vocab.json"], "no merges.txt"),
        ([tmp_path / "vocab.json", "auto", str(tmp_path / "junk.model")], "line 1: a merge"),
        ([tmp_path / "vocab.json", "auto", str(tmp_path / "none.txt")], "none.txt is empty"),
        ([tmp_path / "texts.json"], "'a' has '0' where its id"),
        (["1000000000", "null"], "from 1 to 999,999,999"),
        ([tmp_path / "junk.model"], "could not be read"),
        ([tokenizer_files / "vocab.txt"], "wordpiece_lower or wordpiece_cased"),
        ([tokenizer_files / "bpe.json", "auto", "merges.txt"], "goes with a vocab.json"),
        (["byte", "null"], "number of ids"),
        ([tmp_path / "newer"], "format 3.*Upgrade"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(*arguments)
