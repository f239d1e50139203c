"""Process-wide settings that the commands make. The library itself changes none of them.

Each is only a default: an environment variable that the user has set wins.
"""

import atexit
import gc
import glob
import importlib.util
import logging
import os
import sys
from typing import Any

from jaxformer.cli.compile_cache import heal_when_warned

logger = logging.getLogger(__name__)


def configure(training: bool) -> None:
    """Prepares this process for JAX."""
    if "jax" in sys.modules:
        return
    # Importing and tracing make many lasting objects. Searching them for cycles, again and again
    # and once more at the exit, slows every short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    from jaxformer.paths import cache_dir

    others = logging.StreamHandler()
    others.addFilter(_is_news)
    logging.basicConfig(handlers=[others])
    sys.unraisablehook = _report_unraisable

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    heal_when_warned()
    if importlib.util.find_spec("libtpu") and not glob.glob("/dev/accel*") + glob.glob(
        "/dev/vfio/*[0-9]"
    ):
        # With no TPU attached, libtpu would ask a cloud's metadata server where one is.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if training:
        from jaxformer.distributed import cpu

        cpu.keep_freed_memory()


def restart_with_huge_pages() -> None:
    """Runs this process again, since glibc reads its tunables only as one starts.

    A study's workers are threads, for which glibc maps any buffer above 64 MB anew at every step.
    In small pages, the faults then take a fifth of the time.
    """
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ and "jax" not in sys.modules:
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax and gcsfs log an error for each failed write or read, which we report ourselves.

    gcsfs's warnings stay: one says how to do without gRPC, where a firewall blocks it.
    """
    if record.name == "gcsfs":
        return record.levelno < logging.ERROR
    return record.name not in ("absl", "asyncio")


def _report_unraisable(event: Any) -> None:
    # After one array of a checkpoint has failed, the other reads find their loop gone, and those
    # that never resume fail to clean up at the exit.
    abandoned = isinstance(event.exc_value, ImportError) and hasattr(event.object, "cr_code")
    if not abandoned and str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def warn_of_idle_gpu() -> None:
    """Says so if the machine has an NVIDIA card and JAX is about to use the CPU instead."""
    import jax

    on_purpose = os.environ.get("JAX_PLATFORMS") or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )
    if glob.glob("/dev/nvidia[0-9]*") and not on_purpose and jax.default_backend() == "cpu":
        logger.warning(
            "This machine has an NVIDIA GPU that JAX cannot use, so this runs on the CPU. "
            'Install the cuda extra, as in pip install ".[cuda]", and check the driver.'
        )
