import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxformer as jf


@pytest.mark.slow
def test_on_eight_simulated_devices():
    """JAX fixes its devices at the start, so those tests need a process of their own."""
    cases = Path(__file__).with_name("on_eight_devices.py")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases],
        env=environment | {"JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-8000:]


def test_a_mesh_that_does_not_match_the_devices(tiny, tmp_path):
    with pytest.raises(jf.InputError, match=r"needs 6 devices .* there is 1"):
        jf.train(tiny(**{"mesh.fsdp": 2, "mesh.tensor": 3}), out=tmp_path)
