"""Launch scripts, from the command line to the log line."""

import json
import math
import os
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

import jaxgpt.optim.adamw  # noqa: F401  (it registers adamw)
from jaxgpt.cli import main
from jaxgpt.compat.megatron.translate import translate
from jaxgpt.compat.megatron.words import parse_words
from jaxgpt.config.extensions import registered
from jaxgpt.config.schema import flatten
from jaxgpt.data.tokenizer import configured_tokenizer
from jaxgpt.run.strategy import load_strategy
from tests.run.runs import corpus, records

# A Megatron-DeepSpeed job, and the smaller values that stand in for its sizes.
JOB = """--tensor-model-parallel-size 4 --pipeline-model-parallel-size 1 --num-layers 8 --hidden-size 512
  --num-attention-heads 32 --seq-length 1024 --max-position-embeddings 1024 --micro-batch-size 4 --global-batch-size 128
  --train-iters 1000 --lr 6.0e-5 --min-lr 6.0e-6 --lr-decay-style cosine --clip-grad 1.0 --weight-decay 0.1
  --adam-beta1 0.9 --adam-beta2 0.95 --init-method-std 0.006 --log-interval 1 --eval-iters 40 --eval-interval 1000
  --save-interval 1000 --data-path cats_text_document --vocab-file vocab.json --merge-file merges.txt --split 98,2,0
  --fp16 --loss-scale 12 --checkpoint-activations --distributed-backend nccl
  --deepspeed --deepspeed-activation-checkpointing --deepspeed_config=ds_config.json --zero-stage=1"""
CUT_DOWN = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8
  --train-iters 4 --eval-iters 1"""
DEEPSPEED = {
    "train_batch_size": 128,
    "train_micro_batch_size_per_gpu": 4,
    "steps_per_print": 1,
    "zero_optimization": {"stage": 1},
    "gradient_clipping": 1.0,
    "prescale_gradients": False,
    "fp16": {
        "enabled": True,
        "loss_scale": 0,
        "loss_scale_window": 500,
        "hysteresis": 2,
        "min_loss_scale": 1,
        "initial_scale_power": 12,
    },
    "wall_clock_breakdown": True,
}
LOG_LINE = re.compile(
    r"iteration +(\d+)/ +4 \| consumed samples: +(\d+) \| elapsed time per iteration \(ms\): [\d.]+ \| "
    r"learning rate: (\S+) \| global batch size:   128 \| lm loss: (\S+) \| loss scale: 4096\.0 \| "
    r"grad norm: [\d.]+ \| number of skipped iterations:   0 \| number of nan iterations:   0 \|$",
    re.MULTILINE,
)
SMALL = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --log-interval 1"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


@pytest.fixture
def megatron(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has a GPT-2 style tokenizer of 270 ids, and a dataset made with it."""
    monkeypatch.chdir(tmp_path)
    lines = corpus(tmp_path / "cats.txt", lines=300).read_text().splitlines()
    (tmp_path / "cats.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    (tmp_path / "ds_config.json").write_text(json.dumps(DEEPSPEED))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, vocab_size=270, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save_model(str(tmp_path))
    files = "--tokenizer-type GPT2BPETokenizer --vocab-file vocab.json --merge-file merges.txt"
    assert main(shlex.split(f"preprocess --input cats.jsonl --output-prefix cats --append-eod {files}")) == 0

    def run(line, status=0):
        capsys.readouterr()
        found, printed = main(["megatron", *shlex.split(line)]), capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def test_a_megatron_deepspeed_job_is_accepted_flag_for_flag(megatron):
    printed = megatron(f"{JOB} --print-config")
    assert "data 2, tensor 4, ZeRO-1, full recomputation; batch 128 as 16 x 8" in printed.err
    optimizer = json.loads(printed.out)["optimizer"]
    scale = [optimizer[key] for key in ("loss_scale", "initial_loss_scale", "loss_scale_window", "hysteresis")]
    assert scale == [None, 4096, 500, 2]


def test_it_trains_with_only_its_sizes_cut_down(megatron, tmp_path):
    before = set(tmp_path.iterdir())
    printed = megatron(f"{JOB} {CUT_DOWN}")
    steps, samples, rates, losses = zip(*(map(float, line) for line in LOG_LINE.findall(printed.out)), strict=True)
    assert (steps, samples) == ((1, 2, 3, 4), (128, 256, 384, 512))
    assert rates == pytest.approx([6e-6 + 2.7e-5 * (1 + math.cos(math.pi * step / 4)) for step in range(4)], rel=1e-5)
    assert losses[0] == pytest.approx(math.log(270), abs=0.05)
    assert losses[-1] < losses[0]
    assert "validation loss at iteration 4" in printed.out
    for told in (
        "Dialect: megatron",
        "--distributed-backend: XLA",
        "--save-interval can't act without --save",
        "ds_config.json wins over --loss-scale",
    ):
        assert printed.err.count(told) == 1
    assert set(tmp_path.iterdir()) == before


@pytest.mark.long
def test_a_oneflow_script_needs_no_tokenizer_resumes_and_is_scored(megatron, tmp_path):
    line = f"{SMALL} {NO_DROPOUT} --dataset cats_text_document --vocab-size 270 --num-gpus-per-node 8 --train-iters 3"
    line += " --micro-batch-size 1 --num-accumulation-steps 2 --learning-rate 1e-2 --save-init"
    assert "Check the path" in megatron(f"{line} --save out --load mistyped", status=1).err
    stop = "--exit-interval 2 --config.train.early_exit_status=9"
    first = megatron(f"{line} --save out --load out {stop}", status=9).out.splitlines()
    second = megatron(f"{line} --save out --load out").out.splitlines()
    rows = [[cell.strip() for cell in row.split("|")[1:4]] for row in (first[0], *first[2:], second[-1])]
    assert rows == [["step", "micro_batches", "samples"], ["1", "2", "16"], ["2", "4", "32"], ["3", "6", "48"]]
    assert [record["step"] for record in records(tmp_path / "out")] == [1, 2, 3]
    assert sorted(path.name for path in (tmp_path / "out" / "checkpoints").iterdir()) == ["0", "2", "3"]

    (tmp_path / "cloze.jsonl").write_text('{"text": "the cat sat"}\n{"text": "on a mat"}\n')
    task = "--task LAMBADA --valid-data cloze.jsonl --strict-lambada --vocab-file vocab.json --merge-file merges.txt"
    assert re.match(r"LAMBADA, strict: \d of 2 correct", megatron(f"{line} {task} --load out").out)


@pytest.mark.long
def test_a_galvatron_script_profiles_its_step(megatron, tmp_path):
    sizes = "--model_size gpt-1.5b --set_model_config_manually 1 --vocab_size 64 --dropout_prob 0 --pp_deg 1"
    profile = "--profile 1 --profile_forward 1 --profile_type reserved --save_profiled_memory 1"
    printed = megatron(f"{SMALL} {sizes} {profile} --global_train_batch_size 8 -e 1 --local-rank=-1")
    assert len(printed.out.splitlines()) == 20
    assert re.search(r"Profile: step [\d.]+ ms, forward [\d.]+ ms.*peak reserved", printed.err)
    figures = json.loads((tmp_path / "step_profile.json").read_text())
    assert min(figures["step_seconds"], figures["forward_seconds"], figures["temporary_bytes"]) > 0
    # Weights and two moments in fp32, with the vocabulary padded to 128.
    weights = (128 + 8) * 16 + 2 * (12 * 16**2 + 13 * 16) + 2 * 16
    assert figures["state_bytes"] == pytest.approx(12 * weights, rel=0.01)
    assert figures["peak_reserved_bytes"] > figures["state_bytes"]


def test_a_run_that_began_under_an_earlier_translation_goes_on_as_it_began(megatron, tmp_path):
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 5}}')
    line = f"{SMALL} {NO_DROPOUT} --mock-data --vocab-size 64 --micro-batch-size 1 --train-iters 3 --lr 1e-2"
    line += " --eval-iters 0 --exit-interval 1 --disable-bias-linear --loss-scale 12 --deepspeed_config ds.json"
    megatron(f"{line} --save old --openai-gelu")  # which, with no --deepspeed, translates as the line once did
    line += " --deepspeed"

    def translated(more):
        config = config_of(f"{line} {more}")
        return config.model.activation, config.optimizer.loss_scale

    assert translated("--save new") == ("gelu", None)
    printed = megatron(f"{line} --save old --load old")
    assert "model.activation=gelu_tanh (a new run gets gelu), optimizer.loss_scale=12.0" in printed.err
    assert re.search(r"iteration +2/.*loss scale: 12.0", printed.out)
    assert translated("--save old") == translated("--save new --load old") == ("gelu_tanh", 12)
    (tmp_path / "old" / "checkpoints" / "3").mkdir()  # a damaged one
    assert translated("--save old") == ("gelu_tanh", 12)
    # What the user changes is not taken for a correction.
    assert translated("--save old --loss-scale 16 --config.model.activation=gelu") == ("gelu", None)
    assert "is of another model" in megatron(f"{line} --save old --swiglu", status=1).err


def test_check_loss_and_the_local_rank_reach_the_job(megatron, monkeypatch):
    calls = []
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("jaxgpt.run.run_job", lambda *arguments: calls.append((arguments[2], os.environ["LOCAL_RANK"])))
    megatron("--check_loss 1 --local_rank 3")
    assert calls == [(True, "3")]


def config_of(line):
    return translate(parse_words(shlex.split(f"{SMALL} {line}"))[0], devices=8).config


def test_adams_flags_reach_the_update():
    optimizer = config_of(
        "--lr 0.1 --lr-decay-style constant --adam-beta1 0.5 --adam-beta2 0.75 --adam-eps 0.25"
    ).optimizer
    moments = {"mu": np.float32(0.2), "nu": np.float32(0.1), "counters": {"adam_steps": np.int32(1)}}
    adamw = registered("optimizer.name", "adamw").bind(flatten({"optimizer": vars(optimizer)}))
    change, _ = adamw(optimizer.lr, 0.0, SimpleNamespace(decays=False)).update(np.float32(0.4), moments, np.float32(1))
    # The moments become 0.3 and 0.115, and this is the second step.
    expected = 1 - 0.1 * (0.3 / 0.75) / (math.sqrt(0.115 / 0.4375) + 0.25)
    assert 1 + float(change) == pytest.approx(expected, rel=1e-6)


def test_the_merge_file_is_the_one_named(megatron, tmp_path):
    (tmp_path / "none.txt").write_text("#version: 0.2\n")
    named, beside = (
        config_of(f"--vocab-file vocab.json --merge-file {name}").data for name in ("none.txt", "merges.txt")
    )
    assert len(configured_tokenizer(beside).encode("the cat")) < len(configured_tokenizer(named).encode("the cat")) == 7


def test_galvatrons_layout_flags_reach_the_strategy():
    line = "--global_tp_deg 2 --global_tp_consec 0 --default_dp_type zero2 --embed_sdp 1 --vocab_tp 4 --chunks 2"
    assert str(load_strategy(config_of(line), 8)[1]) == (
        "8 devices; pipeline 2 (gpipe, layers 1+1); data 2, tensor 2, strided, ZeRO-2; "
        "embedding and head: tensor 4, strided, ZeRO-3; batch 32 as 2 x 16"
    )
