"""Runs in_a_bucket.py in a network namespace that has only loopback.

Without credentials, Google's clients look for a cloud's metadata server. In there they can reach
nothing but the emulator.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
ONLY_LOOPBACK = "import socket; assert [name for _, name in socket.if_nameindex()] == ['lo']"


@pytest.mark.slow
def test_the_real_clients_against_an_emulator():
    pytest.importorskip("gcsfs")
    pytest.importorskip("gcp_storage_emulator")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs the commands unshare and ip")
    probe = subprocess.run([*ISOLATED, sys.executable, "-c", ONLY_LOOPBACK], capture_output=True)
    if probe.returncode:
        pytest.skip(f"needs a network namespace with only loopback: {probe.stderr.decode()}")
    left_out = ("GOOGLE_", "FSSPEC_", "PYTEST_XDIST_")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(left_out) and not name.lower().endswith("_proxy")
    }
    inner = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("in_a_bucket.py")]
    assert subprocess.run([*ISOLATED, *inner], env=environment, timeout=1500).returncode == 0
