"""Verdicts from per-seed scores: paired t tests, Holm's correction and the seeds still needed.

docs/statistics.md explains the method and its limits.
"""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import special, stats

ALPHA = 0.05
POWER = 0.8
# A spread measured on a few seeds cannot support a forecast much longer than this.
MAX_SEEDS = 100

Verdict = Literal["baseline", "better", "worse", "equivalent", "inconclusive", "diverged"]
Scores = Sequence[float | None]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One variant against the baseline. Whatever the scores cannot support is None."""

    verdict: Verdict
    mean: float | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    p_adjusted: float | None = None
    p_equivalence: float | None = None
    p_equivalence_adjusted: float | None = None
    seeds_needed: int | None = None
    note: str | None = None


@dataclasses.dataclass(frozen=True)
class _Test:
    """A paired test before any correction. A spread of 0 means that t is undefined."""

    difference: float
    spread: float
    interval: tuple[float, float] | None
    p_value: float
    p_equivalence: float
    note: str | None = None


def compare(
    scores: Sequence[Scores], *, higher_is_better: bool, margin: float | None = None
) -> list[Comparison]:
    """Judges `scores[variant][seed]` against the first variant. None marks a diverged run."""
    if len({len(row) for row in scores}) != 1 or len(scores[0]) == 0:
        raise ValueError("Every variant needs one score for each of the same seeds.")
    rows = np.array(scores, dtype=float)
    finished = np.isfinite(rows).all(axis=1)
    seeds = rows.shape[1]
    tests = {
        index: _paired_test(rows[index], rows[0], margin or 0.0)
        for index in range(1, len(rows))
        if finished[0] and finished[index] and seeds > 1
    }
    differs = dict(zip(tests, holm([test.p_value for test in tests.values()]), strict=True))
    within = dict(zip(tests, holm([test.p_equivalence for test in tests.values()]), strict=True))
    # Holm's method spends no error rate on hypotheses that it has already rejected.
    open_counts = (
        sum(p >= ALPHA for p in differs.values()),
        sum(p >= ALPHA for p in within.values()),
    )

    def judge(index: int) -> Comparison:
        row = rows[index]
        if not finished[index]:
            # A mean of the surviving seeds would flatter an unstable variant.
            lost = np.count_nonzero(~np.isfinite(row))
            return Comparison("diverged", note=f"Diverged on {lost} of {seeds} seeds.")
        mean = float(row.mean())
        if index == 0:
            return Comparison("baseline", mean)
        if not finished[0]:
            note = "The baseline diverged, so there is nothing to compare with."
            return Comparison("inconclusive", mean, note=note)
        if seeds == 1:
            note = "One seed cannot tell a difference from chance. Run at least 3 for a verdict."
            return Comparison("inconclusive", mean, float(row[0] - rows[0, 0]), note=note)

        test = tests[index]
        verdict: Verdict
        note, needed = test.note or "", None
        if within[index] < ALPHA:
            verdict = "equivalent"
            if differs[index] < ALPHA:
                note += " The difference is real, but smaller than the margin."
        elif differs[index] < ALPHA:
            verdict = "better" if (test.difference > 0) == higher_is_better else "worse"
            if margin and abs(test.difference) < margin:
                note += " The difference is real, but may be smaller than the margin."
        else:
            verdict = "inconclusive"
            if test.spread:
                needed = seeds_needed(test.difference, test.spread, seeds, margin, *open_counts)
                note = (
                    f"About {needed} seeds in all would likely settle it."
                    if needed
                    else f"Settling it would take more than {max(MAX_SEEDS, seeds)} seeds."
                )
        return Comparison(
            verdict=verdict,
            mean=mean,
            difference=test.difference,
            interval=test.interval,
            p_value=test.p_value,
            p_adjusted=differs[index],
            p_equivalence=test.p_equivalence if margin else None,
            p_equivalence_adjusted=within[index] if margin else None,
            seeds_needed=needed,
            note=note.strip() or None,
        )

    return [judge(index) for index in range(len(rows))]


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment, in the order given."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1.0)
    return adjusted.tolist()


def seeds_needed(
    difference: float,
    spread: float,
    seeds: int,
    margin: float | None = None,
    difference_tests: int = 1,
    equivalence_tests: int = 1,
) -> int | None:
    """The fewest seeds, above `seeds`, at which a verdict has a chance of POWER.

    Takes the observed mean and standard deviation of the differences to be the true ones, and
    divides ALPHA among the tests of each kind. None means more than MAX_SEEDS.
    """
    size = abs(difference)

    def power(distance: float, level: float, count: int) -> float:
        # Power is 1 long before this cap, beyond which the series may fail to converge.
        shift = min(distance / spread * math.sqrt(count), 1e3)
        return float(stats.nct.sf(special.stdtrit(count - 1, 1 - level), count - 1, shift))

    def enough(count: int) -> bool:
        if power(size, ALPHA / 2 / difference_tests, count) >= POWER:
            return True
        if not margin or size >= margin:
            return False
        # Both one-sided tests must pass. This bound on that chance is tight when it is high.
        level = ALPHA / equivalence_tests
        return power(margin - size, level, count) + power(margin + size, level, count) - 1 >= POWER

    counts = range(seeds + 1, MAX_SEEDS + 1)
    if not counts or not enough(counts[-1]):
        return None
    return counts[bisect.bisect_left(counts, True, key=enough)]


def _paired_test(scores: np.ndarray, baseline: np.ndarray, margin: float) -> _Test:
    differences = scores - baseline
    seeds = len(differences)
    difference, spread = float(differences.mean()), float(differences.std(ddof=1))
    # 0.3 - 0.2 and 0.2 - 0.1 differ in the last bit, which must not pass for a measured spread.
    rounding = 1e-12 * float(np.abs([scores, baseline]).max())

    if spread > rounding:
        error = spread / math.sqrt(seeds)
        reach = float(special.stdtrit(seeds - 1, 1 - ALPHA / 2)) * error
        return _Test(
            difference,
            spread,
            interval=(difference - reach, difference + reach),
            p_value=2 * float(special.stdtr(seeds - 1, -abs(difference) / error)),
            # Of the two one-sided tests, the one against the nearer bound has the larger p.
            # Without a margin this is at least 0.5, so nothing is found equivalent.
            p_equivalence=float(special.stdtr(seeds - 1, (abs(difference) - margin) / error)),
        )
    if abs(difference) > rounding:
        # A coarse metric can repeat a difference by luck, and t would then claim certainty.
        note = "Every seed gave the same difference, so a sign test stands in for the t test."
        inside = 0.5**seeds if abs(difference) < margin else 1.0
        return _Test(difference, 0.0, None, 2 * 0.5**seeds, inside, note)
    if np.ptp(baseline) > rounding:
        note = "Identical to the baseline on every seed. Check that the change has any effect."
        return _Test(0.0, 0.0, (0.0, 0.0), 1.0, 0.0 if margin else 1.0, note)
    note = "Every run here and in the baseline scored the same, so the metric cannot part them."
    return _Test(0.0, 0.0, None, 1.0, 1.0, note)
