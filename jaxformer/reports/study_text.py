"""The words and formatted numbers that a study's table, page and figures have in common."""

import dataclasses
import json
import math
from typing import Any

Results = dict[str, Any]
Variant = dict[str, Any]

MISSING = "-"
_METRIC_NAMES = {"bleu": "BLEU", "chrf": "chrF", "macro_f1": "macro-F1"}
_SPLIT_NAMES = {"valid": "validation"}
_LEAK_CHECKS = {"causality", "padding", "batch"}


@dataclasses.dataclass(frozen=True)
class Row:
    """One variant, formatted. `marks` holds the numbers of its footnotes."""

    name: str
    changes: list[str]
    values: list[str]
    mean: str
    difference: str
    interval: str
    p_adjusted: str
    verdict: str
    warning: str
    marks: str
    parameters: str
    flops: str
    cache: str
    rate: str
    time: str


def metric_name(results: Results) -> str:
    """The metric as it is written in prose."""
    return _METRIC_NAMES.get(results["metric"], results["metric"].replace("_", " "))


def direction(results: Results) -> str:
    """Which way the metric improves."""
    return "higher is better" if results["higher_is_better"] else "lower is better"


def headline(results: Results) -> str:
    """What was measured, where, and how often."""
    count, split = len(results["seeds"]), _SPLIT_NAMES.get(results["split"], results["split"])
    seeds = f"{count} seeds" if count > 1 else "1 seed"
    return f"{metric_name(results)} on the {split} split ({direction(results)}), {seeds}"


def score(results: Results, value: float | None, sign: str = "") -> str:
    """A value of the metric, with enough decimals to show the study's narrowest interval."""
    if value is None:
        return MISSING
    if abs(value) >= 1e6:
        return f"{value:{sign}.2e}"
    variants = results["variants"]
    reaches = [(v["interval"][1] - v["interval"][0]) / 2 for v in variants if v["interval"]]
    sizes = reaches or [abs(v["difference"] or 0) for v in variants]
    finest = min((size for size in sizes if size), default=1.0)
    fewest = 2 if abs(variants[0]["mean"] or 0) >= 10 else 3
    return f"{value:{sign}.{min(max(fewest, -math.floor(math.log10(finest))), 6)}f}"


def rows(results: Results) -> list[Row]:
    """The formatted variants, in the study's order."""
    numbers = {remark: number for number, remark in enumerate(footnotes(results), 1)}
    formatted = []
    for variant in results["variants"]:
        marks = sorted(numbers[remark] for remark in remarks(results, variant))
        bounds = [score(results, bound, "+") for bound in variant["interval"] or ()]
        cache = variant["kv_cache_bytes"]
        formatted.append(
            Row(
                name=variant["name"],
                changes=settings(variant["changes"]),
                values=[
                    "diverged" if value is None else score(results, value)
                    for value in variant["values"]
                ],
                mean=score(results, variant["mean"]),
                difference=score(results, variant["difference"], "+"),
                interval=f"[{', '.join(bounds)}]" if bounds else MISSING,
                p_adjusted=_p_value(variant["p_adjusted"]),
                verdict=variant["verdict"],
                warning=_warning(variant["failed_checks"]),
                marks=f"[{','.join(map(str, marks))}]" if marks else "",
                parameters=f"{variant['parameters']:,}",
                flops=_abbreviate(variant["flops_per_token"]),
                cache=MISSING if cache is None else f"{cache:,} B",
                rate=f"{variant['learning_rate']:g}",
                time=_duration(variant["seconds"]),
            )
        )
    return formatted


def settings(changes: dict[str, Any]) -> list[str]:
    """Each change as `key=value`, the way the command line takes it."""
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in changes.items()
    ]


def remarks(results: Results, variant: Variant) -> list[str]:
    """What a reader must know before trusting this variant's row."""
    found = []
    if checks := variant["failed_checks"]:
        failed = f"{' and '.join(checks)} check{'s' if len(checks) > 1 else ''}"
        spoiled = "any comparison with it" if variant is results["variants"][0] else "its score"
        found.append(f"Failed the {failed}, so do not trust {spoiled}.")
    if variant["note"]:
        found.append(variant["note"])
    if variant["rate_at_edge"]:
        lowest = variant["learning_rate"] == variant["sweep"][0]["learning_rate"]
        end, beyond = ("lowest", "lower") if lowest else ("highest", "higher")
        found.append(
            f"Its best rate, {variant['learning_rate']:g}, is at the edge of the grid (the {end} "
            f"tried). A {beyond} one may do better."
        )
    return found


def footnotes(results: Results) -> list[str]:
    """Every distinct remark, in order of first use."""
    return list(dict.fromkeys(r for v in results["variants"] for r in remarks(results, v)))


def captions(results: Results) -> list[str]:
    """The sentences beneath the table that apply to all of it."""
    lines = []
    if references := results["references"]:
        scores = ", ".join(f"{name} {score(results, value)}" for name, value in references.items())
        lines.append(f"For scale: {scores}.")
    if any(variant["p_value"] is not None for variant in results["variants"]):
        lines.append(
            "Differences are from the baseline, paired by seed. The 95% intervals are unadjusted "
            "and cover seeds only; verdicts use Holm-adjusted p-values."
        )
    if results["margin"]:
        lines.append(f"Equivalent means within {results['margin']:g}, by a test of its own.")
    if any(variant["sweep"] for variant in results["variants"]):
        lines.append(f"Rates were chosen on seed {results['tuning_seed']}, which no verdict uses.")
    return lines + results["notes"]


def _warning(failed_checks: list[str]) -> str:
    if not failed_checks:
        return ""
    return "leaks" if _LEAK_CHECKS.intersection(failed_checks) else "failed a check"


def _p_value(p: float | None) -> str:
    if p is None:
        return MISSING
    # Rounding down keeps 0.0499, which earns a verdict, from showing as 0.050, which does not.
    return "<0.001" if p < 0.001 else f"{min(p, 0.049) if p < 0.05 else p:.3f}"


def _abbreviate(count: float) -> str:
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
