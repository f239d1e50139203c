"""What a study's folder reuses, keeps and reports. Made-up scores stand in for training."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxformer as jf

STORED = Path(__file__).parent.parent / "stored" / "format-1-tasks"


def score(config):
    """One head is far worse, and nothing else matters."""
    luck = np.random.default_rng([config.seed, config.model.heads]).normal(0, 0.01)
    return 2 + (config.model.heads == 1) + float(luck)


@pytest.fixture
def study(tiny):
    return {"base": tiny(**{"train.steps": 4}), "variants": {"full": {}, "one": {"model.heads": 1}}}


def read(path):
    return json.loads(path.read_bytes())


def test_automatic_seeds_go_to_open_rows_and_their_controls(study, pretend, tmp_path):
    ran = pretend(score)
    overrides = ["seeds=auto", "max_seeds=5", "variants.four.model.heads=4"]
    results = jf.ablate(study, overrides, out=tmp_path)
    rows = [(row["verdict"], len(row["values"])) for row in results["variants"]]
    assert rows == [("baseline", 5), ("worse", 3), ("inconclusive", 5)]
    assert len(ran) == 13
    assert (results["looks"], results["notes"]) == ([[0, 1, 2, 3, 4]], [])
    assert jf.report(tmp_path) == results


def test_looks_subsets_and_earlier_reports(study, pretend, tmp_path, caplog):
    ran, out = pretend(score), tmp_path / "a [b]* 实验"
    assert jf.ablate(study, out=out)["notes"] == []
    full = jf.ablate(study, ["seeds=5"], out=out)
    assert full["looks"] == [[0, 1, 2], [0, 1, 2, 3, 4]]
    assert "not 5% but up to about 9%" in (out / "report.html").read_text(encoding="utf-8")

    part = jf.ablate(study, ["seeds=5", "variants.one=null"], out=out)
    assert read(out / "results.json") == full
    assert read(out / part["folder"] / "results.json") == part == jf.report(out / part["folder"])
    assert "part of the study" in caplog.text

    # A renamed variant keeps its runs, and the report that had the old name is kept too.
    jf.ablate(study, ["seeds=5", "variants.one=null", "variants.单头.model.heads=1"], out=out)
    assert read(out / "earlier/1/results.json") == full
    assert len(ran) == 10


def test_variants_with_the_same_settings_and_like_names_have_their_own_runs(
    tiny, pretend, tmp_path
):
    pretend(score)
    study = {"base": tiny(), "seeds": 1, "variants": {"基线": {}, "对照": {}}}
    first, second = jf.ablate(study, out=tmp_path)["variants"]
    assert first["runs"] != second["runs"]


def test_damaged_runs_are_set_aside_and_trained_again(study, pretend, tmp_path, caplog):
    ran = pretend(score)
    before = jf.ablate(study, out=tmp_path)
    runs = [tmp_path / path for path in before["variants"][0]["runs"]]
    for run, name in zip(runs, ("config.yaml", "result.json", "run.json"), strict=True):
        (run / name).write_bytes((run / name).read_bytes()[:70])
    ran.clear()
    assert jf.ablate(study, out=tmp_path) == before
    assert ran == [("full", 0), ("full", 1), ("full", 2)]
    assert len(list((tmp_path / "damaged").iterdir())) == caplog.text.count("was moved to") == 3


def test_runs_with_other_micro_batches_are_not_pooled(tiny, pretend, tmp_path):
    ran = pretend(score)
    study = {"base": tiny(), "seeds": 1, "variants": {"full": {}}}
    (run,) = jf.ablate(study, out=tmp_path)["variants"][0]["runs"]
    # The first release gave a run this same folder whatever the base's micro_batches were.
    config = yaml.safe_load((tmp_path / run / "config.yaml").read_text())
    config["train"]["micro_batches"] = 2
    (tmp_path / run / "config.yaml").write_text(yaml.safe_dump(config))
    assert jf.ablate(study, ["train.micro_batches=2"], out=tmp_path)["variants"][0]["runs"] == [run]
    assert len(ran) == 1
    assert jf.ablate(study, out=tmp_path)["variants"][0]["runs"] != [run]
    assert len(ran) == 2


def test_ties_in_a_classifiers_accuracy_settle_nothing(tiny, pretend, tmp_path):
    pretend(lambda config: (200 + config.seed) / 240)
    variants = {"full": {}, "one": {"model.heads": 1}}
    study = {"base": tiny("classification"), "margin": 0.001, "variants": variants}
    row = jf.ablate(study, out=tmp_path)["variants"][1]
    assert (row["verdict"], row["p_equivalence"]) == ("inconclusive", pytest.approx(0.76**3))


def test_a_report_of_an_unfinished_study_or_against_another_baseline(study, pretend, tmp_path, cli):
    pretend(score, skipped_steps=5)
    full = jf.ablate(study, out=tmp_path)
    assert full["variants"][0]["skipped_steps"] == 15
    turned = json.loads(cli("report", tmp_path, "--baseline", "one", "--json").stdout)
    assert [row["verdict"] for row in turned["variants"]] == ["baseline", "better"]
    assert turned["variants"][1]["difference"] == pytest.approx(-full["variants"][1]["difference"])

    shutil.rmtree(tmp_path / full["variants"][1]["runs"][1])
    printed = cli("report", tmp_path)
    assert "1 run has yet to end" in " ".join(printed.stdout.split())
    assert read(tmp_path / "unfinished/results.json")["variants"][1]["seeds"] == [0, 2]
    assert read(tmp_path / "results.json") == full
    assert cli("report", tmp_path, "--baseline", "on").exit_code == 2
    assert cli("report", tmp_path / "runs").exit_code == 2
    assert cli("report", tmp_path, "--out", tmp_path / "runs").exit_code == 2


@pytest.mark.parametrize("ended", [True, False])
def test_a_report_of_the_first_releases_study_needs_no_plugin_or_data(ended, tmp_path):
    folder = shutil.copytree(STORED / "study", tmp_path / "study")
    then = read(folder / "results.json")["variants"]
    if not ended:
        (folder / "results.json").unlink()
    now = jf.report(folder)
    for old, new in zip(then, now["variants"], strict=True):
        for key in ("name", "values", "p_value", "parameters", "curve", "verdict"):
            assert new[key] == old[key]
    assert "text.txt (task lm)" in (folder / "report.md").read_text(encoding="utf-8")
