"""Budgets, sizes and dry runs, through `ablate`. Most replace training by a formula."""

import csv
import json
import math

import pytest

import jaxformer as jf
from jaxformer.config.study import TUNING_SEED, read_study
from jaxformer.studies.runner import Runner

SIZES = {
    "large": {"model.width": 32, "train.steps": 400},
    "1.5": {"train.steps": 100},
    "medium": {"model.width": 24, "train.steps": 200},
}


def law(config):
    """One head is worth twice the compute. The best learning rate is 0.02."""
    compute = config.model.width**2 * config.train.steps * (2 if config.model.heads == 1 else 1)
    detuned = math.log(config.optimizer.learning_rate / 0.02) ** 2 / 10
    return 1 + 20 * compute**-0.25 + config.seed % 7 / 1000 + detuned


@pytest.fixture
def ladder(tiny):
    variants = {"full": {}, "one-head": {"model.heads": 1}}
    return {"base": tiny(), "seeds": 2, "sizes": SIZES, "variants": variants}


def rows(results):
    return {row["name"]: row for row in results["variants"]}


def test_a_ladder_runs_smallest_first_and_trains_only_what_is_new(ladder, pretend, tmp_path, cli):
    ran = pretend(law)
    results = jf.ablate(ladder, out=tmp_path)
    assert [size["name"] for size in results["sizes"]] == ["1.5", "medium", "large"]
    assert results["variants"] == results["sizes"][-1]["variants"]
    (gain,) = results["scaling"]
    assert gain["name"] == "one-head" and 1.6 < gain["multiplier"] < 2.1
    assert len(ran) == 12 and results["predictions"] == []

    more = jf.ablate(
        ladder, ["sizes.x.y.model.width=48", "sizes.x.y.train.steps=800"], out=tmp_path
    )
    assert len(ran) == 16 and not (tmp_path / "earlier").exists()
    assert [abs(row["miss"]) < 0.05 for row in more["predictions"]] == [True, True]
    assert jf.ablate(tmp_path / "study.yaml", out=tmp_path)["scaling"] == more["scaling"]
    assert jf.ablate(ladder, out=tmp_path)["folder"].startswith("subsets/") and len(ran) == 16

    with (tmp_path / "runs.csv").open() as file:
        assert [row["size"] for row in csv.DictReader(file)][::4] == [
            "1.5",
            "medium",
            "large",
            "x.y",
        ]
    page = (tmp_path / "report.html").read_text()
    assert page.index("To match one-head, full needs") < page.index("<table")
    assert (
        "To match full, one-head needs 0.5"
        in cli("report", tmp_path, "--baseline", "one-head").stdout
    )


def test_a_report_is_there_as_soon_as_a_size_ends(ladder, pretend, tmp_path):
    def score(config):
        if config.model.width == 32:
            raise KeyboardInterrupt
        return law(config)

    pretend(score)
    with pytest.raises(KeyboardInterrupt):
        jf.ablate(ladder, out=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["size"], results["missing_runs"]) == ("medium", 4)
    assert [size["name"] for size in results["scaling"][0]["sizes"]] == ["1.5", "medium"]


@pytest.mark.parametrize(("base_width", "sweeps"), [(16, 1), (None, 3)])
def test_with_mup_only_the_smallest_size_sweeps(base_width, sweeps, ladder, pretend, tmp_path):
    ran = pretend(law)
    changes = {"model.base_width": base_width, "learning_rates": [0.01, 0.02]}
    results = jf.ablate(ladder, changes | {"variants.one-head": None}, out=tmp_path)
    assert sum(seed == TUNING_SEED for _, seed in ran) == 2 * sweeps
    assert [size["variants"][0]["learning_rate"] for size in results["sizes"]] == [0.02] * 3


def test_a_rate_that_suits_only_short_runs_is_flagged_and_can_be_swept_again(
    ladder, pretend, tmp_path
):
    def score(config):  # The variants are alike, but for the baseline's luck in its short runs.
        lucky = config.train.steps == 100 and config.model.heads > 1
        detuned = abs(config.optimizer.learning_rate - (0.04 if lucky else 0.02))
        return 1 + 20 / config.train.steps + config.seed % 7 / 1000 + detuned

    pretend(score)
    settings = {"model.base_width": 16, "learning_rates": [0.02, 0.04]}
    carried = jf.ablate(ladder, settings, out=tmp_path)
    assert rows(carried)["one-head"]["difference"] == pytest.approx(-0.02)
    assert "is 0.02 and its control's 0.04" in rows(carried)["one-head"]["warnings"][0]
    assert not rows(carried["sizes"][0])["one-head"]["warnings"]

    swept = rows(jf.ablate(ladder, settings | {"sweep_each_size": True}, out=tmp_path))["one-head"]
    assert (swept["difference"], swept["warnings"]) == (0, [])


def test_shards_of_a_ladder_end_with_the_whole_report(ladder, pretend, tmp_path):
    ran = pretend(law)
    assert jf.ablate(ladder, out=tmp_path, shard="1/2")["missing_runs"] == 6
    assert jf.ablate(ladder, out=tmp_path, shard="0/2")["scaling"] and len(ran) == 12


def test_a_size_may_change_one_variant(ladder):
    edit = ["sizes.large.variants.one-head.model.layers=3"]
    sizes = read_study(ladder, edit).by_size()
    assert sizes["large"].variants["one-head"] == {"model.heads": 1, "model.layers": 3}
    assert sizes["medium"].variants["one-head"] == {"model.heads": 1}
    assert list(read_study(ladder, ["sizes=null"]).by_size()) == [None]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["sizes.large.seed=1"], "size 'large' sets seed"),
        (["sizes.large.variants.on-head.model.layers=3"], "not a variant.*one-head"),
        (["sizes.huge=null"], "no size 'huge'"),
        (["sizes.same.train.steps=100"], "same compute at the sizes '1.5' and 'same'"),
        (["sizes.large.model.width=33"], "'full' at the size 'large'"),
        (["tokens_per_parameter=20"], "size 'large' sets train.steps"),
        (["equal=flops", "variants.one-head.train.steps=9"], "equal=flops decides"),
        (
            ["sizes=null", "equal=tokens", "variants.one-head.train.batch_size=48"],
            "nearest is 1536",
        ),
        (
            ["equal=parameters", "variants.one-head.model={width: 64, ffn_width: 8}"],
            "nearest that it can have",
        ),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(changes, message, ladder, tmp_path):
    with pytest.raises(jf.InputError, match=message):
        jf.ablate(ladder, changes, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("equal", "key"), [("tokens", "tokens"), ("flops", "train_flops"), ("parameters", "parameters")]
)
def test_budgets_are_met(equal, key, tiny, pretend, tmp_path):
    warmups = set()
    pretend(lambda config: warmups.add(config.train.steps / config.optimizer.warmup_steps) or 1.0)
    variants = {"full": {}, "deep": {"model.layers": 2}, "half": {"train.batch_size": 4}}
    variants["bare"] = {"model.ffn": "none", "model.head_dim": 8}
    base = tiny(**{"train.steps": 500, "optimizer.warmup_steps": 50, "model.width": 32})
    study = {"base": base, "seeds": 1, "equal": equal, "variants": variants}
    found = rows(results := jf.ablate(study, out=tmp_path))
    assert [row[key] for row in found.values()] == pytest.approx([found["full"][key]] * 4, rel=0.02)
    assert found["deep"]["changes"] == {"model.layers": 2} and not found["deep"]["warnings"]
    assert list(warmups) == pytest.approx([10] * len(warmups), rel=0.03)
    assert any("repeat their training data" in note for note in results["notes"])


def test_tokens_per_parameter_sets_the_length(tiny, pretend, tmp_path):
    pretend(law)
    sizes = {"small": {}, "large": {"model.width": 32}}
    study = {"base": tiny(), "seeds": 1, "sizes": sizes, "variants": {"full": {}}}
    for size in jf.ablate(study, ["tokens_per_parameter=20"], out=tmp_path)["sizes"]:
        (row,) = size["variants"]
        assert row["steps"] == round(20 * row["parameters"] / (8 * 32))


def test_a_dry_run_counts_what_a_real_one_then_trains(tiny, tmp_path, cli, monkeypatch, capsys):
    monkeypatch.setattr("jaxformer.studies.dry_run._TIMED_SECONDS", 0.01)
    monkeypatch.setattr("jaxformer.studies.planning.quick_check", lambda model: [])
    study = {"base": tiny(), "seeds": 1, "variants": {"full": {}}}
    planned = jf.ablate(study, out=tmp_path / "study", dry_run=True)
    assert not (tmp_path / "study").exists() and planned["to_train"] == 1
    (row,) = jf.ablate(study, out=tmp_path / "study")["variants"]
    assert planned["flops"] == pytest.approx(row["train_flops"]) and planned["seconds"] > 0
    assert planned["runs"][0]["memory_bytes"] > 16 * row["parameters"]
    shown = capsys.readouterr().err
    assert "Checking variants  0/1" in shown and "Whole study  0/1" in shown

    monkeypatch.setattr(Runner, "_train", None)
    again = cli(
        "ablate", tmp_path / "study/study.yaml", "seeds=3", "--dry-run", "--out", tmp_path / "study"
    )
    assert "2 runs are left to train" in again.stdout
