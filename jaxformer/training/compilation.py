"""Compiles a run's functions in other threads, while this one gets on with the run."""

import contextlib
import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxformer.data.batches import Shapes
from jaxformer.tasks import Task
from jaxformer.training import cpu
from jaxformer.training.program import Program

_CORES_FOR_A_COMPILATION = 2
_STEPS_TO_MEET_EVERY_SHAPE = 100
# What the first checkpoint and the last figure would otherwise stop to import.
_NEEDED_LATER = ("orbax.checkpoint", "jaxformer.reports.run_figures")


@contextlib.contextmanager
def ahead(program: Program, forms: list[Shapes], steps: int) -> Iterator[None]:
    """Leaves `program.step` compiled for each form of batch, where that saves time.

    steps: how many the run has left. JAX finds the result in its own cache.
    """
    threads = min(len(forms), cpu.cores() // _CORES_FOR_A_COMPILATION)
    worthwhile = len(forms) == 1 or (threads > 1 and steps >= _STEPS_TO_MEET_EVERY_SHAPE)
    # Hosts tune a GPU's kernels together, and so must compile in one order.
    if not (worthwhile and threads and steps) or jax.process_count() > 1:
        yield
        return
    pool = ThreadPoolExecutor(threads)
    try:
        futures = []
        for form in forms:
            batch = program.abstract_batch({k: jax.ShapeDtypeStruct(*v) for k, v in form.items()})
            futures.append(pool.submit(program.step.lower(program.abstract_state, batch).compile))
        yield
        for module in _NEEDED_LATER:
            if not all(future.done() for future in futures):
                importlib.import_module(module)
        for future in futures:
            future.result()
    finally:  # An error is reported without waiting for the compiler.
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def loss_meanwhile(program: Program, task: Task) -> Iterator[None]:
    """Compiles the validation loss while a CPU trains.

    A small step leaves a core half idle. On an accelerator, tuning kernels would disturb training.
    """

    def work() -> None:
        with jax.set_mesh(program.mesh):
            task.compile_loss(program.abstract_state.params, "valid", program.feeder)

    with ThreadPoolExecutor(1) as pool:
        if "valid" in task.corpus.splits and program.on_cpu and jax.process_count() == 1:
            pool.submit(work)  # If it fails, so will the evaluation, which reports it.
        yield
