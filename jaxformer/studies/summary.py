"""From a study's runs to the content of results.json, which every report is drawn from."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxformer.config.variants import Grid
from jaxformer.studies import statistics
from jaxformer.studies.effects import effects
from jaxformer.studies.statistics import Comparison, Pair, Rules

CURVE_POINTS = 100
Curve = list[tuple[int, float]]
# By variant, and then by seed: the metric, or None where the run diverged.
Scores = Mapping[str, Mapping[int, float | None]]
# By variant: its weight in a difference. A row is its own score minus its control's.
Contrast = dict[str, float]


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What one ended run measured."""

    seed: int
    value: float | None  # the metric; None if the run diverged
    seconds: float
    path: str = ""  # within the study's folder
    tokens: int = 0
    skipped_steps: int = 0
    curve: Curve = dataclasses.field(default_factory=list)  # (step, training loss)
    valid_curve: Curve = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class VariantRuns:
    """A variant, and those of its runs that have ended."""

    name: str
    changes: dict[str, Any]  # dotted key -> value
    parameters: int | None
    flops_per_token: float | None  # for training
    kv_cache_bytes: int | None  # for a token; None for classifiers
    steps: int
    learning_rate: float
    runs: list[RunRecord]
    against: str | None = None  # None for the first variant, the baseline
    sweep: dict[float, float | None] | None = None  # rate -> metric on the tuning seed
    failed_checks: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    budget_changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    epochs: float | None = None
    rate_from: str | None = None  # the size at which `sweep` was made, if not at its own


def best_rate(sweep: dict[float, float | None], higher_is_better: bool) -> float | None:
    """The rate that scored best, the lower on a tie, or None if every rate diverged."""
    scores = {rate: score for rate in sorted(sweep) if (score := _finite(sweep[rate])) is not None}
    pick = max if higher_is_better else min
    return pick(scores, key=scores.__getitem__) if scores else None


def controls(against: Mapping[str, str | None]) -> dict[str, str]:
    """Each variant's control: the one that it names, or else the first, which has none."""
    first, *others = against
    return {name: against[name] or first for name in others}


def families(
    control: dict[str, str], grid: Grid, cells: dict[str, dict[str, Any]]
) -> tuple[list[Contrast], list[Contrast]]:
    """The rows, and a grid's effects. Each of the two has error rates of its own."""
    rows = [{name: 1.0, other: -1.0} for name, other in control.items()]
    return rows, [effect.weights for effect in effects(grid, cells)]


def seeds_wanted(
    scores: Scores, contrasts: Sequence[list[Contrast]], seeds: list[int], rules: Rules
) -> dict[str, list[int]]:
    """The seeds that each variant must have, as far as these scores can tell.

    Under `seeds: auto` that grows as runs end, for as long as the variant is in an open comparison.
    """
    counts = dict.fromkeys(scores, statistics.FIRST_LOOK if rules.max_seeds else len(seeds))
    for family in contrasts if rules.max_seeds else ():
        pairs = [_pair(scores, contrast, seeds, unbroken=True) for contrast in family]
        for contrast, count in zip(family, statistics.seeds_to_spend(pairs, rules), strict=True):
            counts |= {name: max(counts[name], count) for name in contrast}
    return {name: seeds[:count] for name, count in counts.items()}


def summarise(
    variants: list[VariantRuns],
    rules: Rules,
    seeds: list[int],
    *,
    grid: Grid | None = None,
    replay: bool = True,
) -> dict[str, Any]:
    """The `variants` and `effects` of results.json. The first variant is the baseline.

    replay: under `seeds: auto`, judge each comparison on the seeds that it had when it closed.
    Otherwise it is judged on every seed that its variants share.
    """
    scores = {v.name: {run.seed: _finite(run.value) for run in v.runs} for v in variants}
    cells = {variant.name: variant.changes for variant in variants}
    control = controls({variant.name: variant.against for variant in variants})

    def judge(family: list[Contrast]) -> list[tuple[Comparison, Pair]]:
        pairs = [_pair(scores, contrast, seeds) for contrast in family]
        if replay and rules.max_seeds:
            counts = statistics.seeds_to_spend(pairs, rules)
            pairs = [pair[:, :count] for pair, count in zip(pairs, counts, strict=True)]
        return list(zip(statistics.judge(pairs, rules), pairs, strict=True))

    compared, measured = map(judge, families(control, grid or {}, cells))
    compared.insert(0, (Comparison("baseline"), np.empty((2, 0))))
    return {
        "variants": [
            _row(variant, control.get(variant.name), comparison, pair, rules)
            for variant, (comparison, pair) in zip(variants, compared, strict=True)
        ],
        "effects": [
            {"factors": effect.factors, "levels": effect.levels} | _effect(*found)
            for effect, found in zip(effects(grid or {}, cells), measured, strict=True)
        ],
    }


def _pair(scores: Scores, contrast: Contrast, seeds: list[int], unbroken: bool = False) -> Pair:
    """Both sides of a difference, on the seeds that all of its variants have.

    unbroken: only up to the first seed that one of them lacks.
    """
    has = [all(seed in scores[name] for name in contrast) for seed in seeds]
    shared = np.array(seeds)[np.logical_and.accumulate(has) if unbroken else has].tolist()
    pair = np.zeros((2, len(shared)))
    for name, weight in contrast.items():
        pair[int(weight < 0)] += abs(weight) * np.array([scores[name][s] for s in shared], float)
    return pair


def _differences(pair: Pair) -> list[float | None]:
    return [_finite(difference) for difference in pair[0] - pair[1]]


def _effect(comparison: Comparison, pair: Pair) -> dict[str, Any]:
    found = dataclasses.asdict(comparison) | {"differences": _differences(pair)}
    if not np.isfinite(pair).all():
        found["note"] = "A cell of the grid diverged, so this effect cannot be measured."
    return {key: value for key, value in found.items() if key != "mean"}


def _row(
    variant: VariantRuns, control: str | None, comparison: Comparison, pair: Pair, rules: Rules
) -> dict[str, Any]:
    runs, sweep = variant.runs, variant.sweep or {}
    values = [_finite(run.value) for run in runs]
    comparison = statistics.with_mean(comparison, np.array(values, float))
    has_deviation = comparison.mean is not None and len(runs) > 1
    rates = sorted(sweep)
    best = best_rate(sweep, rules.higher_is_better)
    tokens = float(np.mean([run.tokens for run in runs])) if runs else None
    return {
        "name": variant.name,
        "changes": variant.changes,
        "against": control,
        "seeds": [run.seed for run in runs],
        "values": values,
        **dataclasses.asdict(comparison),
        "standard_deviation": float(np.array(values).std(ddof=1)) if has_deviation else None,
        "differences": _differences(pair),
        "failed_checks": variant.failed_checks,
        "skipped_steps": sum(run.skipped_steps for run in runs),
        "warnings": [*_skipped_warning(variant), *variant.warnings],
        "parameters": variant.parameters,
        "flops_per_token": variant.flops_per_token,
        "kv_cache_bytes": variant.kv_cache_bytes,
        "budget_changes": variant.budget_changes,
        "steps": variant.steps,
        "epochs": variant.epochs,
        "tokens": tokens,
        "train_flops": tokens and variant.flops_per_token and tokens * variant.flops_per_token,
        "seconds": float(np.mean([run.seconds for run in runs])) if runs else None,
        "learning_rate": variant.learning_rate,
        "sweep": [{"learning_rate": rate, "value": _finite(sweep[rate])} for rate in rates] or None,
        "rate_from": variant.rate_from,
        "rate_at_edge": len(rates) > 1 and best in (rates[0], rates[-1]),
        "curve": _curve([run.curve for run in runs]),
        "valid_curve": _curve([run.valid_curve for run in runs]),
        "runs": [run.path for run in runs],
        "each_run": {
            key: [getattr(run, key) for run in runs]
            for key in ("skipped_steps", "tokens", "seconds")
        },
    }


def _skipped_warning(variant: VariantRuns) -> list[str]:
    """A run that diverged already says so. One that went on trained for less than it seems to."""
    hit = [run for run in variant.runs if run.skipped_steps and _finite(run.value) is not None]
    if not hit:
        return []
    counts = ", ".join(f"{run.skipped_steps} on seed {run.seed}" for run in hit)
    return [
        f"Skipped steps whose loss or gradient was not finite: of {variant.steps:,} steps, "
        f"{counts}. Its score is that of an unstable, shorter training."
    ]


def _curve(curves: list[Curve]) -> dict[str, list[float]]:
    """The mean, lowest and highest seed, each first averaged over a stretch of logged steps."""
    runs = [{step: loss for step, loss in run if _finite(loss) is not None} for run in curves]
    steps = sorted({step for run in runs for step in run})
    size = max(1, math.ceil(len(steps) / CURVE_POINTS))
    curve: dict[str, list[float]] = {"steps": [], "mean": [], "low": [], "high": []}
    for start in range(0, len(steps), size):
        stretch = steps[start : start + size]
        losses = [
            np.mean(logged)
            for run in runs
            if (logged := [run[step] for step in stretch if step in run])
        ]
        curve["steps"].append(int(stretch[-1]))
        for key, loss in (("mean", np.mean(losses)), ("low", min(losses)), ("high", max(losses))):
            curve[key].append(float(f"{loss:.5g}"))
    return curve


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
