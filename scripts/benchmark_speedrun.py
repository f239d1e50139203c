"""Time to quality on Shakespeare: `shakespeare-speedrun` against nanoGPT's CPU recipe in PyTorch.

Whole processes are timed, ours with empty caches, and each side evaluates and saves once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxformer.data.datasets.named import fetch


def timed(*arguments: object, **variables: str) -> tuple[float, str]:
    """The seconds that Python takes with these arguments, and what it prints."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment)
    return time.perf_counter() - start, output.decode()


def main() -> None:
    """Prints the baseline, then each seed of ours with its share of the baseline's time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    (text,) = fetch("shakespeare", "train")
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(__file__).with_name("nanogpt_recipe.py")
        baseline, output = timed(recipe, text, f"{scratch}/model.pt", 0)
        print(f"PyTorch         loss {float(output):.3f}  {baseline:6.1f} s")
        for seed in range(seeds):
            cache = f"{scratch}/cache-{seed}"
            seconds, output = timed(
                *("-m", "jaxformer", "train", "shakespeare-speedrun", f"seed={seed}", "--json"),
                *("--out", f"{scratch}/run-{seed}"),
                JAXFORMER_CACHE=cache,
                JAX_COMPILATION_CACHE_DIR=f"{cache}/compiled",
                JAXFORMER_DATA=str(text.parent.parent),
            )
            loss = json.loads(output)["valid"]["loss"]
            print(
                f"ours, seed {seed}    loss {loss:.3f}  {seconds:6.1f} s  {seconds / baseline:.2f}"
            )


if __name__ == "__main__":
    main()
