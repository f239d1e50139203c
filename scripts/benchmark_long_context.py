"""Peak memory of training the classic model with RoPE on one row of 16,384 tokens, on a CPU.

It runs the real `jaxformer train`, evaluation and checkpoint included, on random text.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ALPHABET = [chr(0x4E00 + i) for i in range(308)]  # With 4 special tokens, the classic 312.


def main() -> int:
    """Prints the measurements as JSON, and returns the training command's exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder, rng = Path(scratch), random.Random(0)
        for split, rows in (("train", 4), ("valid", 1)):
            text = "".join(rng.choices(ALPHABET, k=rows * options.length + 1))
            (folder / f"{split}.txt").write_text(text, encoding="utf-8")
        settings = [
            "model.position=rope",
            f"model.max_len={options.length}",
            "train.batch_size=1",
            f"train.steps={options.steps}",
            f"data.train={folder / 'train.txt'}",
            f"data.valid={folder / 'valid.txt'}",
            *options.overrides,
        ]
        command = ["-m", "jaxformer", "train", "lm-classic", *settings, "--out", folder / "run"]
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAXFORMER_CACHE": str(folder / "cache")}
        if status := subprocess.run([sys.executable, *command], env=env, stdout=2).returncode:
            return status
        result = json.loads((folder / "run" / "result.json").read_text())

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    report = {
        "length": options.length,
        "parameters": result["parameters"],
        "peak_resident_gb": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "seconds_per_step": result["seconds"] / result["step"],
    }
    print(json.dumps(report, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
