import json
import random

import pytest
import sentencepiece
import tokenizers

from jaxgpt.compat.huggingface.tokenizer_files import tokenizer_files as exported
from jaxgpt.data.indexed import IndexedDataset
from jaxgpt.data.record import record_path
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.errors import UserError
from tests.data.support import json_lines, run_data
from tests.data.tokenizer_folders import AWKWARD, PIECES, pieces, write_files, write_settings, write_vocabulary

LAYOUTS = ["before 4.34", "since 4.34"]
CLASSES = [
    ("GPT2Tokenizer", "vocab.json", {}),
    ("GPT2Tokenizer", "vocab.json", {"add_prefix_space": True, "add_bos_token": True}),
    ("GPT2TokenizerFast", "bpe.json", {"add_prefix_space": True}),
    ("GPTNeoXTokenizer", "bpe.json", {}),
    ("Qwen2Tokenizer", "vocab.json", {}),
    ("CohereTokenizer", "bpe.json", {}),
    ("RobertaTokenizer", "vocab.json", {}),
    ("PreTrainedTokenizerFast", "bpe.json", {"add_bos_token": True, "bos_token": "<s>"}),
    ("BertTokenizer", "vocab.txt", {}),
    ("BertTokenizer", "vocab.txt", {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
    ("LlamaTokenizer", "llama", {"add_bos_token": True, "legacy": True}),
    ("LlamaTokenizer", "llama", {"add_bos_token": False, "legacy": False}),
    ("LlamaTokenizer", "bpe with symbols", {"add_bos_token": True, "add_prefix_space": False}),
    ("CodeLlamaTokenizer", "llama", {}),
    ("GemmaTokenizer", "bpe with no first space", {"add_bos_token": True}),
    ("T5Tokenizer", "unigram", {"extra_ids": 0}),
    ("PreTrainedTokenizerFast", "llama", {"add_bos_token": True}),
]


def what_transformers_reads(folder):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    whole = theirs("the", return_special_tokens_mask=True)
    return {
        "ids": theirs(AWKWARD, add_special_tokens=False).input_ids,
        "start": tuple(whole.input_ids[: whole.special_tokens_mask.index(0)]),
        "roles": [getattr(theirs, f"{role}_token_id") for role in ("eos", "bos", "unk", "pad", "sep", "cls", "mask")],
        "rest": (len(theirs), theirs.chat_template, theirs.model_max_length, theirs.padding_side),
    }


@pytest.mark.peer
@pytest.mark.parametrize("layout", [*LAYOUTS, "5"])
@pytest.mark.parametrize(("name", "vocabulary", "options"), CLASSES)
def test_a_folder_and_its_export_give_what_transformers_gives(
    tokenizer_files, tmp_path, layout, name, vocabulary, options
):
    import transformers

    folder = tmp_path / "source"
    write_settings(
        folder, write_vocabulary(folder, tokenizer_files, vocabulary), layout, tokenizer_class=name, **options
    )
    if layout == "5":
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder := tmp_path / "again")
    expected, ours = what_transformers_reads(folder), load_tokenizer(folder, parse_special=True)
    assert ours.encode_batch(AWKWARD) == expected["ids"]
    assert (ours.start_tokens, ours.eod) == (expected["start"], expected["roles"][0])
    ours.save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert what_transformers_reads(write_files(tmp_path / "out", exported(saved, saved.start_tokens, 16))) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folders_settings_apply_and_a_named_file_keeps_its_own_ids(tokenizer_files, tmp_path, layout):
    size = write_vocabulary(tmp_path, tokenizer_files, "vocab.json")
    write_settings(tmp_path, size, layout, tokenizer_class="GPT2Tokenizer", add_prefix_space=True, add_bos_token=True)
    file, folder = load_tokenizer(tmp_path / "vocab.json"), load_tokenizer(tmp_path)
    assert (file.vocab_size, file.eod, file.start_tokens) == (size, 0, ())
    assert (folder.vocab_size, folder.eod, folder.start_tokens) == (size + 5, size + 3, (0,))
    assert folder.encode("thenewword") == [*file.encode(" the"), size]
    settings = json.loads(exported(folder, (), 16)["tokenizer_config.json"])
    assert (settings["pad_token"], settings["chat_template"], settings["model_max_length"]) == (
        "[MYPAD]",
        "{{ 1 }}",
        77,
    )


def test_a_class_that_we_lack_is_refused_or_reported(tokenizer_files, tmp_path, caplog):
    write_settings(tmp_path, write_vocabulary(tmp_path, tokenizer_files, "llama"), "", tokenizer_class="XGLMTokenizer")
    with pytest.raises(UserError, match="XGLMTokenizer, a class that jaxgpt lacks"):
        load_tokenizer(tmp_path)
    own = sentencepiece.SentencePieceProcessor(model_proto=pieces("llama")).encode(AWKWARD)
    assert load_tokenizer(tmp_path, "sentencepiece").encode_batch(AWKWARD) == own
    write_vocabulary(tmp_path, tokenizer_files, "bpe.json")
    assert load_tokenizer(tmp_path).kind == "huggingface"
    assert "without any rules that the class adds" in caplog.text


@pytest.mark.parametrize("kind", PIECES)
def test_an_exported_sentencepiece_model_keeps_its_ids(tmp_path, caplog, kind):
    (tmp_path / "ours.model").write_bytes(pieces(kind))
    ours = load_tokenizer(tmp_path / "ours.model", parse_special=True)
    files = exported(ours, (), 16)
    theirs, rng = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]), random.Random(0)
    symbols = sorted(theirs.get_vocab())
    # A letter keeps symbols apart: unigram may order "aa" and "a" either way, as their scores tie.
    texts = [*AWKWARD, *symbols, *("x".join(rng.sample([*symbols[:40], " ", "\n", "é"], 4)) for _ in range(300))]
    assert [theirs.encode(text).ids for text in texts] == ours.encode_batch(texts)
    assert not caplog.records
    assert load_tokenizer(write_files(tmp_path / "out", files)).fingerprint == ours.fingerprint


def _swap(items):
    items[-1], items[-2] = items[-2], items[-1]


def _add(part, step):
    def change(definition):
        key, steps = part.replace("_", "") + "s", [step, definition[part]]
        definition[part] = {"type": "Sequence", key: [step for step in steps if step]}

    return change


def changed(tokenizer_files, tmp_path, name, change):
    definition = json.loads((tokenizer_files / name).read_text("utf-8"))
    change(definition)
    (tmp_path / "changed.json").write_text(json.dumps(definition))
    return tmp_path / "changed.json"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bpe.json", lambda definition: definition["model"]["merges"].pop()),
        ("bpe.json", lambda definition: _swap(definition["model"]["merges"])),
        ("bpe.json", lambda definition: definition["model"].update(ignore_merges=True)),
        ("bpe.json", _add("normalizer", {"type": "NFKC"})),
        ("bpe.json", _add("normalizer", {"type": "Replace", "pattern": {"String": "colour"}, "content": "color"})),
        ("bpe.json", _add("pre_tokenizer", {"type": "CharDelimiterSplit", "delimiter": "~"})),
        ("unigram.json", lambda definition: definition["model"]["vocab"][-1].__setitem__(1, -99.0)),
    ],
)
def test_other_rules_make_another_tokenizer(tokenizer_files, tmp_path, name, change):
    one, other = (
        load_tokenizer(tokenizer_files / name),
        load_tokenizer(changed(tokenizer_files, tmp_path, name, change)),
    )
    assert one.vocabulary_fingerprint == other.vocabulary_fingerprint
    assert one.fingerprint != other.fingerprint


def test_one_tokenizer_matches_in_every_layout(tokenizer_files, tmp_path):
    for name, vocabulary, kind in [
        ("GPT2Tokenizer", "vocab.json", "gpt2_bpe"),
        ("BertTokenizer", "vocab.txt", "wordpiece_lower"),
        ("LlamaTokenizer", "llama", "sentencepiece"),
    ]:
        write_vocabulary(folder := tmp_path / name, tokenizer_files, vocabulary)
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
        file = load_tokenizer(folder, kind)
        again = load_tokenizer(write_files(tmp_path / f"{name}-out", exported(file, (), 16)))
        assert file.fingerprint == load_tokenizer(folder).fingerprint == again.fingerprint


def as_first_released(prefix):
    path = record_path(IndexedDataset(prefix))
    content = json.loads(path.read_text())
    del content["full_fingerprint"], content["prepended_bos"]
    path.write_text(json.dumps(content))


def test_data_made_with_other_merges_is_refused_unless_its_record_cannot_tell(preprocess, tokenizer_files, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines(AWKWARD * 4), "utf-8")
    cut = changed(tokenizer_files, tmp_path, "bpe.json", lambda definition: definition["model"]["merges"].pop())
    preprocess("--input", "a.jsonl", "--append-eod", tokenizer=cut)
    with pytest.raises(UserError, match="this run's differs"):
        run_data("out_text_document", data__tokenizer=str(tokenizer_files / "bpe.json"))
    as_first_released("out_text_document")
    assert len(run_data("out_text_document", data__tokenizer=str(tokenizer_files / "bpe.json")).train)


def test_older_data_matches_the_folder_that_it_was_made_from(preprocess, tokenizer_files, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json_lines(AWKWARD * 4), "utf-8")
    size = write_vocabulary(folder := tmp_path / "tok", tokenizer_files, "vocab.json")
    preprocess("--input", "a.jsonl", "--append-eod", tokenizer=folder)
    write_settings(folder, size, "", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(UserError, match="this run's differs"):
        run_data("out_text_document", data__tokenizer=str(folder))
    as_first_released("out_text_document")
    load_tokenizer(folder).save(tmp_path / "saved")
    for name in ("tok", "saved"):
        run_data("out_text_document", data__tokenizer=name)
        assert "without its added tokens and settings" in capsys.readouterr().err
