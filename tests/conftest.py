"""Settings and fixtures that every test shares. The settings must precede the import of JAX."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Tests spend their time compiling tiny programs, so compile fast, and once for all runs.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "jax")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
# An installed libtpu would otherwise look for a cloud's metadata server.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
_cache = tempfile.TemporaryDirectory(prefix="jaxformer-tests-")
os.environ["JAXFORMER_CACHE"] = _cache.name


@pytest.fixture(scope="session")
def random_variables():
    """Makes variables for a model with NumPy. No leaf is 0 or 1, so every weight matters."""
    import jax
    import numpy as np

    from jaxformer.models import param_shapes

    def make(model, seed=0):
        rng = np.random.default_rng(seed)

        def draw(path, leaf):
            name, noise = path[-1].key, rng.standard_normal(leaf.shape, np.float32)
            if name == "kernel":
                return jax.device_put(noise * leaf.shape[-2] ** -0.5)
            return jax.device_put({"scale": 1 + noise / 10, "bias": noise / 10}.get(name, noise / 2))

        return {"params": jax.tree.map_with_path(draw, param_shapes(model))}

    return make


@pytest.fixture(scope="session")
def cli():
    """Runs a command in this process; the result has exit_code, stdout and stderr."""
    from typer.testing import CliRunner

    from jaxformer.cli import build_app

    def run(*arguments, input=None):
        return CliRunner().invoke(
            build_app(), [str(a) for a in arguments], input=input, catch_exceptions=False
        )

    return run


@pytest.fixture(scope="session")
def shell():
    """Runs a command as a real process, and returns its `CompletedProcess`."""

    def run(*arguments, env=None, **options):
        command = [sys.executable, "-m", "jaxformer", *map(str, arguments)]
        environment = os.environ | (env or {})
        return subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=600, **options
        )

    return run
