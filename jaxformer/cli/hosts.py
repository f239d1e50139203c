"""The options with which `train` and `ablate` join other hosts."""

import logging
import os
import sys
from typing import Annotated

import typer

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
    if not hosts.is_primary():
        logging.getLogger("jaxformer").setLevel(logging.ERROR)
    return hosts.is_primary()
