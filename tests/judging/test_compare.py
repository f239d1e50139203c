"""`compare` on tables as people bring them."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jaxformer as jf
from jaxformer.config.variants import grid_cells
from jaxformer.judging.results import results
from jaxformer.judging.table import Run, Size, Table, Variant
from jaxformer.reports import study_figures
from jaxformer.reports.study_csv import runs_csv
from scripts.validate_ladders import made_up

CLEAN = """variant,seed,loss,parameters
adam,0,3.281,124000000
adam,1,3.27,124000000
adam,2,3.293,124000000
muon,0,3.252,125000000
muon,1,3.243,125000000
muon,2,3.261,125000000
"""


def table(**losses):
    return [{"variant": name, "loss": loss} for name, own in losses.items() for loss in own]


def from_text(tmp_path, text, encoding="utf-8", **options):
    (path := tmp_path / "runs.csv").write_bytes(text.encode(encoding))
    return jf.compare(path, **options)


@pytest.mark.parametrize("counts", [(2, 2), (3, 12), (20, 5)])
def test_runs_without_seeds_get_welchs_test(counts):
    random = np.random.default_rng(0)
    control, own = random.normal(3, 0.1, counts[0]), random.normal(3.1, 0.3, counts[1])
    row = jf.compare(table(a=control, b=own), margin=0.5)["variants"][1]
    expected = stats.ttest_ind(own, control, equal_var=False)
    sides = {"less": own - 0.5, "greater": own + 0.5}.items()
    within = max(stats.ttest_ind(x, control, equal_var=False, alternative=a)[1] for a, x in sides)
    assert (row["p_value"], row["p_equivalence"]) == pytest.approx((expected.pvalue, within))
    assert row["interval"] == pytest.approx(list(expected.confidence_interval()))


@pytest.mark.parametrize(
    ("seeds", "shared"), [([3, 2, 1, 0], 4), ([0, 1, 2, 9], 3), ([3, 7, 8, 9], 0)]
)
def test_runs_are_paired_where_they_share_seeds(seeds, shared):
    control, own = np.random.default_rng(0).normal(3, 0.1, (2, 10))
    rows = [{"variant": "a", "seed": seed, "loss": control[seed]} for seed in range(4)]
    rows += [{"variant": "b", "seed": seed, "loss": own[seed]} for seed in seeds]
    expected = stats.ttest_ind(own[seeds], control[:4], equal_var=False)
    if shared:
        expected = stats.ttest_rel(own[:shared], control[:shared])
    assert jf.compare(rows)["variants"][1]["p_value"] == pytest.approx(expected.pvalue)


def test_one_run_gives_a_difference_and_no_verdict():
    row = jf.compare(table(a=[3.0, 3.1, 3.2], b=[1.0]))["variants"][1]
    assert (row["verdict"], row["interval"]) == ("inconclusive", None)
    assert row["difference"] == pytest.approx(-2.1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("# Exported on Monday, by me, from a tracker\n" + CLEAN, "utf-8"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), "utf-8"),
        ("My runs, March,,\n\n" + CLEAN.replace("\nmuon", "\n,,,\nmuon"), "utf-8"),
        (CLEAN.replace("variant,seed,loss", " Variant ,config.seed,LOSS"), "utf-8"),
        (CLEAN.replace("124000000", '"124,000,000"').replace("125000000", "125M"), "utf-8"),
        (CLEAN.replace(",0,", ",0.0,", 1).replace("124000000", "1.24E+08"), "utf-8"),
    ],
)
def test_an_export_reads_like_the_clean_file(tmp_path, text, encoding):
    assert from_text(tmp_path, text, encoding)["variants"] == from_text(tmp_path, CLEAN)["variants"]


def test_columns_can_be_named_and_records_read(tmp_path):
    expected = from_text(tmp_path, CLEAN)["variants"]
    text = CLEAN.replace("variant,seed,loss", "Recipe,Trial,val/final")
    options = {"metric": "val/final", "columns": {"variant": "Recipe", "seed": "trial"}}
    assert from_text(tmp_path, text, higher_is_better=False, **options)["variants"] == expected
    with pytest.raises(jf.InputError, match="which way 'val/final' improves"):
        from_text(tmp_path, text, **options)
    lines = map(json.dumps, csv.DictReader(CLEAN.splitlines()))
    (path := tmp_path / "runs.jsonl").write_text("\n".join(lines))
    assert jf.compare(path)["variants"] == expected


@pytest.mark.parity
def test_a_data_frame(tmp_path):
    import pandas

    expected = from_text(tmp_path, CLEAN)["variants"]
    frame = pandas.read_csv(tmp_path / "runs.csv")
    assert (
        jf.compare(frame)["variants"] == jf.compare(frame.set_index("seed"))["variants"] == expected
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("variant", "recipe"), {}, "no column 'variant'.*recipe, seed"),
        (CLEAN, {"metric": "los"}, "no column 'los'. Did you mean 'loss'"),
        (CLEAN, {"baseline": "adamw"}, "no variant 'adamw'"),
        (CLEAN, {"margin": -1}, "margin is -1"),
        (CLEAN + "muon,1,3.3,125000000", {}, "line 8: 'muon' has the seed 1 on line 6"),
        ("variant,loss\na,3\nb,2\nb,2", {}, "line 4: this row is a duplicate of line 3"),
        (CLEAN.replace("3.243", "3.2x"), {}, "line 6: loss is '3.2x'"),
        (CLEAN.replace("3.243", '"3,243"'), {}, "line 6: loss is '3,243'"),
        (CLEAN.replace("3.243", ""), {}, "line 6: loss is empty"),
        (CLEAN.replace("3.243", "3,243"), {}, "line 6, has more cells"),
        (CLEAN.replace("parameters", "loss"), {}, "two columns named 'loss'"),
        ("variant,loss,state\na,3,finished\nb,5,crashed", {}, "line 3: this run is crashed"),
        (CLEAN.replace("muon,1", "Muon,1"), {}, "line 6: 'Muon' is nearly 'muon'"),
        (CLEAN + "Total,6,19.6,747000000", {}, "line 8: 'Total' sums up"),
        ("variant,loss\n", {}, "has 0 runs"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, options, message):
    with pytest.raises(jf.InputError, match=message):
        from_text(tmp_path, text, **options)


def test_nan_is_a_run_that_diverged(tmp_path):
    assert (
        from_text(tmp_path, CLEAN.replace("3.243", "NaN"))["variants"][1]["verdict"] == "diverged"
    )


def given_back(tmp_path, study):
    """The study's results, and those of `compare` on its runs.csv."""
    found = results(study)
    return found, from_text(tmp_path, runs_csv(found))


def test_a_grids_runs_csv_gives_back_its_rows_and_effects(tmp_path):
    grid, random = (
        {"model.norm": ["layer", "rms"], "model.heads": [1, 2, 4]},
        np.random.default_rng(0),
    )
    variants = [
        Variant(name, [Run(s, random.normal(i, 0.3), path="x") for s in range(4)], changes=changes)
        for i, (name, changes) in enumerate(grid_cells(grid).items())
    ]
    study = Table("", "bleu", True, [Size(variants)], [0, 1, 2, 3], split="valid", grid=grid)
    own, again = given_back(tmp_path, study)
    for part in ("variants", "effects"):
        for key in ("difference", "seed_interval", "p_adjusted", "verdict"):
            assert [row[key] for row in again[part]] == [row[key] for row in own[part]]
    assert len(again["effects"]) == 5


def test_automatic_seeds_and_controls_come_back_too(tmp_path):
    scores = np.random.default_rng(0).normal([[0], [1], [3]], 0.5, (3, 9))
    variants = [
        Variant(name, [Run(*run, path="x") for run in enumerate(own)], against)
        for name, own, against in zip(["-a", "b", "c"], scores, [None, None, "b"], strict=True)
    ]
    study = Table("", "loss", False, [Size(variants)], list(range(9)), 9, split="valid")
    own, again = (found["variants"][2] for found in given_back(tmp_path, study))
    assert (again["against"], again["seed_interval"]) == ("b", own["seed_interval"])


def test_a_ladders_runs_csv_gives_back_its_multipliers(tmp_path):
    own, again = given_back(tmp_path, made_up([1.1, 1.5, 2], np.random.default_rng(0), 0.002))
    assert again["scaling"] == own["scaling"] and again["scaling"][0]["trend"] == "grows"
    assert len(again["rungs"]) == 1


def test_a_studys_results_are_a_table_as_a_file_and_as_a_dict(tmp_path):
    own, from_csv = given_back(tmp_path, made_up([1.1, 1.5, 2], np.random.default_rng(0), 0.002))
    (path := tmp_path / "Ladder.JSON").write_text(json.dumps(own), encoding="utf-8-sig")
    flops = 3 * max(own["variants"][0]["each_run"]["flops"])
    for table in (own, path):
        assert jf.compare(table)["scaling"] == from_csv["scaling"]
        assert jf.forecast(table, flops=flops) == jf.forecast(tmp_path / "runs.csv", flops=flops)
    with pytest.raises(jf.InputError, match="earlier version"):
        jf.compare(Path(__file__).parents[1] / "stored/format-1/study/results.json")


def crossed(gain):
    """One run of each variant, for three models and four lengths. One needs fewer tokens."""
    return [
        {"variant": name, "parameters": n, "tokens": n * ratio, "loss": loss}
        for name in ("adam", "muon")
        for n in (1e8, 3e8, 1e9)
        for ratio in (20, 40, 80, 160)
        for loss in [
            1.7 + 400 / n**0.34 + 410 / (n * ratio * (gain[n] if name == "muon" else 1)) ** 0.28
        ]
    ]


def test_a_model_trained_for_several_lengths_is_matched_in_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(study_figures, "figures", lambda results: {})
    (found,) = jf.compare(crossed({1e8: 1.4, 3e8: 1.25, 1e9: 1.1}), out=tmp_path)["scaling"]
    expected = [1.4] * 3 + [None] + [1.25] * 3 + [None] + [1.1] * 4
    assert [size["multiplier"] for size in found["sizes"]] == pytest.approx(expected, abs=1e-3)
    assert (found["interval"], found["trend"]) == (None, "inconclusive")
    assert "more than 1" in (tmp_path / "report.md").read_text()


def test_reports_replace_only_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(study_figures, "figures", lambda results: {})
    for _ in range(2):
        found = from_text(tmp_path, CLEAN, out=tmp_path / "out")
    assert json.loads((tmp_path / "out/results.json").read_text()) == found
    assert jf.compare(tmp_path / "out")["variants"] == found["variants"]
    for name in ("runs.csv", "results.json"):
        with pytest.raises(jf.InputError, match="would replace"):
            jf.compare(tmp_path / "out" / name, out=tmp_path / "out")
    with pytest.raises(jf.InputError, match="already holds other files"):
        jf.compare(tmp_path / "out", out=tmp_path)


@pytest.mark.slow
def test_the_commands_import_no_jax(tmp_path):
    (tmp_path / "runs.json").write_text(json.dumps(crossed({1e8: 1.2, 3e8: 1.2, 1e9: 1.2})))
    program = (
        "import sys; from jaxformer.cli import build_app; app = build_app();"
        "app(['compare', 'runs.json'], standalone_mode=False);"
        "app(['forecast', 'runs.json', '--flops=1e22', '--out=out'], standalone_mode=False);"
        "print('jax' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert all(part in output for part in ("adam needs 1.20 times", "Forecast of loss"))
    assert output.endswith("False\n")
    assert (tmp_path / "out/forecast.png").read_bytes().startswith(b"\x89PNG")


def three_each(**columns):
    """Runs of a and b. Each column is a function of the variant's number and the run's."""
    return [
        {"variant": name, "loss": 3 - v / 5 + (i * (v + 1)) % 3 / 100}
        | {key: of(v, i) for key, of in columns.items()}
        for v, name in enumerate("ab")
        for i in range(3)
    ]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"trainer/global_step": lambda v, i: 100 * i}, "not repeats of one run"),
        ({"lr": lambda v, i: 2**-i}, "Keep one lr"),
        ({"val_loss": lambda v, i: 3 + v}, "Say which column"),
        ({"loss": lambda v, i: f"0.1{i}" if v else f"1{i}%"}, "row 4: only some of loss is in"),
    ],
)
def test_a_table_that_would_mislead_is_refused(columns, cause):
    with pytest.raises(jf.InputError, match=cause):
        jf.compare(three_each(**columns))


def test_unequal_tokens_are_said_and_named_sizes_are_ordered():
    _, longer = jf.compare(three_each(tokens=lambda v, i: 10**v * 1e9))["variants"]
    assert longer["warnings"] == ["It trained on 10 times the tokens of a."]
    runs = three_each(size=lambda v, i: "1B") + three_each(size=lambda v, i: "125M")
    assert "at the size 1B" in jf.compare(runs)["headline"]
