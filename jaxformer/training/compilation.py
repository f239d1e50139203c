"""Compiles a run's step in other threads, while this one gets on with starting the run."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxformer.distributed import cpu, hosts
from jaxformer.tasks import Task
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import PreparedRun

_CORES_FOR_A_COMPILATION = 2
_STEPS_TO_MEET_EVERY_SHAPE = 100


@contextlib.contextmanager
def ahead(compiled: CompiledStep, run: PreparedRun, steps: int) -> Iterator[None]:
    """Leaves `compiled.step` compiled for each shape of batch, where that saves time.

    steps: how many the run has left. JAX finds the result in its own cache.
    """
    forms = run.train_batches(compiled.sharder.shards).shapes
    threads = min(len(forms), cpu.cores() // _CORES_FOR_A_COMPILATION)
    worthwhile = len(forms) == 1 or (threads > 1 and steps >= _STEPS_TO_MEET_EVERY_SHAPE)
    # Hosts tune a GPU's kernels together, and so must compile in one order.
    if not (worthwhile and threads and steps) or hosts.count() > 1:
        yield
        return
    pool = ThreadPoolExecutor(threads)
    try:
        futures = []
        for form in forms:
            batch = compiled.abstract_batch({k: jax.ShapeDtypeStruct(*v) for k, v in form.items()})
            futures.append(pool.submit(compiled.step.lower(compiled.abstract_state, batch).compile))
        yield
        for chore in _chores(compiled, run.task):
            if not all(future.done() for future in futures):
                chore()
        for future in futures:
            future.result()
    finally:  # An error is reported without waiting for the compiler.
        pool.shutdown(wait=False, cancel_futures=True)


def _chores(compiled: CompiledStep, task: Task) -> Iterator[Callable[[], object]]:
    """What the first checkpoint, the evaluation and the figures would otherwise stop for."""
    yield lambda: importlib.import_module("orbax.checkpoint")
    if "valid" in task.corpus.splits:
        params = compiled.whole(compiled.abstract_state)
        yield lambda: task.compile_loss(params, "valid", compiled.sharder)
    yield lambda: importlib.import_module("jaxformer.reports.run_figures")
