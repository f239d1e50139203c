"""What a ladder shows: each variant's compute multiplier, and its trend as the size grows.

docs/ladders.md explains the method and its limits.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from jaxformer.studies.scaling_curve import ScalingCurve
from jaxformer.studies.sequential import nominal_level, repeated_p_value
from jaxformer.studies.statistics import ALPHA, Rules, holm

FEWEST_TO_PREDICT = 4
_FEWEST_FOR_A_SLOPE = 3
_ROUNDING = 1e-9
# A trend must also show without the sizes that are matched further than this, in compute, beyond
# the control's runs. Out there, an error in the curve's shape would pass for a trend.
_REACH = 1.5


@dataclasses.dataclass(frozen=True)
class Series:
    """One variant on a ladder. Each array is [sizes, seeds], with NaN where there is no run.

    loss: positive, and lower is better. A size at which a run diverged has only NaN.
    """

    loss: np.ndarray
    flops: np.ndarray
    seconds: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Estimate:
    """A statistic with its jackknife standard error, which is NaN if it cannot be had."""

    value: float
    error: float
    seeds: int
    max_seeds: int | None

    def factor(self) -> dict[str, Any]:
        """The statistic is a logarithm. This is the factor itself, with its 95% interval."""
        level = nominal_level(ALPHA, self.max_seeds) if self.max_seeds else ALPHA
        reach = float(special.stdtrit(self.seeds - 1, 1 - level / 2)) * self.error
        with np.errstate(over="ignore"):
            low, value, high = np.exp([self.value - reach, self.value, self.value + reach]).tolist()
        return {
            "multiplier": value if 0 < value < math.inf else None,
            "interval": [low, high] if low > 0 and high < math.inf else None,
        }

    def p_value(self) -> float:
        """Against a true value of 0."""
        return self._p(abs(self.value), 2)

    def p_within(self, margin: float | None) -> float:
        """Against a true value of `margin` or more, in either direction."""
        return self._p((margin or 0) - abs(self.value), 1)

    def _p(self, distance: float, sides: int) -> float:
        if not distance > _ROUNDING or math.isnan(self.error):
            return 1.0
        p = sides * float(special.stdtr(self.seeds - 1, -distance / max(self.error, 1e-300)))
        return repeated_p_value(p, self.max_seeds, sides) if self.max_seeds else p


@dataclasses.dataclass(frozen=True)
class _Gain:
    """The logarithm of a variant's multiplier.

    slope: its change for each tenfold of compute.
    drift: its change over the whole ladder, in units of the loss.
    near_slope, near_drift: the same, without the sizes that are far extrapolated.
    """

    sizes: list[_Estimate]
    overall: _Estimate
    slope: _Estimate
    drift: _Estimate
    near_slope: _Estimate
    near_drift: _Estimate
    extrapolated: list[bool]
    note: str | None

    def p_sloped(self) -> float:
        agree = self.slope.value * self.near_slope.value > 0
        return max(self.slope.p_value(), self.near_slope.p_value()) if agree else 1.0

    def p_steady(self, margin: float | None) -> float:
        return max(self.drift.p_within(margin), self.near_drift.p_within(margin))

    def to_json(self) -> dict[str, Any]:
        sizes = [size.factor() for size in self.sizes]
        for size, beyond in zip(sizes, self.extrapolated, strict=True):
            size["extrapolated"] = beyond and size["multiplier"] is not None
        marked = any(size["extrapolated"] for size in sizes)
        return self.overall.factor() | {"extrapolated": marked, "sizes": sizes, "note": self.note}


def scaling(pairs: Sequence[tuple[Series, Series]], rules: Rules) -> list[dict[str, Any]]:
    """For each variant and its control: the multipliers in FLOPs and in `time`, and the trend."""
    gains = [_gain(own.loss, own.flops, other.loss, other.flops, rules) for own, other in pairs]
    # Each kind of claim has its error rate held over all the variants.
    slopes = holm([gain.p_sloped() for gain in gains])
    firsts, lasts = (holm([gain.sizes[end].p_value() for gain in gains]) for end in (0, -1))
    steady = holm([gain.p_steady(rules.margin) for gain in gains])
    rows = []
    for i, (gain, (own, other)) in enumerate(zip(gains, pairs, strict=True)):
        shown = (p[i] < ALPHA for p in (slopes, firsts, lasts, steady))
        slope = gain.slope.factor()
        rows.append(
            gain.to_json()
            | {
                "trend": _trend(gain, *shown),
                "slope": slope["multiplier"],
                "slope_interval": slope["interval"],
                "p_adjusted": slopes[i] if slope["interval"] else None,
                "time": _gain(own.loss, own.seconds, other.loss, other.seconds, rules).to_json(),
            }
        )
    return rows


def predict_largest(series: Series) -> tuple[float, float] | None:
    """The loss at the largest size as the smaller sizes predict it, and as it was measured."""
    loss, flops = _mean(series.loss), _mean(series.flops)
    curve = ScalingCurve.through(flops[:-1], loss[:-1])
    if curve is None or not np.isfinite(loss[-1] + flops[-1]):
        return None
    return float(curve.loss_at(flops[-1:])[0]), float(loss[-1])


def _trend(gain: _Gain, sloped: bool, at_first: bool, at_last: bool, steady: bool) -> str:
    first, last, slope = gain.sizes[0].value, gain.sizes[-1].value, gain.slope.value
    enough = len(gain.sizes) >= _FEWEST_FOR_A_SLOPE
    if steady and enough:
        return "holds"
    if at_first and at_last and first * last < 0:
        return "reverses"
    if sloped and enough and at_last and slope * last > 0:
        return "grows"
    if sloped and enough and at_first and slope * first < 0:
        return "fades"
    return "inconclusive"


def _gain(
    loss: np.ndarray,
    cost: np.ndarray,
    control_loss: np.ndarray,
    control_cost: np.ndarray,
    rules: Rules,
) -> _Gain:
    arrays = np.stack([loss, cost, control_loss, control_cost])
    has = np.isfinite(arrays[[0, 2]])
    seeds = min((count for count in has.sum(2).flat if count), default=1)
    means = _mean(arrays)
    trained = np.isfinite(means[2])

    def multipliers(means: np.ndarray) -> np.ndarray:
        curve = ScalingCurve.through(means[3, trained], means[2, trained])
        if curve is None:
            return np.full(len(loss), np.nan)
        # Rounded, so that a copy of the control gets exactly 1.
        return np.log(curve.compute_for(means[0]) / means[1]).round(12)

    measured = np.isfinite(multipliers(means))
    matched = means[1] * np.exp(multipliers(means))
    least, most = means[3, trained].min(initial=np.inf), means[3, trained].max(initial=0)
    near = (least / _REACH <= matched) & (matched <= most * _REACH)

    def statistics(means: np.ndarray) -> np.ndarray:
        logs = multipliers(means)
        found = [*logs, logs[measured].mean() if measured.any() else np.nan]
        for sizes in (measured, near):
            slope = np.nan
            if measured.all() and sizes.sum() > 1:
                x = np.log(means[3, sizes])
                slope = logs[sizes] @ (x - x.mean()) / (x.var() * len(x))
            found += [slope * math.log(10), slope * np.ptp(means[2])]
        return np.array(found)

    # A seed is left out at every size and in both variants at once, which keeps their pairing.
    values = statistics(means)
    errors = np.full(len(values), np.nan)
    if seeds > 1:
        used = np.flatnonzero(has.any((0, 1)))
        again = np.array([statistics(_mean(np.delete(arrays, seed, 2))) for seed in used])
        errors = np.sqrt((len(used) - 1) * again.var(0)).round(12)
    *sizes, overall, slope, drift, near_slope, near_drift = (
        _Estimate(float(value), float(error), max(int(seeds), 2), rules.max_seeds)
        for value, error in zip(values, errors, strict=True)
    )
    span = means[2, trained]
    beyond = [not (span.size and span.min() <= own <= span.max()) for own in means[0]]
    note = _note(means, measured, near, errors, seeds)
    return _Gain(sizes, overall, slope, drift, near_slope, near_drift, beyond, note)


def _note(
    means: np.ndarray, measured: np.ndarray, near: np.ndarray, errors: np.ndarray, seeds: int
) -> str | None:
    trained = np.isfinite(means[2])
    if ScalingCurve.through(means[3, trained], means[2, trained]) is None:
        return "Its control does not get better with each larger size, so it has no multiplier."
    if not measured.all():
        cause = "it scores beyond the limit that its control's curve tends to"
        if not np.isfinite(means[[0, 2]]).all():
            cause = "a run diverged"
        return f"At some size {cause}. The overall multiplier covers the other sizes only."
    if seeds < 2:
        return "One seed gives no interval and no trend."
    if np.isnan(errors[: len(near)]).any():
        return "With some seed left out, a multiplier cannot be measured, so it has no interval."
    if near.sum() < 2 and len(near) >= _FEWEST_FOR_A_SLOPE:
        return "Its scores lie too far outside those of its control to test a trend."
    return None


def _mean(values: np.ndarray) -> np.ndarray:
    """Over the seeds that there are, or NaN if there is none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / np.isfinite(values).sum(-1)
