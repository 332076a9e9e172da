"""Seeded comparisons with megatron-core and transformers themselves."""

from pathlib import Path

import numpy as np
import pytest

from jaxgpt.data.blend import blend_order, normalise
from jaxgpt.data.indexed import IndexedDataset, token_dtype
from jaxgpt.data.merge import merge_datasets
from jaxgpt.data.paths import parse_split
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.errors import UserError
from tests.data.support import documents_of, everything, files_of, json_lines, run_data, write_dataset

pytestmark = pytest.mark.peer


def random_documents(generator, vocab_size=50_000, count=None):
    longest = generator.choice([4, 40, 400])
    lengths = generator.integers(0, longest, count or generator.integers(60, 300))
    return [generator.integers(0, vocab_size, length) for length in [5, *lengths]]


def megatron_write(prefix, documents, dtype, keep_empty=False):
    """What preprocess_data.py does: an empty document has no sequence. Older versions gave it one of length 0."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(document, [len(document)] if len(document) or keep_empty else [])
    builder.finalize(f"{prefix}.idx")


def megatron_samples(sizes, seq_length, seed, **sources):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        tokenizer=NullTokenizer(60_000),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **sources,
    )
    datasets = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    # Megatron stops a blend with no weights after one epoch.
    items = [
        [dataset[i] for i in range(min(size, len(dataset)))] for dataset, size in zip(datasets, sizes, strict=True)
    ]
    return [[[*item["tokens"].tolist(), int(item["labels"][-1])] for item in split] for split in items]


@pytest.mark.parametrize("seed", range(12))
def test_file_bytes_both_ways(tmp_path, seed):
    from megatron.core.datasets import indexed_dataset as megatron

    generator = np.random.default_rng(seed)
    vocab_size = [257, 65_499, 65_500, 200_000][seed % 4]
    dtype, documents = megatron.DType.optimal_dtype(vocab_size), random_documents(generator, vocab_size)
    megatron_write(tmp_path / "theirs", documents, dtype)
    write_dataset(tmp_path / "ours", documents, token_dtype(vocab_size))
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "theirs")
    expected = [document.tolist() for document in documents if len(document)]
    read_by_them = megatron.IndexedDataset(str(tmp_path / "ours"))
    assert [read_by_them[i].tolist() for i in range(len(read_by_them))] == documents_of(tmp_path / "theirs") == expected

    megatron_write(tmp_path / "more", random_documents(generator, vocab_size), dtype, keep_empty=True)
    prefixes = [str(tmp_path / name) for name in ("ours", "more")]
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "merged.bin"), dtype=dtype)
    for prefix in prefixes:
        builder.add_index(prefix)
    builder.finalize(str(tmp_path / "merged.idx"))
    assert files_of(merge_datasets(prefixes, tmp_path / "both").prefix) == files_of(tmp_path / "merged")


def test_split_fractions_to_the_last_bit():
    from megatron.core.datasets import blended_megatron_dataset_config as megatron

    generator = np.random.default_rng(0)
    for _ in range(500):
        shares = [generator.integers(1, 1000), *generator.integers(0, 30, generator.integers(0, 3))]
        text = ",".join(str(share / 100 if shares[0] % 2 else share) for share in shares)
        expected = megatron.convert_split_vector_to_split_matrix(megatron.parse_and_normalize_split(text))
        assert [None if low == high else (low, high) for low, high in parse_split(text)] == expected


@pytest.mark.parametrize("seed", range(48))
def test_samples_of_every_split(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # Megatron's blend asks, even with no process group
    generator = np.random.default_rng(seed)
    count, weighted, separate = [1, 1, 2, 5][seed % 4], seed // 4 % 2, seed // 8 % 3 == 2
    prefixes = [str(tmp_path / str(name)) + "_data" for name in range(count)]
    for prefix in prefixes:
        megatron_write(prefix, random_documents(generator), np.uint16, keep_empty=seed % 3 == 0)
    weights = generator.integers(1, 100, count).tolist() if weighted else None
    path = " ".join(f"{weights[i]} {prefix}" if weights else prefix for i, prefix in enumerate(prefixes))
    split = ",".join(map(str, generator.integers([10, 8, 8], [40, 12, 12])))
    sizes, seq_length = generator.integers(1, [600, 60, 60]).tolist(), int(generator.choice([4, 7, 16]))
    if separate:
        theirs = {"blend_per_split": [(prefixes, weights), (prefixes[:1], None), (prefixes, weights)]}
        ours = {"data__path": None, "data__train_path": path, "data__valid_path": prefixes[0], "data__test_path": path}
    else:
        theirs, ours = {"blend": (prefixes, weights), "split": split}, {"data__split": split}
    expected = megatron_samples(sizes, seq_length, seed, **theirs)
    data = run_data(path, *sizes, train__seed=seed, model__seq_length=seq_length, **ours)
    for samples, rows in zip((data.train, *data.valid.values(), data.test), expected, strict=True):
        assert rows
        assert everything(samples)[: len(rows)].tolist() == rows


@pytest.mark.parametrize("seed", range(9))
def test_large_blends(seed):
    from megatron.core.datasets import helpers

    generator = np.random.default_rng(seed)
    count, size = [3, 20, 100][seed // 3], int(generator.integers(100_000, 400_000))
    raw = [generator.random(count), 10 ** generator.uniform(-7, 0, count), generator.integers(1, 4, count)][seed % 3]
    choices, ranks, weights = np.zeros(size, np.int16), np.zeros(size, np.int64), normalise(raw)
    helpers.build_blending_indices(choices, ranks, weights, count, size, False)
    order = blend_order(weights, size)
    assert np.array_equal(order["choices"], choices)
    assert np.array_equal(order["ranks"], ranks)


@pytest.mark.parametrize("from_files", [False, True])
def test_preprocess_writes_megatrons_bytes(preprocess, shared, from_files):
    from huggingface_hub import hf_hub_download

    flags = ["--tokenizer", "openai-community/gpt2"]
    if from_files:
        vocabulary, merges = (hf_hub_download("openai-community/gpt2", file) for file in ("vocab.json", "merges.txt"))
        flags = ["--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", vocabulary, "--merge-file", merges]
    preprocess("--input", shared / "megatron/wiki.jsonl", "--append-eod", *flags, tokenizer=None)
    assert files_of("out_text_document") == files_of(shared / "megatron/wiki_text_document")
    run_data("out_text_document", data__tokenizer="gpt2")  # either way, the recorded tokenizer is GPT-2's


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", "auto"),
        ("google-t5/t5-small", "auto"),
        ("google-t5/t5-small", "sentencepiece"),
        ("google-bert/bert-base-uncased", "wordpiece_lower"),
    ],
)
def test_a_long_file_has_the_tokens_that_transformers_gives(preprocess, shared, name, kind):
    import transformers

    text = (shared / "text/tinyshakespeare.txt").read_text()[:300_000].strip()
    Path("a.txt").write_text(text)
    Path("b.jsonl").write_text(json_lines(["</s> [SEP] <|endoftext|>"]))
    preprocess("--input", "a.txt", "b.jsonl", "--tokenizer-type", kind, "--append-eod", tokenizer=name)
    theirs, dataset = transformers.AutoTokenizer.from_pretrained(name), IndexedDataset("out_text_document")
    eod = theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id
    assert dataset[0].tolist() == [*theirs(text, add_special_tokens=False).input_ids, eod]
    assert dataset[1].tolist().count(eod) == 1


def test_a_hub_model_without_that_kind_of_tokenizer():
    with pytest.raises(UserError, match="holds no tokenizer"):
        load_tokenizer("openai-community/gpt2", "sentencepiece")
