"""A study from start to end: check, sweep the rates, run the seeds, and judge."""

import contextlib
import logging
import os
from typing import Any

import jax

from jaxformer.analysis.checks import quick_check
from jaxformer.analysis.costs import flops_per_token, kv_cache_bytes
from jaxformer.config import Settings
from jaxformer.config.study import TUNING_SEED, StudyConfig
from jaxformer.distributed import hosts
from jaxformer.planning.preflight import preflight
from jaxformer.runs import files
from jaxformer.runs.metrics import read_rows
from jaxformer.runs.results import environment
from jaxformer.studies.expansion import Variant, choose_metric, expand
from jaxformer.studies.folder import base_identity, check_same_study, write_reports, write_study
from jaxformer.studies.runner import Runner
from jaxformer.studies.summary import VariantRuns, best_rate, summarise
from jaxformer.training.prepared_run import PreparedRun, prepare_run
from jaxformer.training.progress import Display
from jaxformer.training.signals import stop_requests

logger = logging.getLogger(__name__)


def run_study(
    name: str,
    study: StudyConfig,
    base: Settings,
    changes: dict[str, Settings],
    out: str | os.PathLike[str],
    progress: bool,
) -> dict[str, Any]:
    """Runs what `out` does not hold yet, and returns the content of results.json."""
    folder = files.as_path(out)
    variants = expand(base, changes)
    baseline = variants[0].job
    metric, seeds = choose_metric(study, variants), study.seed_list(baseline.config.seed)
    higher_is_better = baseline.task.metrics[metric]
    identity = base_identity(prepare_run(base) if variants[0].changes else baseline)
    notes = list(dict.fromkeys(note for v in variants for note in v.job.task.corpus.notes))

    def describe(result: dict[str, Any]) -> str:
        value = _score(result, study.split, metric)
        return "diverged" if value is None else f"{metric} {value:.4g}"

    with contextlib.ExitStack() as stack:
        with hosts.together():
            check_same_study(folder, identity)
        with hosts.together():
            if hosts.is_primary():
                stack.enter_context(files.exclusive(folder))
                write_study(folder, identity, study, base, changes)
        for note in notes:
            logger.warning("%s", note)
        logger.info("Variants × seeds: %d × %d, in %s", len(variants), len(seeds), folder)
        logger.info("The baseline has %s", preflight(baseline, variants[0].programs[0]))
        faults = {variant.name: _check(variant) for variant in variants}

        display, stop = stack.enter_context(Display(progress)), stack.enter_context(stop_requests())
        runner = Runner(folder, display, stop, describe, study.batch_seeds)
        sweeps = _sweep(runner, variants, sorted(study.learning_rates or ()), metric)
        jobs: dict[str, list[PreparedRun]] = {}
        for variant in variants:
            rate: float | None = variant.job.config.optimizer.learning_rate
            if sweeps:
                rate = best_rate(sweeps[variant.name], higher_is_better)
            jobs[variant.name] = [variant.job.varied(s, rate) for s in seeds] if rate else []
        runner.complete([(variant, jobs[variant.name]) for variant in variants])

        def collect(variant: Variant) -> VariantRuns:
            own, model = jobs[variant.name], variant.job.task.model
            folders = [runner.run_folder(variant, job) for job in own]
            outcomes: list[Any] = [run.result() for run in folders]
            return VariantRuns(
                name=variant.name,
                changes=variant.changes,
                parameters=variant.programs[0].parameters,
                flops_per_token=flops_per_token(model, variant.job.config.length),
                kv_cache_bytes=kv_cache_bytes(model),
                values=[_score(r, study.split, metric) for r in outcomes] or [None] * len(seeds),
                seconds=[result["seconds"] for result in outcomes],
                curves=[
                    [
                        (row["step"], row["loss"])
                        for row in read_rows(run.path)
                        if row["loss"] is not None
                    ]
                    for run in folders
                ],
                learning_rate=(own or [variant.job])[0].config.optimizer.learning_rate,
                sweep=sweeps.get(variant.name),
                failed_checks=faults[variant.name],
            )

        references = baseline.task.references(study.split)
        results = summarise(
            [collect(variant) for variant in variants],
            name=name,
            metric=metric,
            higher_is_better=higher_is_better,
            split=study.split,
            seeds=seeds,
            tuning_seed=TUNING_SEED if sweeps else None,
            margin=study.margin,
            references={n: scores[metric] for n, scores in references.items() if metric in scores},
            notes=notes,
            environment=environment(variants[0].programs[0].mesh),
        )
        with hosts.together():
            if hosts.is_primary():
                write_reports(folder, results)
    return results


def _check(variant: Variant) -> list[str]:
    with jax.default_device(jax.local_devices()[0]):
        failed = quick_check(variant.job.task.model)
    if failed:
        logger.warning(
            "The variant %r fails these checks: %s. `jaxformer check` says why.",
            *(variant.name, ", ".join(failed)),
        )
    return failed


def _sweep(
    runner: Runner, variants: list[Variant], rates: list[float], metric: str
) -> dict[str, dict[float, float | None]]:
    """Each variant's validation score at each rate, on the tuning seed."""
    if not rates:
        return {}
    logger.info("Choosing each variant's rate on the seed %d.", TUNING_SEED)
    wanted = [(v, [v.job.varied(TUNING_SEED, rate) for rate in rates]) for v in variants]
    runner.complete(wanted)
    return {
        variant.name: {
            rate: _score(runner.run_folder(variant, job).result(), "valid", metric)
            for rate, job in zip(rates, jobs, strict=True)
        }
        for variant, jobs in wanted
    }


def _score(result: Any, split: str, metric: str) -> float | None:
    return result[split][metric] if result["status"] == "finished" else None
