import os
import subprocess
import sys

COMPILE = """
import logging, pathlib, os
from jaxformer.cli.process import configure
configure(False)
import jax

def square(x):
    return x * x

def entry():
    assert jax.jit(square)(3.0) == 9
    jax.clear_caches()
    (path,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_square-*-cache")
    return path

for size in (None, 50, 0):
    if size is not None:
        os.truncate(path, size)
    path = entry()
    assert path.stat().st_size > 50
"""


def test_a_truncated_entry_is_replaced(tmp_path):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "Error reading" not in done.stderr, done.stderr
