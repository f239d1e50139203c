"""A study from start to end: check, sweep the learning rates, run the seeds, and judge."""

import contextlib
import dataclasses
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from jaxformer.analysis.checks import quick_check
from jaxformer.analysis.costs import flops_per_token, kv_cache_bytes
from jaxformer.config import Settings, to_dict
from jaxformer.config.study import TUNING_SEED, Study
from jaxformer.distributed import hosts
from jaxformer.errors import InputError
from jaxformer.planning.preflight import preflight
from jaxformer.runs import files
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.results import environment
from jaxformer.studies import folder as stored
from jaxformer.studies.expansion import Variant, choose_metric, expand
from jaxformer.studies.fairness import unasked_differences
from jaxformer.studies.looks import Look
from jaxformer.studies.plan import Plan, PlannedVariant
from jaxformer.studies.results import StudyRuns, score
from jaxformer.studies.reuse import RunFinder
from jaxformer.studies.runner import Placed, Runner
from jaxformer.studies.shards import Shard, train_seeds
from jaxformer.studies.spreading import SpreadRunner
from jaxformer.studies.stored_runs import has_first_release_plugins
from jaxformer.studies.summary import controls
from jaxformer.training import agreement
from jaxformer.training.prepared_run import PreparedRun, prepare_run
from jaxformer.training.progress import Display
from jaxformer.training.signals import stop_requests

logger = logging.getLogger(__name__)

# How long a shard waits for the study's lock. A whole array may start at once.
_TURN_SECONDS = 600
_SUBSET_NOTE = (
    "This is a part of a larger study. Its p-values allow only for the comparisons shown here."
)


def run_study(
    name: str, study: Study, out: str | os.PathLike[str], progress: bool, shard: Shard | None = None
) -> dict[str, Any]:
    """Runs what `out` does not hold yet, and returns the content of results.json.

    A `shard` runs only its share. While other shares are missing, it returns only how many runs.
    """
    root, config = files.as_path(out), study.config
    variants, base = agreement.on_every_host(
        lambda: _prepare(study, root), lambda prepared: _facts(study, prepared[0], shard)
    )
    baseline = variants[0].job
    metric, seeds = choose_metric(config, variants), config.seed_list(baseline.config.seed)

    def describe(result: dict[str, Any]) -> str:
        value = score(result, config.split, metric)
        return "diverged" if value is None else f"{metric} {value:.4g}"

    with contextlib.ExitStack() as stack:
        with hosts.together():  # Before the lock, which would leave a file behind.
            stored.check_same_study(root, stored.base_identity(base))
        if shard is None:
            _lock(root, stack, 0)
        count = f"up to {len(seeds)}" if config.seed_limit else len(seeds)
        logger.info("Variants × seeds: %d × %s, in %s", len(variants), count, root)
        logger.info("The baseline has %s", preflight(baseline, variants[0].programs[0]))
        plan = _plan(name, study, base, variants, metric)
        with _turn(root, shard):
            plan, looks, subset = _set_up(out, study, base, variants, plan, shard or Shard())

        display, stop = stack.enter_context(Display(progress)), stack.enter_context(stop_requests())
        kind = SpreadRunner if hosts.count() > 1 else Runner
        runner = kind(display, stop, describe, config.batch_seeds, config.keep_weights)
        if shard is None:
            _train(root, plan, variants, runner)
        else:
            _train_share(root, plan, variants, runner, shard)

        with _turn(root, shard), hosts.together():
            runs = StudyRuns(root, plan)
            if shard and (missing := sum(map(len, runs.missing().values()))):
                return {"shard": str(shard), "missing_runs": missing}
            looks = runs.looks(looks)
            results = runs.results(looks, subset or ".")
            if hosts.is_primary():
                stored.write_looks(root, looks)
                stored.write_reports(root / subset if subset else root, results)
    return results


def _prepare(study: Study, root: epath.Path) -> tuple[list[Variant], PreparedRun]:
    """The variants, and the base run."""
    variants = expand(study.base, study.variants, roles_by_name=has_first_release_plugins(root))
    return variants, prepare_run(study.base) if variants[0].changes else variants[0].job


def _facts(study: Study, variants: list[Variant], shard: Shard | None) -> Settings:
    """What several hosts must have in common."""
    facts = to_dict(study.config) | {"variants": list(study.variants), "--shard": str(shard)}
    for variant in variants:
        own = agreement.run_facts(variant.job.config, variant.job.hashes)
        own["the number of devices"] = variant.programs[0].mesh.size
        facts |= {f"{key} of {variant.name!r}": value for key, value in own.items()}
    return facts


def _lock(root: epath.Path, stack: contextlib.ExitStack, wait: float) -> None:
    with hosts.together():
        if hosts.is_primary():
            stack.enter_context(files.exclusive(root, wait=wait))


@contextlib.contextmanager
def _turn(root: epath.Path, shard: Shard | None) -> Iterator[None]:
    """Shards hold the study's lock only to write its own files. Each run has a lock of its own."""
    with contextlib.ExitStack() as stack:
        if shard:
            _lock(root, stack, _TURN_SECONDS)
        yield


def _set_up(
    out: str | os.PathLike[str],
    study: Study,
    base: PreparedRun,
    variants: list[Variant],
    plan: Plan,
    shard: Shard,
) -> tuple[Plan, list[Look], str | None]:
    """Writes the plan. Returns it with its runs placed, the earlier looks, and any subset."""
    root = files.as_path(out)
    with hosts.together():
        stored.check_same_study(root, stored.base_identity(base))
        looks, subset = stored.read_looks(root), stored.subset_folder(root, study, plan.seeds)
    with hosts.together():
        if hosts.is_primary():
            stored.pin_base(root, stored.base_identity(base))
            stored.write_looks(root, looks)
    with hosts.together():
        if not (root / "study.json").exists():
            raise InputError(
                f"This host cannot see {root}, which process 0 has made. "
                "Give --out a bucket, or a disk that all the hosts share."
            )
    folder = root / subset if subset else root
    shown = os.path.join(os.fspath(out), subset) if subset else os.fspath(out)
    plan = dataclasses.replace(plan, command=_command(shown, out, variants))
    if subset:
        logger.warning("This is a part of the study, so its reports go to %s.", folder)
        plan = dataclasses.replace(plan, notes=[*plan.notes, _SUBSET_NOTE])
    plan = _with_paths(plan, variants, RunFinder(root, variants), shard)
    with hosts.together():
        if hosts.is_primary():
            if not subset:
                stored.keep_earlier_report(root, study, plan.seeds)
            stored.write_plan(folder, study, plan)
    return plan, looks, subset


def _train(root: epath.Path, plan: Plan, variants: list[Variant], runner: Runner) -> None:
    """Sweeps the learning rates, and then runs seeds until the scores ask for no more."""
    each = list(zip(variants, plan.variants, strict=True))
    if plan.learning_rates:
        logger.info("Choosing each variant's learning rate on the seed %d.", TUNING_SEED)
        runner.complete([(v, _tuning_runs(root, plan, v, planned)) for v, planned in each])

    # With fixed seeds this is one round. With `seeds: auto`, each round's scores decide the next.
    done: dict[str, list[int]] = {}
    while True:
        with hosts.together():
            runs = StudyRuns(root, plan)
        if (wanted := runs.wanted()) == done:
            return
        if done:
            more = [name for name in wanted if wanted[name] != done[name]]
            logger.info("Open comparisons need more seeds of %s.", ", ".join(map(repr, more)))
        work = [(v, _seed_runs(root, runs, v, planned, wanted[v.name])) for v, planned in each]
        runner.complete(work, quiet=bool(done))
        done = wanted


def _train_share(
    root: epath.Path, plan: Plan, variants: list[Variant], runner: Runner, shard: Shard
) -> None:
    """As `_train`, for the runs of one shard."""
    names = shard.seeds(plan)
    own = [pair for pair in zip(variants, plan.variants, strict=True) if pair[0].name in names]
    runner.complete([(v, _tuning_runs(root, plan, v, planned)) for v, planned in own])
    with hosts.together():
        swept = StudyRuns(root, plan)

    def unsettled() -> list[str]:  # Other shards keep adding runs, so one host's view decides.
        return hosts.exchange(StudyRuns(root, plan).unsettled())[0]

    def train(seeds: dict[str, list[int]]) -> None:
        work = [(v, _seed_runs(root, swept, v, at, seeds.get(v.name, []))) for v, at in own]
        runner.complete(work, quiet=bool(plan.max_seeds))

    train_seeds(shard, plan, unsettled, train)


def _tuning_runs(
    root: epath.Path, plan: Plan, variant: Variant, planned: PlannedVariant
) -> list[Placed]:
    trials = zip(plan.learning_rates, planned.tuning_runs, strict=True)
    return [(variant.job.varied(TUNING_SEED, rate), RunFolder(root / at)) for rate, at in trials]


def _seed_runs(
    root: epath.Path, runs: StudyRuns, variant: Variant, planned: PlannedVariant, seeds: list[int]
) -> list[Placed]:
    if (rate := runs.learning_rate(planned)) is None:
        return []
    paths = runs.paths(planned)
    return [(variant.job.varied(seed, rate), RunFolder(root / paths[seed])) for seed in seeds]


def _with_paths(plan: Plan, variants: list[Variant], finder: RunFinder, shard: Shard) -> Plan:
    """The plan with a place for every run that it may need, whichever rates the sweep chooses."""
    share = shard.seeds(plan)

    def placed(variant: Variant, planned: PlannedVariant) -> PlannedVariant:
        def path(seed: int, rate: float) -> str:
            own = variant.name in share and seed in (TUNING_SEED, *share[variant.name])
            return finder.locate(variant, variant.job.varied(seed, rate), own)

        rates = plan.learning_rates or [planned.learning_rate]
        return dataclasses.replace(
            planned,
            tuning_runs=[path(TUNING_SEED, rate) for rate in plan.learning_rates],
            runs=[[path(seed, rate) for seed in plan.seeds] for rate in rates],
            warnings=[*planned.warnings, *finder.warnings[variant.name]],
        )

    return dataclasses.replace(plan, variants=list(map(placed, variants, plan.variants)))


def _plan(name: str, study: Study, base: PreparedRun, variants: list[Variant], metric: str) -> Plan:
    """The plan, with every variant checked, and as yet no command and no run placed."""
    config, baseline = study.config, variants[0].job
    notes = list(dict.fromkeys(note for v in variants for note in v.job.task.corpus.notes))
    baseline.task.corpus.report_origins()
    for note in notes:
        logger.warning("%s", note)
    control = controls({variant.name: study.against.get(variant.name) for variant in variants})
    unasked = unasked_differences(variants, control)
    references = baseline.task.references(config.split)
    return Plan(
        name=name,
        metric=metric,
        higher_is_better=baseline.task.metrics[metric],
        split=config.split,
        seeds=config.seed_list(baseline.config.seed),
        max_seeds=config.seed_limit,
        margin=config.margin,
        learning_rates=sorted(config.learning_rates or ()),
        grid=study.grid,
        base=to_dict(base.config),
        command="",
        references=files.finite({n: of[metric] for n, of in references.items() if metric in of}),
        notes=notes,
        environment=environment(variants[0].programs[0].mesh),
        variants=[
            PlannedVariant(
                name=variant.name,
                changes=variant.changes,
                against=study.against.get(variant.name),
                steps=variant.job.config.train.steps,
                learning_rate=variant.job.config.optimizer.learning_rate,
                parameters=int(variant.programs[0].parameters),
                flops_per_token=float(
                    flops_per_token(variant.job.task.model, variant.job.config.length)
                ),
                kv_cache_bytes=kv_cache_bytes(variant.job.task.model),
                failed_checks=_check(variant),
                warnings=unasked.get(variant.name, []),
            )
            for variant in variants
        ],
    )


def _check(variant: Variant) -> list[str]:
    with jax.default_device(jax.local_devices()[0]):
        failed = quick_check(variant.job.task.model)
    if failed:
        logger.warning(
            "The variant %r fails these checks: %s. `jaxformer check` says why.",
            *(variant.name, ", ".join(failed)),
        )
    return failed


def _command(folder: str, out: str | os.PathLike[str], variants: list[Variant]) -> str:
    """What trains the same study again in a new folder, from the present working directory."""
    words = ["jaxformer", "ablate", os.path.join(folder, "study.yaml")]
    if any(variant.job.computation for variant in variants):
        loaded = [name for name in list(sys.modules) if name.startswith("jaxformer_plugin_")]
        for path in [sys.modules[name].__file__ for name in loaded] or ["FILE.py"]:
            words += ["--plugin", str(path)]
    return shlex.join([*words, "--out", f"{os.fspath(out).rstrip('/')}-again"])
