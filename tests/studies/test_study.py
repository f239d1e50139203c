"""Whole studies, of very small models."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from scipy import stats

import jaxformer as jf
from jaxformer.config.registry import load_plugin
from jaxformer.config.study import read_study
from jaxformer.studies import runner
from jaxformer.studies.expansion import expand_study
from jaxformer.studies.reuse import RunFinder
from jaxformer.training.compiled_step import CompiledStep

PLUGINS = Path(__file__).parent.parent / "plugins"


@pytest.fixture(scope="module")
def study(tiny):
    return {
        "base": tiny(),
        "seeds": 2,
        "variants": {"full": {}, "one head": {"model.heads": np.int64(1)}},
    }


@pytest.fixture(scope="module")
def done(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("done") / "study"
    jf.ablate(study, out=folder)
    return folder


@pytest.fixture
def copy(done, tmp_path):
    return shutil.copytree(done, tmp_path / "copy")


@pytest.fixture
def started(monkeypatch):
    """The (seed, rate) of each run that starts."""
    calls, start = [], CompiledStep.start

    def noting(program, seed, rate, given):
        calls.append((seed, rate))
        return start(program, seed, rate, given)

    monkeypatch.setattr(CompiledStep, "start", noting)
    return calls


def test_the_table_is_that_of_the_runs_as_each_would_train_alone(tiny, done, tmp_path):
    results = json.loads((done / "results.json").read_text())
    full, other = results["variants"]
    alone = jf.train(tiny(**{"model.heads": 1, "seed": 1}), out=tmp_path)
    assert results["metric"] == "bits_per_character"
    assert (other["values"][1], other["parameters"]) == (
        alone["valid"]["bits_per_character"],
        alone["parameters"],
    )
    test = stats.ttest_rel(other["values"], full["values"])
    assert other["p_value"] == pytest.approx(test.pvalue)
    assert other["interval"] == pytest.approx(list(test.confidence_interval()))
    assert full["verdict"] == "baseline"
    assert "one head" in (done / "report.html").read_text(encoding="utf-8")
    assert "one head" in (done / "results.csv").read_text(encoding="utf-8")


def test_only_a_new_seed_or_variant_is_run(copy, started):
    jf.ablate(copy / "study.yaml", out=copy)
    assert started == []
    results = jf.ablate(copy / "study.yaml", ["seeds=3", "variants.bare.model.ffn=none"], out=copy)
    assert [seed for seed, _ in started] == [2, 2, 0, 1, 2]
    assert [v["name"] for v in results["variants"]] == ["full", "one head", "bare"]


def test_a_sweep_compiles_once_and_chooses_on_its_own_seed(tiny, tmp_path, started, monkeypatch):
    traces, step = [], CompiledStep._step
    monkeypatch.setattr(
        CompiledStep, "_step", lambda *arguments: traces.append(1) or step(*arguments)
    )
    rates = [1e-5, 1e-2, 1e30]
    study = {"base": tiny(), "seeds": 2, "learning_rates": rates, "variants": {"full": {}}}
    (variant,) = jf.ablate(study, out=tmp_path)["variants"]
    assert started == [*((999_999, rate) for rate in rates), (0, 1e-2), (1, 1e-2)]
    assert (variant["learning_rate"], len(traces)) == (1e-2, 1)


def test_plugins_a_leak_and_a_divergence_all_reach_the_table(tiny, tmp_path, cli):
    variants = {
        "full": {},
        "gated": {"model.attention": "gated"},
        "leaky": {"model.attention": "leaky"},
        "wild": {"optimizer.learning_rate": 1e30},
    }
    (tmp_path / "s.yaml").write_text(json.dumps({"base": tiny(), "seeds": 1, "variants": variants}))
    plugins = [f"--plugin={PLUGINS / name}_attention.py" for name in ("gated", "leaky")]
    printed = cli("ablate", tmp_path / "s.yaml", "--out", tmp_path / "out", "--json", *plugins)
    full, gated, leaky, wild = json.loads(printed.stdout)["variants"]
    assert gated["parameters"] > full["parameters"]
    assert (gated["failed_checks"], gated["verdict"], gated["p_value"]) == (
        [],
        "inconclusive",
        None,
    )
    assert "causality" in leaky["failed_checks"]
    assert wild["verdict"] == "diverged"


@pytest.mark.slow
def test_an_edited_plugin_never_returns_the_old_result(study, copy, tmp_path, started):
    values = []
    for factor in (1, 1, 2):
        (tmp_path / "mine.py").write_text(
            "import flax.linen as nn, jaxformer as jf\n"
            "class Mine(nn.Module):\n"
            "    config: jf.ModelConfig\n"
            f"    def __call__(self, x, train=False): return {factor} * x\n"
            "jf.register('ffn', 'edited', Mine)\n"
        )
        load_plugin(tmp_path / "mine.py")
        results = jf.ablate(study, ["seeds=1", "variants.mine.model.ffn=edited"], out=copy)
        values.append(results["variants"][2]["mean"])
    assert len(started) == 2
    assert values[0] == values[1] != values[2]


def test_seeds_batched_under_vmap_give_the_same_table(study, done, tmp_path, monkeypatch):
    batched, together = [], CompiledStep._step_together
    monkeypatch.setattr(
        CompiledStep, "_step_together", lambda *a: batched.append(1) or together(*a)
    )
    results = jf.ablate(study | {"variants": {"full": {}}}, ["batch_seeds=true"], out=tmp_path)
    expected = json.loads((done / "results.json").read_text())["variants"][0]["values"]
    assert batched == [1]
    assert results["variants"][0]["values"] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def expand(tiny, tmp_path):
    def variants(changes):
        sizes, _ = expand_study(read_study({"base": tiny(), "variants": changes}), tmp_path)
        return sizes[0].variants

    return variants


@pytest.mark.parametrize(("seconds", "batched"), [((1.0, 0.5), True), ((1.0, 1.0), False)])
def test_an_accelerator_batches_seeds_only_if_that_measures_faster(
    seconds, batched, expand, monkeypatch
):
    (variant,) = expand({"full": {}})
    program, jobs = variant.programs[0], [variant.job.varied(seed, 0.01) for seed in (0, 1)]
    assert np.isfinite(runner.time_seeds(program, jobs, steps=1)).all()
    program.on_cpu = False
    monkeypatch.setattr(runner, "time_seeds", lambda *arguments: seconds)
    assert runner.Runner(None, None, None, None)._batches_seeds(program, jobs) == batched


@pytest.mark.parametrize(
    ("task", "metric"), [("classification", "accuracy"), ("translation", "bleu")]
)
@pytest.mark.slow
def test_the_other_tasks(task, metric, tiny, tmp_path):
    base = tiny(task, **{"decoding.beam_size": 1})
    results = jf.ablate({"base": base, "seeds": 2, "variants": {"full": {}}}, out=tmp_path)
    runs = sorted(tmp_path.glob("runs/*/*/result.json"))
    assert (results["metric"], results["higher_is_better"]) == (metric, True)
    assert results["variants"][0]["values"] == [
        json.loads(r.read_text())["valid"][metric] for r in runs
    ]


def test_runs_of_different_precision_or_runtime_have_different_folders(expand, tmp_path):
    changes = [{}, {"runtime.precision": "bfloat16"}, {"runtime.remat": True}, {"model.heads": 2}]
    variants = [expand({"same name": change})[0] for change in changes]
    paths = [RunFinder(epath.Path(tmp_path), [v]).locate(v, v.job) for v in variants]
    assert len(set(paths)) == 3
    assert paths[0] == paths[3]


def test_a_continued_run_is_not_pooled(study, copy):
    run = min(copy.glob("runs/full-*/*"))
    jf.train(run / "config.yaml", ["train.steps=12"], out=run)
    with pytest.raises(jf.InputError, match="replanned"):
        jf.ablate(study, out=copy)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed_s=3"], "Did you mean 'seeds'"),
        (["steps=3"], "Did you mean 'train.steps'"),
        (["variants.x.model.hedas=1"], "variant 'x'.*Did you mean 'model.heads'"),
        (["variants.x.model.heads=5"], "variant 'x'.*does not divide"),
        (["variants.x.seed=5"], "sets for all"),
        (["variants.x.data.valid_fraction=0.3"], "another valid split"),
        (["variants.x.data.tokenizer=byte", "metric=loss"], "another tokenizer"),
        (["metric=bleu"], "no metric 'bleu'"),
        (["split=test"], "set data.test"),
        (["seeds=[1, 1]"], "only once"),
        (["train.steps=9"], r"different base run[\s\S]*train.steps: 8 there, 9 here"),
    ],
)
def test_mistakes_are_refused_before_anything_changes(overrides, message, study, done, contents):
    before = contents(done)
    with pytest.raises(jf.InputError, match=message):
        jf.ablate(study, overrides, out=done)
    assert contents(done) == before


def test_variants_that_share_a_seed_start_from_the_same_weights(expand):
    tables = []
    for variant in expand({"full": {}, "deep": {"model.layers": 2}}):
        with jax.set_mesh(variant.programs[0].mesh):
            blocks = variant.programs[0].start(3, 0.1, {}).params["decoder"]["blocks"]
        tables.append(np.asarray(blocks["ffn"]["up"]["kernel"])[0])
    np.testing.assert_array_equal(*tables)


def test_a_result_stands_without_its_weights(study, copy, started):
    before = json.loads((copy / "results.json").read_text())["variants"]
    for checkpoints in list(copy.glob("runs/*/*/checkpoints")):
        shutil.rmtree(checkpoints)
    assert (jf.ablate(study, out=copy)["variants"], started) == (before, [])
    assert before[0]["valid_curve"]["steps"] == [2, 4, 6, 8]


def test_an_unresumable_run_is_trained_again_and_need_not_keep_weights(study, copy, started):
    before = json.loads((copy / "results.json").read_text())["variants"][0]
    run = copy / before["runs"][1]
    (run / "result.json").unlink()
    for part in run.glob("checkpoints/*/info/metadata"):
        part.write_text("{")
    after = jf.ablate(study, ["keep_weights=false"], out=copy)["variants"][0]
    assert (after["values"], [seed for seed, _ in started]) == (before["values"], [1])
    assert [(copy / path / "checkpoints").exists() for path in after["runs"]] == [True, False]
    assert len(list(copy.glob("damaged/*/checkpoints"))) == 1
