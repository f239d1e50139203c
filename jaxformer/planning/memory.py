"""Refuses a run that cannot fit, before any of it is allocated."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxformer.analysis.costs import activation_bytes
from jaxformer.distributed.mesh import batch_shards
from jaxformer.errors import InputError
from jaxformer.training.compiled_step import CompiledStep


class TooLarge(InputError):
    """A run needs more memory than each of its devices has."""


def bytes_needed(program: CompiledStep, rows: int, length: int, kernel: str) -> tuple[int, int]:
    """Low estimates for each device: of weights, gradients and optimizer, and of activations."""
    state, mesh = program.abstract_state, program.mesh
    held = device_bytes(state) + device_bytes(state.params)  # The second is the gradient.
    own_rows = max(1, rows // program.micro_batches(rows, length) // batch_shards(mesh))
    passing = activation_bytes(program.model, own_rows, length, "reference" in kernel)
    passing //= mesh.shape["tensor"]
    return held, passing


def check_fits(
    program: CompiledStep, rows: int, length: int, kernel: str, capacity: int | None = None
) -> None:
    """The estimate is a lower bound, so that no run that would fit is refused.

    capacity: the bytes of each device, for devices that cannot be asked.
    """
    held, passing = bytes_needed(program, rows, length, kernel)
    capacity = capacity or _capacity(program.mesh.local_devices)
    if capacity is None or held + passing <= capacity:
        return
    if held > capacity / 2:
        advice = "Choose a smaller model, or shard it over more devices with mesh.fsdp."
    else:
        advice = (
            "Raise train.micro_batches (gradient accumulation), set runtime.remat=true (gradient "
            "checkpointing), or shorten the rows."
        )
    raise TooLarge(
        f"This model of {program.parameters:,} parameters needs at least "
        f"{(held + passing) / 1e9:,.1f} GB of memory on each device ({held / 1e9:,.1f} GB for its "
        f"weights, gradients and optimizer, {passing / 1e9:,.1f} GB for activations), and each has "
        f"{capacity / 1e9:,.1f} GB. {advice}"
    )


def runs_that_fit(program: CompiledStep) -> int | None:
    """How many such runs may train at once, where devices share the host's memory."""
    if not program.on_cpu:
        return None
    # Twice the state leaves room for gradients and activations, and for a checkpoint's copy.
    return max(
        1,
        (_capacity(program.mesh.local_devices) or 0) // (2 * device_bytes(program.abstract_state)),
    )


def device_bytes(tree: Any) -> int:
    """The bytes that one device holds of a tree of sharded arrays or shapes."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _capacity(devices: list[Any]) -> int | None:
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    total = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total // len(devices)
