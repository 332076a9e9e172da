"""LAMBADA scoring and cached greedy generation in fp32 on the CPU, against transformers.

    python benchmarks/inference_speed.py lambada_test.jsonl [--model M] [--passages 100] [--new-tokens 48]

transformers gets its best case: batches sorted by length, and the head only on the target's positions. The two take
turns, and the best round of each counts. CPU seconds are given too, since they hold up on a busy machine.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from jaxgpt.cluster.runtime import configure
from jaxgpt.config import CompilerConfig
from jaxgpt.inference.generate import Generation
from jaxgpt.inference.lambada import evaluate_lambada, read_passages
from jaxgpt.inference.sampling import Sampling
from jaxgpt.run.models import open_model


def their_lambada(model: Any, tokenizer: Any, passages: list[str], batch_size: int = 16) -> int:
    halves = [(text[: text.rindex(" ")], text[text.rindex(" ") :]) for text in passages]
    pairs = [tuple(tokenizer.encode(half, add_special_tokens=False) for half in pair) for pair in halves]
    pairs.sort(key=lambda pair: len(pair[0]) + len(pair[1]))
    correct = 0
    for first in range(0, len(pairs), batch_size):
        batch = pairs[first : first + batch_size]
        rows = [torch.tensor((context + target)[:-1]) for context, target in batch]
        hidden = model.base_model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), use_cache=False)[0]
        wanted = [hidden[n, len(context) - 1 : len(rows[n])] for n, (context, _) in enumerate(batch)]
        logs = model.get_output_embeddings()(torch.cat(wanted)).log_softmax(-1).split(list(map(len, wanted)))
        correct += sum(found.argmax(-1).tolist() == target for found, (_, target) in zip(logs, batch, strict=True))
    return correct


def timed(work: Callable[[], Any]) -> tuple[float, float, Any]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return time.perf_counter() - wall, time.process_time() - cpu, result


def compare(title: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> None:
    first = timed(ours)
    our_runs, their_runs = zip(*[(timed(ours), timed(theirs)) for _ in range(rounds)], strict=True)
    if our_runs[0][2] != their_runs[0][2]:
        raise SystemExit(f"{title}: the results differ, {our_runs[0][2]} and {their_runs[0][2]}.")
    for clock, name in enumerate(("wall", "CPU")):
        we, they = (min(run[clock] for run in runs) for runs in (our_runs, their_runs))
        print(
            f"{title}, {name} seconds: jaxgpt {we:.2f} (compile {first[clock] - we:.1f}), transformers {they:.2f}; "
            f"{they / we:.2f} times as fast",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lambada")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--passages", type=int, default=100)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    configure(CompilerConfig(cache=False))
    torch.set_grad_enabled(False)
    model, passages = open_model(args.model), read_passages(args.lambada)[: args.passages]
    network, count = model.network(), args.new_tokens
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    peer.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

    compare(
        f"LAMBADA, {len(passages)} passages",
        lambda: evaluate_lambada(network, model.tokenizer, passages)["strict"]["correct"],
        lambda: their_lambada(peer, tokenizer, passages),
        args.rounds,
    )
    for rows in (1, 8):
        prompts = [tokens[:16] for tokens in model.tokenizer.encode_batch(passages[:rows])]

        def ours(prompts: list[list[int]] = prompts) -> list[int]:
            return [token for _, token in Generation(network, prompts, count, Sampling(temperature=0))]

        def theirs(prompts: list[list[int]] = prompts) -> list[int]:
            ids = torch.tensor(prompts)
            made = peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
            return made[:, ids.shape[1] :].T.flatten().tolist()

        compare(f"Generation, {rows} x {count} tokens", ours, theirs, args.rounds)


if __name__ == "__main__":
    main()
