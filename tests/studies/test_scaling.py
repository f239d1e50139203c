"""Multipliers and trends on power laws whose answers are known."""

import numpy as np
import pytest

from jaxformer.studies.scaling import Series, predict_largest, scaling
from jaxformer.studies.statistics import Rules

COMPUTE = np.array([1e10, 6e10, 4e11])


def series(multiplier=1.0, noise=0.0, seeds=3, compute=COMPUTE, rng=None, slowness=1.0, floor=1.8):
    loss = floor + 1.2 * (np.multiply(multiplier, compute) / 1e10) ** -0.3
    shape = (len(compute), seeds)
    loss = loss[:, None] + (rng or np.random.default_rng(0)).normal(0, noise, shape)
    flops = np.broadcast_to(compute[:, None], shape)
    return Series(loss, flops, flops * slowness / 1e10)


def judged(own, control=None, **rules):
    return scaling([(own, control or series())], Rules(False, **rules))[0]


def test_a_known_multiplier_is_recovered_and_extrapolation_is_marked():
    found = judged(series(2.0, slowness=4))
    assert [size["multiplier"] for size in found["sizes"]] == pytest.approx([2] * 3, rel=1e-4)
    assert [size["extrapolated"] for size in found["sizes"]] == [False, False, True]
    assert found["extrapolated"] and found["multiplier"] == pytest.approx(2, rel=1e-4)
    assert found["time"]["multiplier"] == pytest.approx(0.5, rel=1e-4)


def test_two_sizes_follow_a_power_law_with_no_floor():
    two = {"compute": COMPUTE[:2], "floor": 0}
    assert judged(series(0.5, **two), series(**two))["multiplier"] == pytest.approx(0.5)


def test_a_copy_gets_exactly_one_and_wasted_flops_get_their_fraction():
    control = series(noise=0.01)
    copy = judged(control, control, margin=0.02)
    assert (copy["interval"], copy["trend"], copy["extrapolated"]) == ([1, 1], "holds", False)
    wasteful = judged(Series(control.loss, 4 * control.flops, control.seconds), control)
    assert wasteful["interval"] == pytest.approx([0.25, 0.25])
    assert wasteful["trend"] == "inconclusive"


@pytest.mark.parametrize(
    ("multipliers", "margin", "trend"),
    [
        ([1.1, 1.5, 2.0], None, "grows"),
        ([0.9, 0.7, 0.5], None, "grows"),
        ([2.0, 1.5, 1.1], None, "fades"),
        ([1.5, 1.0, 0.6], None, "reverses"),
        ([1.5, 1.5, 1.5], 0.02, "holds"),
        ([1.5, 1.5, 1.5], None, "inconclusive"),
    ],
)
def test_each_trend(multipliers, margin, trend):
    rng = np.random.default_rng(1)
    own, control = (series(m, 0.002, 6, rng=rng) for m in (multipliers, 1))
    assert judged(own, control, margin=margin)["trend"] == trend


def test_intervals_cover_and_false_trends_are_rare():
    rng, trials = np.random.default_rng(2), 300
    found = [judged(series(1.5, 0.01, rng=rng), series(1, 0.01, rng=rng)) for _ in range(trials)]
    covered = np.mean([row["interval"][0] <= 1.5 <= row["interval"][1] for row in found])
    false = np.mean([row["trend"] != "inconclusive" for row in found])
    chance = 2 * np.sqrt(0.05 * 0.95 / trials)
    assert 0.95 - chance <= covered < 1 and false <= 0.05 + chance


def test_a_curve_that_bends_beyond_the_runs_makes_no_trend():
    """The variant wastes half of its FLOPs, and its shortest run ends before the power law."""
    rng = np.random.default_rng(3)
    own, control = (series(m, 0.002, 6, rng=rng) for m in (0.5, 1))
    own.loss[0] += 0.3
    found = judged(own, control)
    assert found["sizes"][0]["multiplier"] < 0.35 and found["trend"] == "inconclusive"
    assert found["slope_interval"][0] > 1
    dips = judged(series([0.6, 0.3, 0.6], 0.002, 6, rng=rng), control)
    assert dips["trend"] == "inconclusive"

    far_behind = judged(series([0.01, 0.02, 0.04], 0.002, 6, rng=rng), control)
    assert far_behind["trend"] == "inconclusive" and "too far outside" in far_behind["note"]


def test_what_cannot_be_measured_says_why():
    flat = Series(np.full((3, 3), 2.0), series().flops, series().seconds)
    assert judged(series(), flat)["multiplier"] is None
    assert "does not get better" in judged(series(), flat)["note"]

    beyond = judged(series(floor=1.3))
    assert beyond["sizes"][-1]["multiplier"] is None and "beyond the limit" in beyond["note"]
    assert beyond["trend"] == "inconclusive"

    lost = series(2.0)
    lost.loss[1] = np.nan
    assert "diverged" in judged(lost)["note"]

    alone = judged(series([1, 2, 4], seeds=1), series(seeds=1))
    assert (alone["interval"], alone["trend"]) == (None, "inconclusive")


def test_the_largest_size_is_predicted_without_looking_at_it():
    ladder = series(compute=np.geomspace(1e10, 1e13, 4))
    ladder.loss[-1] += 0.1
    predicted, actual = predict_largest(ladder)
    assert actual - predicted == pytest.approx(0.1, abs=1e-5)
