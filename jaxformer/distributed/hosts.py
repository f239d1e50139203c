"""Several hosts: joining them, and the few things that they must decide together."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxformer.errors import InputError, RunError

TIMEOUT_SECONDS = 120


def join(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool | None = None,
    timeout: int = TIMEOUT_SECONDS,
) -> None:
    """Starts `jax.distributed` if told to, or if the environment says this is a pod or Slurm step.

    Otherwise it does nothing, and asks no network whether there is a cluster.
    """
    given = (coordinator, num_processes, process_id)
    if jax.distributed.is_initialized():
        return
    if given == (None, None, None):
        pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
        signs = pod or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
        if signs if detect is None else detect:
            try:
                jax.distributed.initialize(initialization_timeout=timeout)
            except ValueError as error:
                raise InputError(
                    f"Found no TPU pod or Slurm job to join ({error}). Give --coordinator, "
                    "--num-processes and --process-id."
                ) from None
        return
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError("Give --coordinator, --num-processes and --process-id together.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise InputError(f"The coordinator is {coordinator!r}. Write HOST:PORT, as in node0:1234.")
    if not 0 <= process_id < num_processes:
        raise InputError(f"--process-id must be from 0 to {num_processes - 1}, not {process_id}.")
    if process_id:
        _wait_for(host.strip("[]"), int(port), timeout)
    loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        initialization_timeout=timeout,
        coordinator_bind_address=coordinator if loopback else None,
    )


def _wait_for(host: str, port: int, timeout: int) -> None:
    """JAX itself aborts the process when the coordinator never answers, so ask first."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), timeout=min(timeout, 5)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"The coordinator {host}:{port} did not answer within {timeout} seconds "
                    f"({error}). Start process 0 there, check the address and the firewall, or "
                    "raise --coordinator-timeout."
                ) from None
            time.sleep(0.5)


def is_primary() -> bool:
    """Whether this is the one host that writes logs and results."""
    return jax.process_index() == 0


def gather(values: np.ndarray) -> np.ndarray:
    """[hosts, ...]: every host's `values`. All hosts must call it, so it is also a barrier."""
    if jax.process_count() == 1:
        return values[None]
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(values)


def anywhere(flag: bool) -> bool:
    """Whether `flag` is true on any host."""
    return bool(gather(np.array(flag)).any())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every host at the end. If one fails inside, all do, instead of waiting for it."""
    try:
        yield
    except (InputError, RunError, OSError):
        anywhere(True)
        raise
    if anywhere(False):
        raise RunError("Another host has stopped with an error. Its output gives the cause.")
