"""Measures the time and peak memory of preparing a large text, and of starting on it again.

    python scripts/benchmark_prepare.py                      # 100 MB and 1 GB, char and bpe
    python scripts/benchmark_prepare.py --megabytes 5 --tokenizers char

It needs free space of about four times the largest size in the temporary folder.
"""

import argparse
import concurrent.futures
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def write_text(path: Path, megabytes: int) -> None:
    """Lines of made-up words whose frequencies follow Zipf's law, as in real text."""
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvkjxqzäéß"))
    often = 1 / np.arange(3, 3 + len(letters))
    spelling = "".join(rng.choice(letters, 1_000_000, p=often / often.sum()))
    sizes = rng.integers(2, 10, 100_000)
    words = np.array([spelling[10 * i : 10 * i + size] for i, size in enumerate(sizes)], object)
    odds = 1 / np.arange(1, len(words) + 1)
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            lines = rng.choice(words, (10_000, 12), p=odds / odds.sum())
            file.write("".join(" ".join(line) + ".\n" for line in lines.tolist()).encode())


def start(path: str, tokenizer: str, documents: str) -> None:
    """What a run does before its first step. Prints the token count and this process's peak."""
    from jaxformer.config import DataConfig
    from jaxformer.data import prepare

    config = DataConfig(train=path, tokenizer=tokenizer, documents=documents)
    splits = prepare("lm", config, 1024).splits
    splits["train"].train_batches(batch_size=32, seed=0).batch(0)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(json.dumps([sum(split.tokens for split in splits.values()), peak]))


def timed_start(path: Path, tokenizer: str, documents: str, cache: str) -> tuple[float, int, int]:
    """Seconds, tokens and peak bytes of `start` in a new process, imports included."""
    command = [sys.executable, __file__, "--start", str(path), tokenizer, documents]
    began = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"JAXFORMER_CACHE": cache})
    return (time.perf_counter() - began, *json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizers", nargs="+", default=["char", "bpe"])
    parser.add_argument("--documents", choices=["file", "line"], default="file")
    parser.add_argument("--start", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        return start(*arguments.start)

    print("| Text | Tokenizer | Tokens | First start | Peak memory | Second start |")
    print("|---|---|---|---|---|---|")
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "corpus.txt")
            # Elsewhere, since a child's peak memory starts from its parent's.
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                pool.submit(write_text, path, megabytes).result()
            for tokenizer in arguments.tokenizers:
                with tempfile.TemporaryDirectory() as cache:
                    first, tokens, peak = timed_start(path, tokenizer, arguments.documents, cache)
                    second, _, _ = timed_start(path, tokenizer, arguments.documents, cache)
                print(
                    f"| {megabytes:,} MB | {tokenizer} | {tokens:,} | {first:.1f} s "
                    f"| {peak / 1e6:,.0f} MB | {second:.1f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
