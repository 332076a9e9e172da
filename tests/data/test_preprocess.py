import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from jaxgpt.data import documents
from jaxgpt.data import preprocess as pipeline
from jaxgpt.data.tokenizer import load_tokenizer
from tests.data.support import TEXTS, documents_of, files_of, json_lines

OUT = "out_text_document"
CLEAN = json_lines(TEXTS).encode()
EXPECTED = [[*text.encode(), 256] for text in TEXTS]
SAVED = {
    "clean.jsonl": CLEAN,
    "mark.jsonl": codecs.BOM_UTF8 + CLEAN,
    "joined marks.jsonl": b"".join(codecs.BOM_UTF8 + line + b"\n" for line in CLEAN.splitlines()),
    "crlf.jsonl": json_lines(TEXTS, "\r\n").encode(),
    "cr.jsonl": json_lines(TEXTS, "\r").encode(),
    "blank lines.ndjson": ("\n" + json_lines(TEXTS, "\n \t\n\n")).encode(),
    "no last newline.json": CLEAN.rstrip(),
    "escaped.jsonl": "\n".join(json.dumps({"meta": {"text": 1}, "text": text}) for text in TEXTS).encode(),
    "little.jsonl": codecs.BOM_UTF16_LE + json_lines(TEXTS, "\r\n").encode("utf-16-le"),
    "big.jsonl": codecs.BOM_UTF16_BE + json_lines(TEXTS).encode("utf-16-be"),
    "wide.jsonl": json_lines(TEXTS).encode("utf-32"),
    "données [1] d'été.JSONL": CLEAN,
    "members.Jsonl.GZ": gzip.compress(CLEAN[:30]) + gzip.compress(CLEAN[30:]),
    "utf16.jsonl.gz": gzip.compress(json_lines(TEXTS).encode("utf-16")),
    "frames.json.zst": zstandard.compress(CLEAN[:30]) + zstandard.compress(CLEAN[30:]),
    "unsaid gzip.jsonl": gzip.compress(CLEAN),
    "unpacked by a browser.jsonl.gz": CLEAN,
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
}
BAD_LINES = {
    "cut off": (b'{"text": "unfinish', "not valid JSON"),
    "missing key": (b'{"body": "a"}', "no key 'text'"),
    "null text": (b'{"text": null}', "is null"),
    "null line": (b"null", "holds null"),
    "number": (b'{"text": 5}', "is a number"),
    "array": (b'[{"text": "a"}]', "holds a list"),
    "two objects": (b'{"text": "a"}{"text": "b"}', "Extra data"),
    "key twice": (b'{"text": "a", "text": "b"}', "twice"),
    "latin-1": (b'{"text": "caf\xe9"}', "UTF-8"),
    "half a pair": (b'{"text": "\\ud83d"}', "surrogate"),
    "deep": (b"[" * 100_000, "nested too deeply"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(preprocess, name):
    Path(name).write_bytes(SAVED[name])
    preprocess("--input", name, "--append-eod")
    assert documents_of(OUT) == EXPECTED


@pytest.mark.smoke
def test_globs_parquet_and_standard_input_keep_their_order(preprocess, monkeypatch):
    Path("parts/deep").mkdir(parents=True)
    Path("parts/deep/b.jsonl").write_text(json_lines(TEXTS[1:2]), "utf-8")
    Path("parts/a.jsonl").write_text(json_lines(TEXTS[:1]), "utf-8")
    pyarrow.parquet.write_table(pyarrow.table({"id": [1], "text": TEXTS[2:3]}), "c.parquet")
    piped = io.BytesIO(gzip.compress(json_lines(TEXTS[3:]).encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    preprocess("--input", "parts/**/*.jsonl", "c.parquet", "-", "--append_eod")
    assert documents_of(OUT) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_one_unaltered_document(preprocess, encoding):
    text = "one\r\n\r\ntwo \u2028\x0c\rthree\ufeff é\n\n  "
    Path("a.txt").write_bytes(text.encode(encoding))
    preprocess("--input", "a.txt")
    assert documents_of(OUT) == [list(text.encode())]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("bpe.json", "auto"), ("unigram.json", "auto"), ("pieces.model", "auto"), ("vocab.txt", "wordpiece_lower")],
)
def test_a_long_document_in_pieces_has_the_tokens_of_the_whole(
    preprocess, monkeypatch, tokenizer_files, prose, name, kind
):
    monkeypatch.setattr(pipeline, "_PIECE_CHARACTERS", 700)
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 900)
    text = prose[:30_000] + "a" * 3000 + " " * 3000 + "日本語の文、そして e\u0301te\u0301。don't\r\n" * 200
    Path("a.txt").write_bytes(text.encode())
    Path("b.jsonl").write_text(json_lines([text]), "utf-8")
    tokenizer = load_tokenizer(tokenizer_files / name, kind)
    assert len(list(pipeline._pieces(documents.Document([text], "a"), tokenizer))) > 50
    preprocess("--input", "a.txt", "b.jsonl", "--tokenizer-type", kind, tokenizer=tokenizer_files / name)
    assert documents_of(OUT) == [tokenizer.encode(text)] * 2


def test_an_endless_word_is_cut_too_and_keeps_its_text(monkeypatch, tokenizer_files):
    monkeypatch.setattr(pipeline, "_PIECE_CHARACTERS", 700)
    monkeypatch.setattr(pipeline, "_LONGEST_WORD_CHARACTERS", 2000)
    tokenizer, text = load_tokenizer(tokenizer_files / "bpe.json"), "theinstance" * 2000
    pieces = list(pipeline._pieces(documents.Document([text], "a"), tokenizer))
    assert max(len(piece.text) for piece in pieces) < 4000
    assert (
        tokenizer.decode([i for piece in pieces for i in tokenizer.encode(piece.text)[piece.context_tokens :]]) == text
    )


def test_empty_documents_are_counted_and_workers_change_nothing(preprocess, monkeypatch, tokenizer_files, prose):
    monkeypatch.setattr(pipeline, "_BATCH_CHARACTERS", 200)
    texts = ["", *prose[:9000].split("\n"), ""]
    Path("a.jsonl").write_text(json_lines(texts), "utf-8")
    tokenizer, written = load_tokenizer(tokenizer_files / "bpe.json"), []
    for workers in (1, 4):
        result = preprocess("--input", "a.jsonl", "--append-eod", "--workers", workers, tokenizer=tokenizer.name)
        summary = result["datasets"][0]
        assert (summary["documents"], summary["empty_documents"]) == (len(texts), texts.count(""))
        written.append(files_of(OUT))
    assert texts.count("") > 2
    assert written[0] == written[1]
    assert documents_of(OUT) == [[*tokenizer.encode(text), tokenizer.eod] for text in texts if text]


@pytest.mark.parametrize("case", BAD_LINES)
def test_a_bad_line_is_named_or_skipped(preprocess, case):
    line, cause = BAD_LINES[case]
    Path("a.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    message = preprocess("--input", "a.jsonl", fails=True)
    assert "a.jsonl, line 3" in message
    assert cause in message
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]
    assert preprocess("--input", "a.jsonl", "--skip-bad-lines")["skipped_lines"] == 1
    assert documents_of(OUT) == [[97], [98]]


def test_a_failure_leaves_the_earlier_output(preprocess):
    Path("a.jsonl").write_bytes(CLEAN)
    Path("b.txt").write_bytes(b"fine\n" * 20_000 + b"caf\xe9\n")
    preprocess("--input", "a.jsonl", "--append-eod")
    assert "b.txt, line 20001" in preprocess("--input", "a.jsonl", "b.txt", fails=True)
    assert documents_of(OUT) == EXPECTED


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_line_past_the_limit(preprocess, monkeypatch, name):
    monkeypatch.setattr(documents, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 20)
    Path(name).write_text(json_lines(["a", "x" * 500, "b"]))
    assert f"{name}, line 2: it is longer than 100" in preprocess("--input", name, fails=True)
    assert preprocess("--input", name, "--skip-bad-lines")["skipped_lines"] == 1
    kept = ["a", "b"] if name == "a.jsonl" else [json_lines(["a", "b"])]
    assert documents_of(OUT) == [list(text.encode()) for text in kept]


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, bz2.compress, lzma.compress])
def test_a_cut_archive_is_never_taken_for_a_whole_one(preprocess, prose, compress):
    Path("a.txt.z").write_bytes(compress(prose.encode() * 4)[:-9])
    assert "a.txt.z is cut short" in preprocess("--input", "a.txt.z", "--skip-bad-lines", fails=True)


def test_other_mistakes_are_named(preprocess):
    Path("empty.jsonl").write_text(json_lines(["", ""]))
    Path("nothing.txt").touch()
    Path("unmarked.txt").write_bytes("some text".encode("utf-16-le"))
    Path("junk.parquet").write_text("junk")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", None]}), "a.parquet")
    for words, message in [
        (["empty.jsonl", "--append-eod"], "no tokens in empty.jsonl"),
        (["nothing.txt"], "no tokens in nothing.txt"),
        (["unmarked.txt"], "no byte-order mark"),
        (["absent*.jsonl"], "No file matches"),
        (["."], "is a folder"),
        (["junk.parquet"], "could not be read as Parquet"),
        (["a.parquet"], "a.parquet, row 2: 'text' is null"),
        (["a.parquet", "--json-keys", "body"], "no column 'body'"),
        (["nothing.txt", "--json-keys", "a", "b"], "has no keys"),
        (["a.parquet", "--workers", "0"], "at least 1"),
        (["a.parquet", "--split-sentences"], "BERT"),
        (["a.parquet", "--tokenizer-type", "GPT2Tokenizer"], "Did you mean GPT2BPETokenizer"),
    ]:
        assert message in preprocess("--input", *words, fails=True)
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    ("size", "ids", "dtype"), [(65_498, [65_497], np.uint16), (70_001, [65_535, 65_536, 70_000], np.int32)]
)
def test_large_ids_read_back(preprocess, size, ids, dtype):
    Path("a.jsonl").write_text(json_lines([" ".join(map(str, ids))]))
    flags = "--tokenizer-type", "NullTokenizer", "--vocab-size", size, "--append-eod"
    preprocess("--input", "a.jsonl", *flags, tokenizer=None)
    assert np.fromfile(f"{OUT}.bin", dtype).tolist() == documents_of(OUT)[0] == [*ids, size]
    Path("a.jsonl").write_text(json_lines(["1", "2 x"]))
    assert "a.jsonl, line 2" in preprocess("--input", "a.jsonl", *flags, tokenizer=None, fails=True)


def test_megatrons_flags_and_several_keys(preprocess, tokenizer_files):
    Path("a.jsonl").write_text('{"title": "The end", "text": "a <|endoftext|>"}\n{"title": "", "text": "b"}\n')
    preprocess(
        *("--input", "a.jsonl", "--output-prefix", "new/out.bin", "--json-keys", "title", "text"),
        *("--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", tokenizer_files / "vocab.json"),
        *("--merge-file", tokenizer_files / "merges.txt", "--tokenizer-model", "unused", "--parse-special-tokens"),
        *("--workers", 2, "--partitions", 2, "--dataset-impl", "mmap", "--keep-sequential-samples"),
        tokenizer=None,
    )
    tokenizer = load_tokenizer(tokenizer_files / "bpe.json")
    assert documents_of("new/out_title_document") == [tokenizer.encode("The end")]
    assert documents_of("new/out_text_document") == [[*tokenizer.encode("a "), tokenizer.eod], tokenizer.encode("b")]
    for flag in ("--partitions", "--dataset-impl", "--keep-sequential-samples", "--tokenizer-model"):
        assert f"{flag} has no effect" in preprocess.log


def test_the_format_can_be_stated(preprocess):
    Path("a.data").write_bytes(CLEAN)
    preprocess("--input", "a.data")
    assert documents_of(OUT) == [list(CLEAN)]
    assert "looks like JSON Lines" in preprocess.log
    preprocess("--input", "a.data", "--input-format", "jsonl", "--append-eod")
    assert documents_of(OUT) == EXPECTED
