import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "benchmark_gpu.py"


@pytest.mark.slow
@pytest.mark.parity
def test_the_cpu_mode_trains_the_same_model_on_both_sides():
    options = ["--cpu", "--json", "--batch-size=4", "--steps=10", "--peak-tflops=1"]
    done = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    ours, theirs = report["jaxformer"], report["pytorch"]
    assert ours["parameters"] == theirs["parameters"]
    # The two draw their own weights, so they learn alike but not identically.
    for side in (ours, theirs):
        assert side["first_loss"] == pytest.approx(math.log(256), abs=0.03)
    assert ours["last_loss"] < ours["first_loss"] - 0.15
    assert ours["last_loss"] == pytest.approx(theirs["last_loss"], abs=0.05)
    assert len(report["parts"]) == 5 and report["parts"]["decoding"]["jaxformer"] > 0
    flops = 6 * (2 * 12 * 32**2 + 32 * 256) + 12 * 2 * 32 * 64
    assert theirs["share_of_peak"] == pytest.approx(4 * 64 * flops / theirs["step_seconds"] / 1e12)
