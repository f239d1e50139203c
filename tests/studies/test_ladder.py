"""Budgets, sizes and rungs."""

import csv
import json

import pytest

import jaxformer as jf
from jaxformer.config.study import read_study
from jaxformer.judging.table import Rung
from jaxformer.paths import as_path
from jaxformer.studies.expansion import expand_study, preparer
from jaxformer.studies.rungs import _grown, expand_rung
from jaxformer.training.trainer import Trainer

SIZES = {
    "large": {"model.width": 32, "train.steps": 400},
    "1.5": {"train.steps": 100},
    "medium": {"model.width": 24, "train.steps": 200},
}


@pytest.fixture
def ladder(tiny):
    variants = {"full": {}, "one-head": {"model.heads": 1}}
    return {"base": tiny(), "seeds": 2, "sizes": SIZES, "variants": variants}


def expanded(study, folder, overrides=()):
    return expand_study(read_study(study, overrides), preparer(as_path(folder)))[0]


@pytest.mark.slow
def test_a_ladder_reports_as_sizes_end_and_brackets_a_better_variant(
    tiny, tmp_path, trained, monkeypatch
):
    """A slow baseline needs about twice the steps of its twin at twice the learning rate."""
    sizes = {name: {"train.steps": steps} for name, steps in (("c", 32), ("a.1", 8), ("b", 16))}
    variants = {
        "slow": {"optimizer.learning_rate": 2e-3},
        "fast": {"optimizer.learning_rate": 4e-3},
    }
    study = {"base": tiny(), "seeds": 2, "sizes": sizes, "variants": variants}
    finish = Trainer.finish

    def report_before_a_run_of(steps):
        def interrupted(trainer):
            if trainer.step >= steps:
                raise KeyboardInterrupt
            finish(trainer)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "finish", interrupted)
            jf.ablate(study, out=tmp_path)
        early = json.loads((tmp_path / "results.json").read_text())
        return early["size"], early["missing_runs"], len(trained)

    assert report_before_a_run_of(32) == ("b", 4, 8)
    assert report_before_a_run_of(33) == ("c", 0, 12)

    results = jf.ablate(study, out=tmp_path)
    assert [size["name"] for size in results["sizes"]] == ["a.1", "b", "c"]
    (rung,), (gain,) = results["rungs"], results["scaling"]
    assert rung["name"] == "slow above c" and rung["variants"][0]["steps"] > 64
    assert len(trained) == 14 and 1.5 < gain["sizes"][-1]["multiplier"] < 2.7
    with (tmp_path / "runs.csv").open() as file:
        assert [row["size"] for row in csv.DictReader(file)][:12:4] == ["a.1", "b", "c"]
    assert jf.report(tmp_path)["scaling"] == results["scaling"]


def test_a_rung_grows_the_model_as_the_ladder_did(ladder, tmp_path):
    steps = [{"model.width": w, "model.heads": w // 16, "model.layers": 2} for w in (32, 64, 96)]
    assert _grown(steps, 1) == {"model.width": 128, "model.heads": 8}
    assert _grown(steps[::-1], 0.3) == {"model.width": 32, "model.heads": 2}

    study = read_study(ladder, ["variants.one-head=null"])
    prepare = preparer(as_path(tmp_path))
    sizes, _ = expand_study(study, prepare)
    for rung, end, width in ((Rung("full", "up", 4), -1, 48), (Rung("full", "down", 1 / 4), 0, 8)):
        size, _ = expand_rung(rung, sizes, prepare)
        ratio = size.baseline.budget.flops / sizes[end].baseline.budget.flops
        assert ratio == pytest.approx(rung.compute, rel=0.02)
        assert size.baseline.run.config.model.width == width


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


@pytest.mark.parametrize("equal", ["tokens", "flops", "parameters"])
def test_budgets_are_met(equal, tiny, tmp_path):
    variants = {"full": {}, "deep": {"model.layers": 2}, "half": {"train.batch_size": 4}}
    variants["bare"] = {"model.ffn": "none", "model.head_dim": 8}
    base = tiny(**{"train.steps": 500, "optimizer.warmup_steps": 50, "model.width": 32})
    (size,) = expanded({"base": base, "equal": equal, "variants": variants}, tmp_path)
    for _, program in size.programs():
        spent, config = getattr(program.budget, equal), program.run.config
        assert spent == pytest.approx(getattr(size.baseline.budget, equal), rel=0.02)
        assert config.train.steps / config.optimizer.warmup_steps == pytest.approx(10, rel=0.03)


def test_tokens_per_parameter_sets_the_length(tiny, tmp_path):
    sizes = {"small": {}, "large": {"model.width": 32}}
    study = {"base": tiny(), "sizes": sizes, "variants": {"full": {}}}
    for size in expanded(study, tmp_path, ["tokens_per_parameter=20"]):
        budget = size.baseline.budget
        assert budget.steps == round(20 * budget.parameters / (8 * 32))
