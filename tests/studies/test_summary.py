import json
import math

import numpy as np
import pytest

from jaxformer.studies.plan import as_json
from jaxformer.studies.statistics import Rules
from jaxformer.studies.summary import RunRecord, VariantRuns, best_rate, summarise


def variant(name, values=(2.0, 2.2, 2.1), curves=([], [], []), changes=None, **fields):
    runs = [
        RunRecord(seed, value, seconds=[1.0, 2.0, 6.0][seed % 3], tokens=10, curve=curves[seed % 3])
        for seed, value in enumerate(values)
    ]
    return VariantRuns(name, changes or {}, 100, 600.0, None, 30, 0.01, runs, **fields)


def study(**fields):
    variants = [variant("full"), variant("other", **fields)]
    return as_json(summarise(variants, Rules(higher_is_better=False), [0, 1, 2]))


def other(**changes):
    return study(**changes)["variants"][1]


def test_a_row():
    row = other(values=[3.0, 3.3, 3.0])
    assert (row["against"], row["steps"], row["train_flops"]) == ("full", 30, 6000)
    assert row["differences"] == pytest.approx([1.0, 1.1, 0.9])
    assert row["standard_deviation"] == pytest.approx(math.sqrt(0.03))
    assert (row["mean"], row["difference"], row["seconds"]) == pytest.approx((3.1, 1.0, 3.0))
    assert row["verdict"] == "worse"


def test_results_are_strict_json_whatever_went_wrong():
    results = study(
        values=[np.float32(2), math.nan, None],
        curves=[[(1, math.inf)], [(1, None)], []],
        sweep={0.1: math.nan},
        changes={"data.train": ("a", "b"), "model.options.cap": math.inf},
    )
    assert json.loads(json.dumps(results, allow_nan=False)) == results
    row = results["variants"][1]
    assert (row["values"], row["verdict"]) == ([2.0, None, None], "diverged")
    assert row["sweep"] == [{"learning_rate": 0.1, "value": None}]
    assert row["curve"]["steps"] == []


def test_best_rate():
    sweep = {0.1: None, 0.03: 3.0, 0.01: 2.0, 0.003: 2.0, 0.001: math.nan}
    assert best_rate(sweep, higher_is_better=False) == 0.003
    assert best_rate(sweep, higher_is_better=True) == 0.03
    assert best_rate({0.1: 0.0, 0.2: None}, higher_is_better=True) == 0.1
    assert best_rate({0.1: None}, higher_is_better=False) is None


@pytest.mark.parametrize(
    ("scores", "at_edge"),
    [((1, 2, 3), True), ((3, 2, 1), True), ((2, 1, None), False), ((None, None, None), False)],
)
def test_a_best_rate_at_the_edge_is_flagged(scores, at_edge):
    low, middle, high = scores
    assert other(sweep={0.01: middle, 0.1: high, 0.001: low})["rate_at_edge"] is at_edge


def test_curves_span_the_seeds_that_were_still_running():
    curves = [[(10, 3.0), (20, 2.0)], [(10, 5.0), (20, 1.0)], [(10, 10.0)]]
    assert other(curves=curves)["curve"] == {
        "steps": [10, 20],
        "mean": [6.0, 1.5],
        "low": [3.0, 1.0],
        "high": [10.0, 2.0],
    }


def test_long_curves_are_averaged_down_to_the_last_step():
    curve = other(curves=[[(step, step) for step in range(1, 1001)]] * 3)["curve"]
    assert curve["steps"] == list(range(10, 1001, 10))
    assert curve["mean"] == curve["low"] == [step - 4.5 for step in curve["steps"]]
