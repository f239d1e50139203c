"""The options with which `train`, `ablate` and `evaluate` join other hosts."""

import logging
import os
import sys
import threading
from typing import Annotated

import typer

from jaxformer.paths import is_bucket

logger = logging.getLogger(__name__)

_SLOW_START_SECONDS = 60

Distributed = Annotated[
    bool | None,
    typer.Option(
        help="Join the other hosts of a TPU pod or Slurm job.",
        show_default="on when one is detected",
    ),
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The address at which process 0 listens.")
]
Processes = Annotated[int | None, typer.Option(help="How many processes there are.")]
ProcessId = Annotated[int | None, typer.Option(help="This process's number, from 0.")]
Timeout = Annotated[int, typer.Option(min=1, help="Seconds to wait for the other processes.")]


def join(
    distributed: bool | None,
    coordinator: str | None,
    processes: int | None,
    index: int | None,
    timeout: int,
) -> bool:
    """Joins the hosts, if there are any, and says whether this is the one that reports."""
    import jax

    from jaxformer.distributed import hosts

    hosts.join(coordinator, processes, index, detect=distributed, timeout=timeout)
    if jax.distributed.is_initialized():
        # The collectives' C++ libraries chat on descriptor 1, which would spoil the results.
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
        os.dup2(2, 1)
    platform = _start_devices()
    hosts.check_joined()
    cache = jax.config.values["jax_compilation_cache_dir"]
    if platform == "gpu" and jax.process_count() > 1 and cache and not is_bucket(cache):
        # GPU hosts tune kernels together, and only the first stores what it compiles. On a disk of
        # its own, it alone would find a program there, and the others would wait for it for ever.
        jax.config.update("jax_enable_compilation_cache", False)
    if not hosts.is_primary():
        logging.getLogger("jaxformer").setLevel(logging.ERROR)
    return hosts.is_primary()


def _start_devices() -> str:
    """The platform. A TPU slice starts only once every host has come, and waits in silence."""
    import jax

    message = (
        "The devices have not started after %d seconds. If this is one host of a TPU slice or a "
        "cluster, it is waiting for the others: run the same command on all, with --distributed."
    )
    notice = threading.Timer(_SLOW_START_SECONDS, logger.warning, (message, _SLOW_START_SECONDS))
    notice.start()
    try:
        return jax.default_backend()
    finally:
        notice.cancel()
