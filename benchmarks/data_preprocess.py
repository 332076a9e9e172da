"""Preprocessing: its rate against the tokenizers library's own, and its peak memory as the input grows.

    python benchmarks/data_preprocess.py rate --text FILE
    python benchmarks/data_preprocess.py memory --text FILE

FILE is any plain text. It is cut into documents and repeated up to the size asked for.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path


def documents(args: argparse.Namespace, megabytes: int) -> Iterator[str]:
    text, size = args.text.read_text("utf-8"), args.document_characters
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return itertools.islice(itertools.cycle(pieces), megabytes * 10**6 // size)


def command(args: argparse.Namespace, folder: Path, megabytes: int) -> list[str]:
    """Writes the input, and gives the words that preprocess it."""
    path = folder / f"input.{args.format}"
    with path.open("w", encoding="utf-8") as file:
        for text in documents(args, megabytes):
            file.write(json.dumps({"text": text}) + "\n" if args.format == "jsonl" else text)
    flags = f"--tokenizer={args.tokenizer}", f"--workers={args.workers}", "--append-eod"
    return ["preprocess", f"--input={path}", f"--output-prefix={folder}/out", *flags]


def rate(args: argparse.Namespace, folder: Path) -> None:
    """Ours reads and writes files. The library has its texts in memory, and its ids are never fetched."""
    # Not at the top: a child's peak memory starts from its parent's, so `memory` must stay small.
    from jaxgpt.cli import main as jaxgpt
    from jaxgpt.data.tokenizer import load_tokenizer

    os.environ["RAYON_NUM_THREADS"] = str(args.workers)
    megabytes = (args.megabytes or [20])[0]
    words, texts = command(args, folder, megabytes), list(documents(args, megabytes))
    backend = load_tokenizer(args.tokenizer).backend
    (folder / "line.txt").write_text("One line.")
    start_only = [words[0], f"--input={folder}/line.txt", *words[2:]]

    def library() -> None:
        for first in range(0, len(texts), 1000):
            backend.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)

    def ours(words: list[str]) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if jaxgpt(words):
                sys.exit(1)

    works = library, lambda: ours(words), lambda: ours(start_only)
    rounds = [[seconds(work) for work in works] for _ in range(args.rounds)]
    theirs, whole, start = map(min, zip(*rounds, strict=True))
    print(f"encode_batch_fast     {megabytes / theirs:.2f} MB/s")
    print(f"jaxgpt preprocess     {megabytes / (whole - start):.2f} MB/s, {theirs / (whole - start):.0%} of that")
    print(f"with {start:.2f} s to start  {megabytes / whole:.2f} MB/s, {theirs / whole:.0%}")


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory(args: argparse.Namespace, folder: Path) -> None:
    for megabytes in args.megabytes or [50, 500]:
        words = command(args, folder, megabytes)
        process = subprocess.Popen([sys.executable, "-m", "jaxgpt", *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(1)
        print(f"{megabytes} MB of {args.format}: peak resident memory {usage.ru_maxrss / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("rate", "memory"))
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the quickest of each is reported")
    parser.add_argument("--megabytes", type=int, nargs="+")
    parser.add_argument("--document-characters", type=int, default=4000)
    parser.add_argument("--format", choices=("jsonl", "txt"), default="jsonl")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"rate": rate, "memory": memory}[args.measure](args, Path(folder))


if __name__ == "__main__":
    main()
