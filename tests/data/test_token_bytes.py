import pytest

from jaxgpt.data.token_bytes import token_bytes
from jaxgpt.data.tokenizer import load_tokenizer


@pytest.mark.parametrize(
    ("name", "kind", "text", "first_space"),
    [
        ("byte", "auto", "caf\u00e9 \U0001f600\n\tthe object", 0),
        ("bpe.json", "auto", "caf\u00e9 \U0001f600\n\tthe object", 0),
        ("llama", "auto", "the cat sat on a caf\u00e9 \U0001f600", 1),
        ("pieces.model", "auto", "the object is a class", 1),
        ("unigram.json", "auto", "the object is a class", 1),
        ("vocab.txt", "wordpiece_cased", "the objects are subclassable", 1),
    ],
)
def test_a_texts_tokens_have_its_bytes(tokenizer_files, sentencepiece_model, tmp_path, name, kind, text, first_space):
    (tmp_path / "llama.model").write_bytes(sentencepiece_model("bpe"))
    path = {"byte": "byte", "llama": tmp_path / "llama.model"}.get(name, tokenizer_files / name)
    tokenizer = load_tokenizer(path, kind)
    ids = tokenizer.encode(text) + [tokenizer.eod] * (tokenizer.eod is not None)
    assert token_bytes(tokenizer)[ids].sum() == len(text.encode()) + first_space


def test_bare_ids_have_no_bytes():
    assert token_bytes(load_tokenizer("9", "null")) is None
