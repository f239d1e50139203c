"""Compiles a run's train step for a TPU slice, with no TPU and no data, and reports on it."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.experimental import topologies

from jaxformer.analysis.costs import flops_per_token
from jaxformer.config import RunConfig
from jaxformer.config.slices import Slice, slices
from jaxformer.distributed.mesh import batch_shards, build_mesh
from jaxformer.errors import InputError
from jaxformer.models import Model
from jaxformer.planning import compiler_output
from jaxformer.planning.kernel import planned_kernel
from jaxformer.planning.memory import device_bytes
from jaxformer.tasks import TASKS
from jaxformer.training.compiled_step import CompiledStep

logger = logging.getLogger(__name__)

LARGE_WEIGHT = 2**20  # Parameters. Copies of anything smaller are not worth a report.


def plan(config: RunConfig, model: Model, tpu: Slice) -> dict[str, Any]:
    """What docs/tpu.md lists. `use_offline_compiler(tpu)` must have come first."""
    devices = tpu_devices(tpu)
    mesh = build_mesh(config.mesh, devices)
    program = CompiledStep(config, model, mesh)
    shapes = TASKS[config.task].batch_shapes(config)
    rows, length = shapes["inputs"].shape
    # A batch counted in tokens is filled up with empty rows until every device has a share.
    rows += -rows % (batch_shards(mesh) * program.micro_batches(rows, length))
    shapes = {name: x.update(shape=(rows, *x.shape[1:])) for name, x in shapes.items()}
    state = device_bytes(program.abstract_state)

    with jax.set_mesh(mesh):
        mask = TASKS[config.task].attention_mask(shapes)
        kernel, reason = planned_kernel(config.model, config.runtime, length, **mask)
        logger.info("Compiling the train step for %s.", tpu.name)
        lowered = program.step.lower(program.abstract_state, program.abstract_batch(shapes))
    # Not every libtpu says how much its runtime leaves free.
    capacity = getattr(devices[0], "device_memory_bytes_limit", 0) or tpu.hbm_bytes
    try:
        compiled: Any = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        needed, collectives = compiler_output.bytes_wanted(str(error)), None
        if needed is None:
            raise
    else:
        # The figure that the compiler holds against the chip. Arguments plus temporaries is more.
        needed = compiled.memory_analysis().peak_memory_in_bytes
        collectives = compiler_output.collectives(compiled.as_text())

    fits = collectives is not None and needed <= capacity
    return {
        "tpu": tpu.name,
        "topology": tpu.topology,
        "devices": mesh.size,
        "mesh": dict(mesh.shape),
        "parameters": program.parameters,
        "fits": fits,
        "bytes_per_device": needed,
        "state_bytes_per_device": state,
        "capacity_bytes": capacity,
        "attention_kernel": kernel,
        "attention_reason": reason,
        "tokens_per_step": rows * length,
        "flops_per_step": rows * length * flops_per_token(model, length),
        "collectives": collectives,
        "replicated": replicated_weights(program),
        "suggestions": [] if fits else suggestions(program, tpu, rows),
    }


def tpu_devices(tpu: Slice) -> Sequence[Any]:
    """One device for each chip of the slice. They can be compiled for, but run nothing."""
    options: dict[str, Any] = {}
    if tpu.cores_per_chip == 2:
        options["chip_config_name"] = "megacore"  # Both cores as one device, as on Cloud TPU.
        options["wrap"] = (all(size % 4 == 0 for size in tpu.shape),) * 3
    else:
        options["wrap"] = (*(size == 16 for size in tpu.shape), False)
    if tpu.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        name = f"{tpu.generation}:{tpu.topology}"
        return topologies.get_topology_desc(name, "tpu", **options).devices
    except RuntimeError as error:
        raise InputError(
            f"libtpu could not describe a {tpu.name}: {error}\nIts version must match JAX's. "
            "Run: pip install --upgrade 'jaxformer[tpu]'"
        ) from None


def replicated_weights(program: CompiledStep) -> list[dict[str, Any]]:
    """The large weights that are whole on every device, or that a mesh axis failed to cut."""
    mesh, found = program.mesh, []
    for name, leaf in flatten_dict(program.abstract_state.params, sep="/").items():
        shards = leaf.size // math.prod(leaf.sharding.shard_shape(leaf.shape))
        uncut = shards < mesh.shape["fsdp"] * mesh.shape["tensor"] or shards == 1 < mesh.size
        if uncut and leaf.size >= LARGE_WEIGHT:
            size, copies = device_bytes(leaf), mesh.size // shards
            found.append({"name": name, "bytes_per_device": size, "copies": copies})
    return sorted(found, key=lambda weight: -weight["bytes_per_device"])


def suggestions(program: CompiledStep, tpu: Slice, rows: int) -> list[str]:
    """Changes that lower the memory on each chip, the likeliest first."""
    config, mesh, state = program.config, program.mesh, program.abstract_state
    fsdp, tensor = mesh.shape["fsdp"], mesh.shape["tensor"]
    held = device_bytes(state) + device_bytes(state.params)  # The second is the gradient.
    least = held * fsdp * tensor // mesh.size
    larger = [s for s in slices(tpu.generation) if s.chips > tpu.chips]
    roomy = [s for s in larger if least * tpu.chips / s.chips < tpu.hbm_bytes / 2]
    grow = "Choose a smaller model, or a TPU with more memory."
    if roomy:
        widest = math.gcd(roomy[0].chips // tensor, config.model.width)
        grow = f"Use a larger slice: --tpu {roomy[0].name} mesh.fsdp={widest}."
    if least > tpu.hbm_bytes:
        return [grow]

    found = []
    widest = math.gcd(mesh.size // tensor, config.model.width)
    if widest > fsdp and held > tpu.hbm_bytes / 10:
        data = " mesh.data=null" if config.mesh.data else ""
        found.append(f"Shard the weights and the optimizer's state: mesh.fsdp={widest}{data}.")
    if not config.runtime.remat:
        found.append("Compute activations again instead of keeping them: runtime.remat=true.")
    if config.runtime.kernel == "reference":
        found.append("Let a fused kernel drop the attention scores: runtime.kernel=auto.")
    own, parts = rows // batch_shards(mesh), config.train.micro_batches or 1
    if choices := [n for n in range(2 * parts, own + 1) if own % n == 0]:
        found.append(
            f"Work on fewer rows at a time: train.micro_batches={choices[0]}"
            + (f", or up to {own}." if own > choices[0] else ".")
        )
    elif config.model.heads % (2 * tensor) == 0 and mesh.size % (2 * tensor) == 0:
        found.append("Split each row's heads over more chips: raise mesh.tensor.")
    return [*found, grow]
