"""Whole studies, of very small models."""

import json
import shutil
import weakref
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import stats

import jaxformer as jf
from jaxformer.config.study import TUNING_SEED, read_study
from jaxformer.paths import as_path
from jaxformer.studies import batching
from jaxformer.studies.expansion import expand_study, preparer
from jaxformer.studies.worker import Worker
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.key import trace_run

PLUGINS = Path(__file__).parent.parent / "plugins"


@pytest.fixture(scope="module")
def study(tiny):
    variants = {"full": {}, "one head": {"model.heads": np.int64(1)}}
    return {"base": tiny(), "seeds": 2, "tune": False, "variants": variants}


@pytest.fixture(scope="module")
def done(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("done") / "study"
    jf.ablate(study, out=folder)
    return folder


@pytest.fixture
def copy(done, tmp_path):
    return shutil.copytree(done, tmp_path / "a [b]* 实验")


def read(path):
    return json.loads(path.read_bytes())


def test_the_table_is_that_of_the_runs_as_each_would_train_alone(tiny, done, tmp_path):
    results = read(done / "results.json")
    full, other = results["variants"]
    alone = jf.train(tiny(**{"model.heads": 1, "seed": 1}), out=tmp_path)
    assert results["metric"] == "bits_per_character"
    assert other["values"][1] == alone["valid"]["bits_per_character"]
    assert other["parameters"] == alone["parameters"]
    test = stats.ttest_rel(other["values"], full["values"])
    assert other["seed_interval"] == pytest.approx(list(test.confidence_interval()))
    assert other["covers_sample"] and other["differs"] == {"model.heads": [2, 1]}
    assert (full["verdict"], full["tuned"]) == ("baseline", {})
    for name in ("report.html", "report.md", "table.tex"):
        text = (done / name).read_text(encoding="utf-8")
        assert "one head" in text and "nothing was tuned" in text.lower()
    assert jf.report(done, out=tmp_path / "again")["variants"] == results["variants"]


def test_new_seeds_subsets_and_earlier_reports(copy, trained, caplog):
    again = copy / "study.yaml"
    full = jf.ablate(again, ["seeds=3"], out=copy)
    assert [config.seed for config in trained] == [2, 2]
    assert full["looks"] == [[0, 1], [0, 1, 2]]
    assert "not 5% but up to about" in (copy / "report.html").read_text(encoding="utf-8")

    part = jf.ablate(again, ["variants.one head=null"], out=copy)
    assert read(copy / "results.json") == full and "part of the study" in caplog.text
    assert read(copy / part["folder"] / "results.json") == part == jf.report(copy / part["folder"])

    # A renamed variant keeps its runs, a twin shares them, and the last report is kept too.
    changes = ["variants.one head=null", "variants.单头.model.heads=1", "variants.twin={}"]
    rows = jf.ablate(again, changes, out=copy)["variants"]
    assert [row["runs"] for row in rows] == [full["variants"][i]["runs"] for i in (0, 1, 0)]
    assert read(copy / "earlier/1/results.json") == full and len(trained) == 2


def test_by_default_the_rate_is_tuned_on_its_own_seed_with_one_trace(
    tiny, tmp_path, trained, monkeypatch
):
    traces, step = [], CompiledStep._step
    monkeypatch.setattr(CompiledStep, "_step", lambda *a: traces.append(1) or step(*a))
    (tmp_path / "test.txt").write_text("a text to test on\n" * 9, encoding="utf-8")
    base = tiny(**{"data.test": str(tmp_path / "test.txt")})
    results = jf.ablate({"base": base, "seeds": 1, "variants": {"full": {}}}, out=tmp_path / "s")
    (row,) = results["variants"]
    tested = [run.parent.name for run in tmp_path.rglob("result.json") if read(run)["test"]]
    assert tested == ["seed-0"]
    rates, scores = zip(*(own.values() for own in row["sweep"]), strict=True)
    best = int(np.argmin(scores))
    assert 0 < best < len(rates) - 1 and rates[best] > 0.01 and len(traces) == 1
    assert row["tuned"] == {"optimizer.learning_rate": rates[best]} and not row["rate_at_edge"]
    assert [config.seed for config in trained] == [TUNING_SEED] * len(rates) + [0]
    assert trained[-1].optimizer.learning_rate == row["learning_rate"] == rates[best]


@pytest.mark.slow
def test_another_key_is_tuned_under_the_same_budget(study, tmp_path, trained):
    changes = {"tune.train.batch_size": [4, 8], "equal": "tokens", "seeds": 1}
    changes |= {"learning_rates": [0.01], "variants.one head": None}
    (row,) = jf.ablate(study, changes, out=tmp_path)["variants"]
    assert {(c.train.batch_size, c.train.steps) for c in trained} == {(8, 8), (4, 16)}
    best = min(row["trials"], key=lambda trial: trial["value"])["settings"]
    assert row["tuned"] == best and row["steps"] == 64 // best["train.batch_size"]


def test_plugins_a_leak_and_a_divergence_all_reach_the_table(copy, cli, trained):
    changes = ["variants.one head=null", "variants.wild.optimizer.learning_rate=1e30", "seeds=1"]
    changes += [f"variants.{name}.model.attention={name}" for name in ("gated", "leaky")]
    plugins = [f"--plugin={PLUGINS / name}_attention.py" for name in ("gated", "leaky")]
    printed = cli("ablate", copy / "study.yaml", *changes, "--out", copy, "--json", *plugins)
    full, wild, gated, leaky = json.loads(printed.stdout)["variants"]
    assert gated["parameters"] > full["parameters"]
    assert (gated["verdict"], gated["p_value"]) == ("inconclusive", None)
    assert (leaky["verdict"], leaky["values"]) == ("invalid", []) and "It sees" in leaky["note"]
    assert wild["verdict"] == "diverged" and len(trained) == 2


@pytest.mark.slow
def test_a_plugin_that_ignores_the_config_is_marked(tiny, tmp_path):
    class Careless(nn.Module):
        config: jf.ModelConfig

        @nn.compact
        def __call__(self, x, *, train=False):
            return nn.Dense(16)(x)

    jf.register("ffn", "careless", Careless)
    variants = {"full": {}, "mine": {"model.ffn": "careless"}}
    study = {"base": tiny(**{"model.bias": False}), "seeds": 1, "tune": False}
    rows = jf.ablate(study | {"variants": variants}, out=tmp_path)["variants"]
    assert rows[0]["warnings"] == [] and "has biases" in rows[1]["warnings"][0]


def test_seeds_batched_under_vmap_give_the_same_table(study, done, tmp_path, monkeypatch):
    batched, together = [], CompiledStep._step_together
    monkeypatch.setattr(
        CompiledStep, "_step_together", lambda *a: batched.append(1) or together(*a)
    )
    results = jf.ablate(study | {"variants": {"full": {}}}, ["batch_seeds=true"], out=tmp_path)
    expected = read(done / "results.json")["variants"][0]["values"]
    assert batched == [1]
    assert results["variants"][0]["values"] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def programs(tiny, tmp_path):
    def expand(variants):
        study = read_study({"base": tiny(), "variants": variants})
        (size,), _ = expand_study(study, preparer(as_path(tmp_path)))
        return [program for _, program in size.programs()]

    return expand


def test_an_accelerator_batches_seeds_only_if_that_measures_faster(programs, monkeypatch):
    run, compiled = programs({"full": {}})[0].load(0)
    assert np.isfinite(batching.time_seeds(run, compiled, 2, steps=1)).all()
    compiled.on_cpu = False
    for seconds, batched in (((1.0, 0.5), True), ((1.0, 1.0), False)):
        monkeypatch.setattr(batching, "time_seeds", lambda *arguments, own=seconds: own)
        assert batching.batches_seeds(run, compiled, 2, None) == batched


def test_variants_that_share_a_seed_start_from_the_same_weights(programs):
    tables = []
    for program in programs({"full": {}, "deep": {"model.layers": 2}}):
        with jax.set_mesh(program.meshes[0]):
            blocks = program.load(0)[1].start(3, 0.1, {}).params["decoder"]["blocks"]
        tables.append(np.asarray(blocks["ffn"]["up"]["kernel"])[0])
    np.testing.assert_array_equal(*tables)


def test_variants_share_their_parent_and_keep_the_studys_dropout(tiny, programs, done):
    parent = str(min(done.glob("runs/full-*/*")))
    changes = {"init_from": parent, "optimizer.beta1": 0.5}
    first, second = programs({"a": {"init_from": parent}, "b": changes})
    ours, theirs = (jax.tree.leaves(own.run.initial) for own in (first, second))
    assert ours and all(a is b for a, b in zip(ours, theirs, strict=True))
    study = {"base": tiny(**{"model.dropout": 0.0}), "variants": {"a": {"init_from": parent}}}
    (size,), _ = expand_study(read_study(study), preparer(as_path(done)))
    assert size.baseline.run.config.model.dropout == 0


@pytest.mark.parametrize(
    ("task", "metric"), [("classification", "accuracy"), ("translation", "bleu")]
)
@pytest.mark.slow
def test_the_other_tasks(task, metric, tiny, tmp_path):
    study = {"base": tiny(task, **{"decoding.beam_size": 1}), "seeds": 2, "tune": False}
    results = jf.ablate(study | {"variants": {"full": {}}}, out=tmp_path)
    runs = sorted(tmp_path.glob("runs/*/*/result.json"))
    assert (results["metric"], results["higher_is_better"]) == (metric, True)
    assert results["variants"][0]["values"] == [read(run)["valid"][metric] for run in runs]


def test_a_continued_run_is_not_pooled(study, copy, tmp_path):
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
        (["tune.model.dropuot=[0, 0.1]"], "Did you mean 'model.dropout'"),
        (["variants.x.model.heads=5"], "variant 'x'.*does not divide"),
        (["variants.x.seed=5"], "sets for all"),
        (["variants.x.data.valid_fraction=0.3"], "another valid split"),
        (["variants.x.data.tokenizer=byte", "metric=loss"], "another tokenizer"),
        (["metric=bleu"], "no metric 'bleu'"),
        (["split=test"], "set data.test"),
        (["seeds=[1, 1]"], "only once"),
        (["tokens_per_parameter=1e308"], "more than the limit"),
        (["train.steps=9"], r"different base run[\s\S]*train.steps: 8 there, 9 here"),
    ],
)
def test_mistakes_are_refused_before_anything_changes(overrides, message, study, done, contents):
    before = contents(done)
    with pytest.raises(jf.InputError, match=message):
        jf.ablate(study, overrides, out=done)
    assert contents(done) == before


def test_damaged_runs_are_set_aside_and_a_result_stands_without_weights(
    study, copy, trained, caplog
):
    before = read(copy / "results.json")["variants"]
    runs = [copy / path for row in before for path in row["runs"]]
    for run, name in zip(runs, ("config.yaml", "result.json"), strict=False):
        (run / name).write_bytes((run / name).read_bytes()[:70])
    (runs[2] / "result.json").unlink()
    for part in runs[2].glob("checkpoints/*/info/metadata"):
        part.write_text("{")
    shutil.rmtree(runs[3] / "checkpoints")
    after = jf.ablate(study, ["keep_weights=false"], out=copy)["variants"]
    assert [row["values"] for row in after] == [row["values"] for row in before]
    assert after[1]["valid_curve"]["steps"] == [2, 4, 6, 8]
    assert len(trained) == caplog.text.count("was moved to") == 3
    assert len(list(copy.glob("damaged/*/checkpoints"))) == 3
    assert not list(copy.glob("runs/*/*/checkpoints"))


def test_a_report_of_an_unfinished_study_or_against_another_baseline(copy, cli):
    full = read(copy / "results.json")
    turned = json.loads(cli("report", copy, "--baseline", "one head", "--json").stdout)
    assert [row["name"] for row in turned["variants"]] == ["one head", "full"]
    assert turned["variants"][1]["difference"] == pytest.approx(-full["variants"][1]["difference"])

    shutil.rmtree(copy / full["variants"][1]["runs"][0])
    printed = cli("report", copy)
    assert "1 run has yet to end" in " ".join(printed.stdout.split())
    assert read(copy / "unfinished/results.json")["variants"][1]["seeds"] == [1]
    assert read(copy / "results.json") == full
    assert cli("report", copy, "--baseline", "on").exit_code == 2
    assert cli("report", copy / "runs").exit_code == 2
    assert cli("report", copy, "--out", copy / "runs").exit_code == 2


def test_a_dry_run_counts_what_a_real_one_trains(study, done, cli, contents, monkeypatch):
    monkeypatch.setattr("jaxformer.studies.dry_run._TIMED_SECONDS", 0.01)
    before, row = contents(done), read(done / "results.json")["variants"][0]
    planned = jf.ablate(study, ["seeds=3", "variants.one head=null"], out=done, dry_run=True)
    assert planned["to_train"] == 1 and planned["seconds"] > 0
    assert planned["flops"] == pytest.approx(row["train_flops"])
    assert planned["runs"][0]["memory_bytes"] > 16 * row["parameters"]
    # Tuning needs the three rates at least, and the stored runs count only if their rate wins.
    tuned = cli("ablate", done / "study.yaml", "tune=true", "--dry-run", "--out", done)
    assert "10 runs are left to train" in tuned.stdout and contents(done) == before


def test_a_variant_that_trains_on_the_scored_text_is_invalid(tiny, tmp_path, trained):
    lines = [
        f"line {n * 7919 % 1000} of a text that is long enough to be noticed\n" for n in range(90)
    ]
    texts = {"a": lines[:40], "b": lines[40:80], "valid": lines[80:], "all": lines}
    for name, own in texts.items():
        (tmp_path / f"{name}.txt").write_text("".join(own))
    data = {
        f"data.{key}": str(tmp_path / f"{name}.txt")
        for key, name in [("train", "a"), ("valid", "valid")]
    }
    variants = {name: {"data.train": str(tmp_path / f"{name}.txt")} for name in ("a", "b", "all")}
    study = {"base": tiny(**data), "variants": variants, "seeds": 1, "tune": False}
    rows = jf.ablate(study, {"train.steps": 1}, out=tmp_path / "study")["variants"]
    assert [row["verdict"] for row in rows] == ["baseline", "inconclusive", "invalid"]
    assert "has 100% of the text" in rows[2]["note"] and len(trained) == 2


def test_variants_that_differ_in_the_optimizers_numbers_share_their_programs(programs):
    def traced(changes):
        (program,) = programs({"one": {"optimizer.name": "muon", "train.ema": 0.9} | changes})
        return trace_run(*program.peek())

    numbers = {"weight_decay": 0.3, "embedding_rate_scale": 4, "head_rate_scale": 0.5, "eps": 1e-6}
    numbers |= {"clip_norm": 0.1, "beta1": 0.8, "beta2": 0.9, "momentum": 0.7, "warmup_steps": 3}
    numbers |= {"decay_fraction": 0.4, "final_rate_scale": 0.1}
    changes = {f"optimizer.{key}": value for key, value in numbers.items()}
    first, second = traced({}), traced(changes | {"train.steps": 77, "train.ema": 0.5})
    assert first.lowered == second.lowered and first.program != second.program
    assert traced({"optimizer.clip_norm": None}).lowered != first.lowered


@pytest.mark.slow
def test_compiled_programs_do_not_pile_up(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxformer.studies.worker._MOST_LOADED", 1)
    monkeypatch.setattr("jaxformer.studies.checking._MOST_TRACED", 0)
    monkeypatch.setattr("jaxformer.studies.programs._DROPPED_AT_ONCE", 1)
    alive, counts, train = weakref.WeakSet(), [], Worker._train

    def counting(worker, claims):
        train(worker, claims)
        alive.update(compiled for _, compiled in worker._loaded.values())
        counts.append(len(alive))

    monkeypatch.setattr(Worker, "_train", counting)
    study = {"base": tiny(), "grid": {"train.steps": [1, 2, 3]}, "seeds": 1, "tune": False}
    jf.ablate(study, {"model.ffn": "none"}, out=tmp_path)
    assert counts == [1, 1, 1]
