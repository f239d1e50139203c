"""The training loop."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import jax

from jaxformer.distributed import hosts
from jaxformer.errors import RunError
from jaxformer.nn.block import compute_dtype
from jaxformer.nn.kernels import planned_kernel
from jaxformer.planning.memory import check_fits
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import PreparedRun
from jaxformer.training.trainer import Run


def preflight(job: PreparedRun, program: CompiledStep) -> str:
    """Raises if the job cannot run, without compiling. Returns a line on how it will run."""
    config, mesh, train = job.config, program.mesh, job.config.train
    batches = job.task.corpus.splits["train"].train_batches(
        batch_size=train.batch_size, batch_tokens=train.batch_tokens, seed=config.seed
    )
    shapes = max(batches.shapes, key=lambda shapes: shapes["inputs"][0][1])
    rows, length = shapes["inputs"][0]
    with jax.set_mesh(mesh):
        padded = any(name.endswith("mask") for name in shapes)
        kernel, reason = planned_kernel(
            config.model,
            config.runtime,
            length,
            causal=not padded,
            segments="segment_ids" in shapes,
            padded=padded,
        )
        check_fits(program, rows, length, kernel)
        precision = jax.numpy.dtype(compute_dtype(config.runtime)).name
    layout = ", ".join(f"{name} {size}" for name, size in mesh.shape.items() if size > 1)
    return (
        f"{program.parameters:,} parameters on {mesh.size} × {mesh.devices.flat[0].device_kind}"
        f"{f' ({layout})' if layout else ''} in {precision}. Attention: {kernel}"
        f"{f' ({reason})' if reason else ''}."
    )


def fit(runs: Sequence[Run], stop: threading.Event) -> list[dict[str, Any]]:
    """Trains runs of one program to their results. Several runs step together, under `vmap`."""
    program = runs[0].program
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(program.mesh))
        for run in runs:
            run.open(stack)
        while going := [run for run in runs if run.result is None]:
            behind = min(going, key=lambda run: run.step)
            if _told_to_stop(stop, behind):
                for run in going:
                    run.save()
                stack.close()  # Waits for the saves, so that what follows is true.
                raise RunError(
                    f"Interrupted. {behind.name} is saved at step {behind.step}; "
                    "run the same command again to resume."
                )
            if len(going) == len(runs) > 1 and all(run.step == behind.step for run in going):
                states, batches = [r.state for r in runs], [r.next_batch() for r in runs]
                for run, outcome in zip(runs, program.step_together(states, batches), strict=True):
                    run.advance(outcome[0], outcome[1], len(runs))
            else:
                behind.advance(*program.step(behind.state, behind.next_batch()))
    return [run.result for run in runs if run.result is not None]


def _told_to_stop(stop: threading.Event, run: Run) -> bool:
    if jax.process_count() == 1:
        return stop.is_set()
    # One host's signal must stop them all at the same step. Asking makes them wait, so ask seldom.
    return run.step % run.job.config.train.log_every == 0 and hosts.anywhere(stop.is_set())
