"""The last checks before a run compiles: its attention kernel and its memory."""

import jax

from jaxformer.nn.runtime import resolve
from jaxformer.planning.kernel import planned_kernel
from jaxformer.planning.memory import bytes_needed, check_fits
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import PreparedRun


def preflight(run: PreparedRun, compiled: CompiledStep) -> str:
    """Raises if the run cannot work, without compiling. Returns a line on how it will run."""
    config, mesh = run.config, compiled.mesh
    with jax.set_mesh(mesh):
        rows, length, kernel, reason = _longest_step(run)
        check_fits(compiled, rows, length, kernel)
        precision = resolve(config.runtime).dtype.name
    layout = ", ".join(f"{name} {size}" for name, size in mesh.shape.items() if size > 1)
    trained = f" ({compiled.trained_parameters:,} train)" * (compiled.tuning.frozen is not None)
    return (
        f"{compiled.parameters:,} parameters{trained} on "
        f"{mesh.size} × {mesh.devices.flat[0].device_kind}"
        f"{f' ({layout})' if layout else ''} in {precision}. Attention: {kernel}"
        f"{f' ({reason})' if reason else ''}."
    )


def memory_needed(run: PreparedRun, compiled: CompiledStep) -> int:
    """A low estimate of the bytes that training takes on each device."""
    with jax.set_mesh(compiled.mesh):
        return sum(bytes_needed(compiled, *_longest_step(run)[:3]))


def _longest_step(run: PreparedRun) -> tuple[int, int, str, str]:
    """The rows and length of the longest batch, its attention kernel, and the reason for that."""
    shapes = max(run.train_batches().shapes, key=lambda shapes: shapes["inputs"][0][1])
    rows, length = shapes["inputs"][0]
    mask = run.task.attention_mask(shapes)
    return rows, length, *planned_kernel(run.config.model, run.config.runtime, length, **mask)
