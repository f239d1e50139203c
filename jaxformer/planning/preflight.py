"""The last checks before a run compiles: its attention kernel and its memory."""

import jax

from jaxformer.nn.runtime import resolve
from jaxformer.planning.kernel import planned_kernel
from jaxformer.planning.memory import check_fits
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import PreparedRun


def preflight(run: PreparedRun, compiled: CompiledStep) -> str:
    """Raises if the run cannot work, without compiling. Returns a line on how it will run."""
    config, mesh = run.config, compiled.mesh
    shapes = max(run.train_batches().shapes, key=lambda shapes: shapes["inputs"][0][1])
    rows, length = shapes["inputs"][0]
    with jax.set_mesh(mesh):
        mask = run.task.attention_mask(shapes)
        kernel, reason = planned_kernel(config.model, config.runtime, length, **mask)
        check_fits(compiled, rows, length, kernel)
        precision = resolve(config.runtime).dtype.name
    layout = ", ".join(f"{name} {size}" for name, size in mesh.shape.items() if size > 1)
    return (
        f"{compiled.parameters:,} parameters on {mesh.size} × {mesh.devices.flat[0].device_kind}"
        f"{f' ({layout})' if layout else ''} in {precision}. Attention: {kernel}"
        f"{f' ({reason})' if reason else ''}."
    )
