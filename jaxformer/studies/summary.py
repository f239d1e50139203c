"""From a study's finished runs to the content of results.json, which every report is drawn from."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from jaxformer.config import FORMAT_VERSION
from jaxformer.studies import statistics

CURVE_POINTS = 100


@dataclasses.dataclass(frozen=True)
class VariantRuns:
    """What one variant's runs measured. Lists have one entry for each seed."""

    name: str
    changes: dict[str, Any]  # dotted key -> value
    parameters: int
    flops_per_token: float  # for training
    kv_cache_bytes: int | None  # for a token; None for classifiers
    values: list[float | None]  # the metric; None where the run diverged
    seconds: list[float]
    curves: list[list[tuple[int, float]]]  # (step, training loss)
    learning_rate: float
    sweep: dict[float, float | None] | None  # rate -> metric on the tuning seed
    failed_checks: list[str]


def best_rate(sweep: dict[float, float | None], higher_is_better: bool) -> float | None:
    """The rate that scored best, the lower on a tie, or None if every rate diverged."""
    scores = {rate: score for rate in sorted(sweep) if (score := _finite(sweep[rate])) is not None}
    pick = max if higher_is_better else min
    return pick(scores, key=scores.__getitem__) if scores else None


def summarise(
    variants: list[VariantRuns],
    *,
    name: str,
    metric: str,
    higher_is_better: bool,
    split: str,
    seeds: list[int],
    tuning_seed: int | None,
    margin: float | None,
    references: dict[str, float],
    notes: list[str],
    environment: dict[str, Any],
) -> dict[str, Any]:
    """The content of results.json, as strict JSON. The first variant is the baseline."""
    if any(len(variant.values) != len(seeds) for variant in variants):
        raise ValueError("Every variant needs one value for each seed.")
    if tuning_seed in seeds:
        raise ValueError(f"Seed {tuning_seed} chose the rates, so it cannot also judge them.")
    comparisons = statistics.compare(
        [variant.values for variant in variants], higher_is_better=higher_is_better, margin=margin
    )
    results = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "metric": metric,
        "higher_is_better": higher_is_better,
        "split": split,
        "seeds": seeds,
        "tuning_seed": tuning_seed,
        "margin": margin,
        "variants": [
            _row(variant, comparison, higher_is_better)
            for variant, comparison in zip(variants, comparisons, strict=True)
        ],
        "references": {label: _finite(score) for label, score in references.items()},
        "notes": notes,
        "environment": environment,
    }
    # The round trip makes this equal to what is read back from the file. Scores are finite by
    # now; an infinite setting in `changes` becomes the text "Infinity".
    return json.loads(json.dumps(results), parse_constant=str)


def _row(
    variant: VariantRuns, comparison: statistics.Comparison, higher_is_better: bool
) -> dict[str, Any]:
    sweep = variant.sweep or {}
    rates = sorted(sweep)
    at_edge = len(rates) > 1 and best_rate(sweep, higher_is_better) in (rates[0], rates[-1])
    return {
        "name": variant.name,
        "changes": variant.changes,
        "values": [_finite(value) for value in variant.values],
        **dataclasses.asdict(comparison),
        "failed_checks": variant.failed_checks,
        "parameters": int(variant.parameters),
        "flops_per_token": float(variant.flops_per_token),
        "kv_cache_bytes": variant.kv_cache_bytes,
        "seconds": float(np.mean(variant.seconds)) if variant.seconds else None,
        "learning_rate": variant.learning_rate,
        "sweep": [{"learning_rate": rate, "value": _finite(sweep[rate])} for rate in rates] or None,
        "rate_at_edge": at_edge,
        "curve": _curve(variant.curves),
    }


def _curve(curves: list[list[tuple[int, float]]]) -> dict[str, list[float]]:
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
