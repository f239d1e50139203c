"""Simulates studies with `seeds: auto`, beside fixed seeds, and prints docs/statistics.md's table.

Scores are normal, and an effect is in standard deviations of the paired difference. The verdicts
come from the same functions that a real study uses.
"""

import argparse
import dataclasses
import math

import numpy as np
from scipy import stats

from jaxformer.studies.statistics import ALPHA, Rules, judge, seeds_to_spend

MAX_SEEDS = 20
# The true effect of each variant, and the margin.
SETTINGS = [
    ([0], None),
    ([0, 0, 0, 0, 0], None),
    ([1, -1, 1], 1.0),
    ([1], None),
    ([0], 1.0),
    ([1, 2, 4, 8, 16], None),
]


def draw(effects: list[float], studies: int, seeds: int) -> np.ndarray:
    """Scores [studies, 1 + variants, seeds]. Runs of one seed share some of their luck."""
    random = np.random.default_rng(0)
    noise = random.normal(0, math.sqrt(0.5), (studies, 1 + len(effects), seeds))
    return random.normal(0, 5, (studies, 1, seeds)) + noise + np.array([0, *effects])[:, None]


def automatic(scores: np.ndarray, rules: Rules) -> tuple[list[str], float]:
    """One study's verdicts, and its mean number of seeds for a variant, the baseline included."""
    pairs = [np.stack([row, scores[0]]) for row in scores[1:]]
    counts = seeds_to_spend(pairs, rules)
    found = judge([pair[:, :count] for pair, count in zip(pairs, counts, strict=True)], rules)
    return [row.verdict for row in found], float(np.mean([*counts, max(counts)]))


def fixed_power(scores: np.ndarray, margin: float | None) -> float:
    """How often fixed seeds settle every row: by a difference, or with a margin by equivalence."""
    differences = scores[:, 1:] - scores[:, :1]
    p = stats.ttest_1samp(differences, 0, axis=2).pvalue
    if margin:
        sides = ((-margin, "greater"), (margin, "less"))
        p = np.maximum(
            *(stats.ttest_1samp(differences, b, 2, alternative=a).pvalue for b, a in sides)
        )
    return float(np.mean((np.sort(p) * np.arange(p.shape[1], 0, -1) < ALPHA).all(1)))


@dataclasses.dataclass
class Outcome:
    """Shares of the studies, and mean seeds. `fixed_seeds` settle as many studies as `auto` did."""

    false_difference: float
    false_equivalence: float
    settled: float
    seeds: float
    fixed_seeds: int | None


def simulate(effects: list[float], margin: float | None, studies: int) -> Outcome:
    """Runs `studies` studies of these true effects."""
    scores, true = draw(effects, studies, 2 * MAX_SEEDS), np.array(effects)
    rules = Rules(higher_is_better=False, margin=margin, max_seeds=MAX_SEEDS)
    each = [automatic(study[:, :MAX_SEEDS], rules) for study in scores]
    verdicts = np.array([verdicts for verdicts, _ in each])
    wrong = (verdicts == "better") & (true >= 0) | (verdicts == "worse") & (true <= 0)
    inside = np.abs(true) < (margin or 0)
    right = np.where(inside, verdicts == "equivalent", (verdicts != "inconclusive") & ~wrong)
    settled = float((right & (inside | (verdicts != "equivalent"))).all(1).mean())
    fixed = None
    if inside.all() or (true.all() and not margin):
        counts = range(2, 2 * MAX_SEEDS + 1)
        fixed = next(n for n in counts if fixed_power(scores[:, :, :n], margin) >= settled)
    return Outcome(
        float(wrong.any(1).mean()),
        float(((verdicts == "equivalent") & ~inside).any(1).mean()),
        settled,
        float(np.mean([seeds for _, seeds in each])),
        fixed,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    count = parser.parse_args().studies
    for effects, margin in SETTINGS:
        found = simulate(effects, margin, count)
        cells = [
            ", ".join(map(str, effects)),
            f"{margin:g}" if margin else "",
            f"{found.false_difference:.1%}",
            f"{found.false_equivalence:.1%}" if margin else "",
            f"{found.settled:.1%}" if found.fixed_seeds else "",
            f"{found.seeds:.1f}",
            str(found.fixed_seeds or ""),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
