"""The one rule for a stored run whose trace is not today's: it must repeat what it recorded.

A library upgrade changes every trace and no result. So the run's first steps are trained again and
compared with its log, and its final weights, if it kept them, must score as they did.
"""

import contextlib
import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from jaxformer.config import RunConfig, from_dict, to_dict
from jaxformer.config.files import merge
from jaxformer.distributed import hosts
from jaxformer.errors import InputError
from jaxformer.nn.runtime import resolve
from jaxformer.runs.checkpoints import saved_steps
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.metrics import Row, read_rows
from jaxformer.runs.stored_model import read_joined
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.key import Record, Trace, began_with
from jaxformer.training.loop.meter import Meter, RunCounters
from jaxformer.training.loop.prefetch import Prefetcher
from jaxformer.training.optimizers import schedule
from jaxformer.training.prepared_run import PreparedRun

logger = logging.getLogger(__name__)

# Enough steps for the optimizer to show, and few enough that rounding has not yet grown.
_STEPS = 20
# The relative tolerance of a loss: in float32 on a CPU, and otherwise. A gradient's is 20 times it.
_EXACT, _ROUNDED = 2e-5, 2e-3


def still_holds(folder: RunFolder, run: PreparedRun, compiled: CompiledStep, trace: Trace) -> bool:
    """Whether the stored run, which has this one's settings, computed what this one does."""
    with jax.set_mesh(compiled.mesh):
        with hosts.together():
            record, rows, result = Record.read(folder), read_rows(folder.path), folder.result()
        if record.has(trace):
            return True
        # If nothing else has changed, the user's code has, perhaps in a way that shows only late.
        if trace.tracer in record.programs or record.tokens not in (None, trace.tokens):
            return False
        logger.info("Replaying the first steps of %s, which other code has traced.", folder.path)
        first, step = _as_it_began(folder, run, compiled)
        platforms = {result["hardware"]["platform"] if result else "cpu", jax.default_backend()}
        exact = platforms == {"cpu"} and resolve(first.config.runtime).precision == "float32"
        tolerance = _EXACT if exact else _ROUNDED
        # Without the folder that it started from, its first steps cannot be trained again.
        same = run.orphan or bool(run.trunk) or _repeats(rows, first, step, tolerance)
        rows = [row for row in rows if not run.trunk or row["step"] > run.trunk.step]
        same = same and (bool(folder.manifest().replanned) or _same_schedule(rows, first.config))
        return same and _scores_the_same(folder, result, first, step, tolerance)


def _as_it_began(
    folder: RunFolder, run: PreparedRun, compiled: CompiledStep
) -> tuple[PreparedRun, CompiledStep]:
    config = from_dict(RunConfig, merge(to_dict(run.config), began_with(folder)))
    if (config.train, resolve(config.runtime)) == (run.config.train, resolve(run.config.runtime)):
        return run, compiled
    task = type(run.task)(config, run.task.corpus)
    first = dataclasses.replace(run, config=config, task=task)
    return first, CompiledStep(config, task.model, compiled.mesh)


def _repeats(rows: list[Row], run: PreparedRun, compiled: CompiledStep, tolerance: float) -> bool:
    config, done = run.config, 0
    state = compiled.start(config.seed, config.optimizer.learning_rate, compiled.place(run.initial))
    meter = Meter(config, RunCounters(), 0)
    batches = Prefetcher(run.train_batches(compiled.sharder.shards), compiled.sharder, 0)
    with contextlib.closing(batches):
        for then in [row for row in rows if row["step"] <= _STEPS] or rows[:1]:
            for _ in range(then["step"] - done):
                state, metrics = compiled.step(state, next(batches))
                meter.add(jax.device_get(metrics), 1)
            now, done = meter.row(then["step"])[0], then["step"]
            bounds = {"loss": tolerance, "gradient_norm": 20 * tolerance}
            if not all(_close(now[key], then[key], bound) for key, bound in bounds.items()):
                return False
    return True


def _same_schedule(rows: list[Row], config: RunConfig) -> bool:
    """The first steps show only the warm-up, but the log has the whole schedule."""
    steps = np.array([max(row["step"] - 1 - row["skipped"], 0) for row in rows])
    now = schedule(config.optimizer, config.train.steps, steps)
    then = [row["learning_rate"] / config.optimizer.learning_rate for row in rows]
    return bool(np.allclose(now, then, atol=1e-4))


def _scores_the_same(
    folder: RunFolder, result: Any, run: PreparedRun, compiled: CompiledStep, tolerance: float
) -> bool:
    if not result or not result["valid"] or result["step"] not in saved_steps(folder.checkpoints):
        return True
    try:
        params = read_joined(folder.path, compiled.mesh)
    except InputError:  # Damaged weights say nothing about the code, and a result stands without.
        return True
    total, weight = run.task.total_loss(params, "valid", compiled.sharder)
    return _close(total / (weight or 1), result["valid"]["loss"], tolerance)


def _close(now: float, then: float | None, tolerance: float) -> bool:
    """The log has None for what was not finite."""
    if then is None:
        return not np.isfinite(now)
    return bool(np.isclose(now, then, rtol=tolerance, atol=1e-6))
