"""A run or study keeps the reading of its data that it was trained with."""

import json
import re
import shutil
from pathlib import Path

import pytest

import jaxformer as jf
from jaxformer.config import DataConfig
from jaxformer.data import prepare
from jaxformer.runs.folder import RunFolder
from jaxformer.tasks import TASKS
from jaxformer.training.prepared_run import prepare_run


def write(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Inputs that the two versions of the reader read differently."""
    monkeypatch.chdir(tmp_path)
    for split, size in (("train", 20), ("test", 6)):
        rows = (
            {"question": f"{split} {i}?", "answer": "yes" if i % 2 else "no"} for i in range(size)
        )
        write(f"set/{split}.jsonl", rows)
    Path("set/README.md").write_text("About the data.")
    write("pairs.jsonl", ({"en": f"cat {i}", "de": f"Katze {i}"} for i in range(8)))
    write("reversed.jsonl", ({"de": f"Hund {i}", "en": f"dog {i}"} for i in range(4)))


# The start of the hashes that the first release gave, for the training and validation splits.
@pytest.mark.parametrize(
    ("task", "data", "expected"),
    [
        ("lm", {"train": "set"}, "f3ace351 43a2b053"),
        ("lm", {"train": "set/train.jsonl"}, "0063c213 f1cda918"),
        ("classification", {"train": "set"}, "261e2500 656ea0c9"),
        ("translation", {"train": "pairs.jsonl", "valid": "reversed.jsonl"}, "c751cdd6 a9781f43"),
    ],
)
def test_version_1_reads_as_the_first_release_did(task, data, expected):
    def hashes(version):
        corpus = prepare(task, DataConfig(**data, reader_version=version), 16)
        return " ".join(digest[:8] for digest in corpus.hashes.values())

    assert hashes(2) != hashes(1) == expected


def as_the_first_release_wrote_it(folder):
    for path in Path(folder).rglob("*.yaml"):
        path.write_text(re.sub(r" *reader_version: 1\n", "", path.read_text()))
    for path in Path(folder).rglob("run.json"):
        values = json.loads(path.read_text())
        del values["columns"]
        path.write_text(json.dumps(values))


def test_an_old_study_is_reused_and_its_runs_resume(tiny, contents):
    base = tiny(**{"data.train": "set"})
    study = {"base": base, "seeds": 1, "variants": {"only": {}}}
    then = jf.ablate(study, ["data.reader_version=1"], out="study")["variants"][0]["values"]
    as_the_first_release_wrote_it("study")
    before = contents("study/runs")
    for again in (study, "study/study.yaml"):
        assert jf.ablate(again, out="study")["variants"][0]["values"] == then
    assert contents("study/runs") == before

    (stored,) = Path("study/runs").glob("*/seed-0")
    assert jf.evaluate(stored)["valid"]["bits_per_character"] == pytest.approx(then[0], rel=1e-5)
    for name, config in (("by command", base), ("by file", "by file/config.yaml")):
        shutil.rmtree(shutil.copytree(stored, Path(name)) / "checkpoints/8")
        Path(name, "result.json").unlink()
        result = jf.train(config, out=name)
        assert result["valid"]["bits_per_character"] == pytest.approx(then[0], rel=1e-5)


@pytest.mark.parametrize("old", [False, True])
def test_a_file_that_is_scored_later_follows_the_training_columns(
    old, tiny, random_variables, monkeypatch
):
    data = {"data.train": "pairs.jsonl", "data.reader_version": 1 if old else 2}
    run, folder = prepare_run(tiny("translation", **data)), RunFolder("run")
    jf.save("run", run.task.model, random_variables(run.task.model))
    folder.create(run.config, run.manifest, run.task.corpus.tokenizer)
    if old:
        as_the_first_release_wrote_it("run")
    else:
        other_way = {"train": "reversed.jsonl"}
        tuned = prepare_run({"task": "translation", "init_from": "run", "data": other_way})
        assert any("set data.source_column=en" in note for note in tuned.task.corpus.notes)
        Path("pairs.jsonl").unlink()

    def first_source(self, params, split, devices):
        return {"source": self.corpus.splits[split].sources()[0]}

    monkeypatch.setattr(TASKS["translation"], "evaluate", first_source)
    assert jf.evaluate("run", ["data.test=reversed.jsonl"]) == {"test": {"source": "dog 0"}}
