"""`ablate --dry-run`: what a study would train and what that would cost. It writes nothing."""

import logging
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxformer.config.study import Study
from jaxformer.distributed import hosts
from jaxformer.errors import InputError
from jaxformer.planning.preflight import memory_needed
from jaxformer.runs import files
from jaxformer.studies import folder as stored
from jaxformer.studies.expansion import Size, Variant, choose_metric, expand_study
from jaxformer.studies.plan import as_json
from jaxformer.studies.planning import make_plans, with_paths
from jaxformer.studies.results import StudyRuns
from jaxformer.studies.shards import Shard
from jaxformer.training.compiled_step import CompiledStep

logger = logging.getLogger(__name__)

_TIMED_SECONDS = 1.0


def dry_run(name: str, study: Study, out: str | os.PathLike[str]) -> dict[str, Any]:
    """A row in `runs` for each variant at each size, and the `flops` and `seconds` yet to spend."""
    if hosts.count() > 1:
        raise InputError("A dry run times one machine. Run it on one host, without --distributed.")
    root = files.as_path(out)
    sizes, base = expand_study(study, root)
    stored.check_same_study(root, stored.base_identity(base))
    plans = make_plans(name, study, sizes, choose_metric(study.config, sizes))
    rows, seconds = list[dict[str, Any]](), 0.0
    for size, plan in zip(sizes, with_paths(plans, sizes, root, Shard(), True), strict=True):
        runs = StudyRuns(root, plan)
        left, wanted = runs.left(), runs.wanted()
        rates, compiling = _speed(size) if any(left.values()) else ([], 0.0)
        for variant, planned in zip(size.variants, plan.variants, strict=True):
            budget, count = variant.budget, left[variant.name]
            each = (budget.flops + _scoring_flops(variant)) * len(rates) / (sum(rates) or 1)
            seconds += (count * each + compiling) / len(rates) if count else 0
            rows.append(
                {
                    "size": size.name,
                    "name": variant.name,
                    "seeds": wanted[variant.name],
                    "learning_rates": plan.learning_rates if planned.rate_from is None else [],
                    "to_train": count,
                    "parameters": budget.parameters,
                    "steps": budget.steps,
                    "tokens": budget.tokens,
                    "epochs": budget.epochs,
                    "train_flops": budget.flops,
                    "memory_bytes": memory_needed(variant.job, variant.programs[0]),
                    "seconds": each or None,
                    "budget_changes": variant.budget_changes,
                }
            )
    return as_json(
        {
            "name": name,
            "dry_run": True,
            "runs": rows,
            "to_train": sum(row["to_train"] for row in rows),
            "flops": sum(row["to_train"] * row["train_flops"] for row in rows),
            "seconds": seconds,
            "max_seeds": study.config.seed_limit,
            "hardware": plans[0].environment["hardware"],
        }
    )


def _speed(size: Size) -> tuple[list[float], float]:
    """The FLOPs a second of each mesh while all of them train, and the seconds to compile."""
    logger.info("Timing a few steps%s.", "" if size.name is None else f" at the size {size.name!r}")
    first: dict[Any, tuple[Variant, CompiledStep]] = {}
    for variant in size.variants:
        for program in variant.programs:
            first.setdefault(program.mesh, (variant, program))
    compiled = threading.Barrier(len(first))

    def measure(variant: Variant, program: CompiledStep) -> tuple[float, float]:
        began = time.perf_counter()
        with jax.set_mesh(program.mesh):
            try:
                host_batch = variant.job.train_batches(program.mesh.size).batch(0)
                batch = program.sharder.put(host_batch)
                state, metrics = jax.block_until_ready(program.step(program.start(0, 0, {}), batch))
                compiling = time.perf_counter() - began
            finally:
                compiled.wait()
            began, steps = time.perf_counter(), 0
            while (spent := time.perf_counter() - began) < _TIMED_SECONDS or not steps:
                state, metrics = jax.block_until_ready(program.step(state, batch))
                steps += 1
        return steps * float(metrics["tokens"]) * variant.budget.flops_per_token / spent, compiling

    with ThreadPoolExecutor(len(first)) as pool:
        rates, compiling = zip(*pool.map(lambda pair: measure(*pair), first.values()), strict=True)
    # A variant also compiles its evaluation, which takes about half as long as its step.
    return list(rates), 1.5 * max(compiling)


def _scoring_flops(variant: Variant) -> float:
    """One forward pass over the held-out splits."""
    job, budget = variant.job, variant.budget
    train = job.config.train

    def steps_over(split: Any) -> float:
        sizes = {"batch_size": train.batch_size, "batch_tokens": train.batch_tokens}
        epoch = split.train_batches(**sizes, seed=0).steps_per_epoch
        # Generated data never repeats in training, but is scored on a fixed number of rows.
        return epoch if math.isfinite(epoch) else split.examples / train.batch_size

    steps = sum(steps_over(own) for name, own in job.task.corpus.splits.items() if name != "train")
    return steps * budget.tokens_per_step * budget.flops_per_token / 3
