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

from jaxformer.studies.sequential import FIRST_LOOK, nominal_level, repeated_p_value

ALPHA = 0.05
POWER = 0.8
# A standard deviation measured on a few seeds cannot support a forecast much longer than this.
MAX_SEEDS = 100

Verdict = Literal["baseline", "better", "worse", "equivalent", "inconclusive", "diverged"]
Scores = Sequence[float | None]
# [2, seeds]: a variant's scores above its control's, with NaN for a run that diverged.
Pair = np.ndarray


@dataclasses.dataclass(frozen=True)
class Rules:
    """How a study's scores are judged.

    resolution: the step of a coarse metric, such as one over the examples for accuracy.
    max_seeds: set if the study may stop after any seed up to this many.
    """

    higher_is_better: bool
    margin: float | None = None
    resolution: float = 0.0
    max_seeds: int | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One variant against its control. Whatever the scores cannot support is None."""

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
    """A paired test before Holm's correction. A deviation of 0 means that t is undefined."""

    difference: float
    deviation: float = 0.0
    interval: tuple[float, float] | None = None
    p_value: float = 1.0
    p_equivalence: float = 1.0
    note: str = ""


def compare(
    scores: Sequence[Scores], *, higher_is_better: bool, margin: float | None = None
) -> list[Comparison]:
    """Judges `scores[variant][seed]` against the first variant. None marks a diverged run."""
    if len({len(row) for row in scores}) != 1 or len(scores[0]) == 0:
        raise ValueError("Every variant needs one score for each of the same seeds.")
    rows = np.array(scores, dtype=float)
    pairs = [np.stack([row, rows[0]]) for row in rows[1:]]
    found = [Comparison("baseline"), *judge(pairs, Rules(higher_is_better, margin))]
    return list(map(with_mean, found, rows))


def with_mean(comparison: Comparison, scores: np.ndarray) -> Comparison:
    """The comparison with the mean of the variant's own scores, unless one of its runs diverged."""
    if lost := np.count_nonzero(~np.isfinite(scores)):
        # A mean of the surviving seeds would flatter an unstable variant.
        return Comparison("diverged", note=f"Diverged on {lost} of {len(scores)} seeds.")
    return dataclasses.replace(comparison, mean=float(scores.mean()) if len(scores) else None)


def judge(pairs: Sequence[Pair], rules: Rules) -> list[Comparison]:
    """A verdict on each pair, with the error rates held over all of them together."""
    tests = {i: _test(pair, rules) for i, pair in enumerate(pairs) if np.isfinite(pair).all()}
    differs, within = _adjusted(tests)
    # Holm's method spends no error rate on hypotheses that it has already rejected.
    open_counts = [sum(p >= ALPHA for p in family.values()) for family in (differs, within)]
    margin = rules.margin

    def verdict_on(index: int) -> Comparison:
        seeds = pairs[index].shape[1]
        if index not in tests:
            note = "Its baseline diverged, so there is nothing to compare with."
            return Comparison("inconclusive", note=note)
        test = tests[index]
        if seeds < _fewest_seeds(rules):
            difference = test.difference if seeds else None
            return Comparison("inconclusive", difference=difference, note=test.note)
        verdict: Verdict
        note, needed = test.note, None
        if within[index] < ALPHA:
            verdict = "equivalent"
            if differs[index] < ALPHA:
                note += " The difference is real, but smaller than the margin."
        elif differs[index] < ALPHA:
            verdict = "better" if (test.difference > 0) == rules.higher_is_better else "worse"
            if margin and abs(test.difference) < margin:
                note += " The difference is real, but may be smaller than the margin."
        else:
            verdict = "inconclusive"
            if seeds == rules.max_seeds:
                note += f" Still open at max_seeds, {seeds}."
            elif test.deviation and not rules.max_seeds:
                needed = seeds_needed(test.difference, test.deviation, seeds, margin, *open_counts)
                note = (
                    f"About {needed} seeds in all would likely settle it."
                    if needed
                    else f"Settling it would take more than {max(MAX_SEEDS, seeds)} seeds."
                )
        return Comparison(
            verdict=verdict,
            difference=test.difference,
            interval=test.interval,
            p_value=test.p_value,
            p_adjusted=differs[index],
            p_equivalence=test.p_equivalence if margin else None,
            p_equivalence_adjusted=within[index] if margin else None,
            seeds_needed=needed,
            note=note.strip() or None,
        )

    return [verdict_on(index) for index in range(len(pairs))]


def seeds_to_spend(pairs: Sequence[Pair], rules: Rules) -> list[int]:
    """How many seeds each pair gets under `seeds: auto`, as far as these scores can tell.

    The study is replayed from its first look, so the answer does not depend on when runs were
    trained. It is over once no pair has fewer seeds than this gives it.
    """
    assert rules.max_seeds is not None
    counts, going = [0] * len(pairs), set(range(len(pairs)))
    tests: dict[int, _Test] = {}
    for seeds in range(FIRST_LOOK, rules.max_seeds + 1):
        for index in going:
            counts[index] = seeds
        if not going or any(pairs[index].shape[1] < seeds for index in going):
            break
        for index in going:
            if np.isfinite(pair := pairs[index][:, :seeds]).all():
                tests[index] = _test(pair, rules)
            else:
                tests.pop(index, None)
        differs, within = _adjusted(tests)
        going = {i for i in going & tests.keys() if min(differs[i], within[i]) >= ALPHA}
    return counts


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment, in the order given."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1.0)
    return adjusted.tolist()


def seeds_needed(
    difference: float,
    deviation: float,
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
        shift = min(distance / deviation * math.sqrt(count), 1e3)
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


def _fewest_seeds(rules: Rules) -> int:
    return FIRST_LOOK if rules.max_seeds else 2


def _adjusted(tests: dict[int, _Test]) -> tuple[dict[int, float], dict[int, float]]:
    """Holm's p-values for a difference, and for equivalence."""
    differs = holm([test.p_value for test in tests.values()])
    within = holm([test.p_equivalence for test in tests.values()])
    return dict(zip(tests, differs, strict=True)), dict(zip(tests, within, strict=True))


def _test(pair: Pair, rules: Rules) -> _Test:
    seeds = pair.shape[1]
    if seeds == 0:
        return _Test(0.0, note="No seed has finished for both it and its baseline.")
    if seeds < _fewest_seeds(rules):
        count = "One seed" if seeds == 1 else "Two seeds"
        note = f"{count} cannot tell a difference from chance. Run at least 3 for a verdict."
        return _Test(float(np.mean(pair[0] - pair[1])), note=note)
    if not rules.max_seeds:
        return _paired_test(pair, rules, ALPHA)
    test = _paired_test(pair, rules, nominal_level(ALPHA, rules.max_seeds))
    within = repeated_p_value(test.p_equivalence, rules.max_seeds, 1) if rules.margin else 1.0
    return dataclasses.replace(
        test, p_value=repeated_p_value(test.p_value, rules.max_seeds), p_equivalence=within
    )


def _paired_test(pair: Pair, rules: Rules, level: float) -> _Test:
    differences, seeds = pair[0] - pair[1], pair.shape[1]
    difference, deviation = float(differences.mean()), float(differences.std(ddof=1))
    # 0.3 - 0.2 and 0.2 - 0.1 differ in the last bit, which must not pass for a measured deviation.
    rounding = 1e-12 * float(np.abs(pair).max())
    # Of the two one-sided tests, the one against the nearer bound has the larger p. Without a
    # margin there is no room, so nothing is found equivalent.
    room, step = (rules.margin or 0.0) - abs(difference), rules.resolution

    if deviation > rounding:
        error = deviation / math.sqrt(seeds)
        reach = float(special.stdtrit(seeds - 1, 1 - level / 2)) * error
        # Scores that move in steps can agree by luck. Their mean is known only to half a step of
        # its own, and a true mean between two steps has a deviation of up to half a step.
        inside = (room - step / (2 * seeds)) / max(error, step / 2 / math.sqrt(seeds))
        return _Test(
            difference,
            deviation,
            interval=(difference - reach, difference + reach),
            p_value=2 * float(special.stdtr(seeds - 1, -abs(difference) / error)),
            p_equivalence=float(special.stdtr(seeds - 1, -inside)),
        )
    # With the true difference on the margin, a seed falls this far short of it half of the time,
    # or more often if the margin is less than half a step away.
    by_luck = max(0.5, 1 - room / step if step else 0.0) ** seeds if room > 0 else 1.0
    if abs(difference) > rounding:
        note = "Every seed gave the same difference, so a sign test stands in for the t test."
        return _Test(difference, 0.0, None, 2 * 0.5**seeds, by_luck, note)
    if np.ptp(pair[1]) <= rounding:
        note = "Every run here and in its baseline scored the same, so the metric cannot part them."
        return _Test(0.0, note=note)
    if step:
        note = f"Tied with its baseline on every seed, as steps of {step:.2g} may do by luck."
        return _Test(0.0, p_equivalence=by_luck, note=note)
    note = "Identical to its baseline on every seed. Check that the change has any effect."
    return _Test(0.0, 0.0, (0.0, 0.0), 1.0, 0.0 if rules.margin else 1.0, note)
