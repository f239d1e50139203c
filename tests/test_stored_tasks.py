"""Runs of all three tasks and a study, with plug-ins, exactly as the first release wrote them.

Never regenerate the files in stored/. Only the paths in them were edited, to be relative.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.config.registry import load_plugin

STORED = Path(__file__).parent / "stored" / "format-1-tasks"
TASKS = ["lm", "classification", "translation"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    load_plugin("plugins.py")


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize("task", TASKS)
def test_a_run_scores_as_it_did(task, caplog):
    then, now = read(f"{task}/result.json")["valid"], jf.evaluate(task)["valid"]
    numbers = {name: value for name, value in then.items() if isinstance(value, int | float)}
    assert {name: now[name] for name in numbers} == pytest.approx(numbers, rel=1e-4)
    assert "has changed" not in caplog.text


@pytest.mark.parametrize("task", TASKS)
def test_a_run_resumes_to_the_weights_that_it_reached_then(task, caplog):
    """So its batches, dropout masks, weight decay and optimizers are all as they were."""
    then = jf.load(task).variables
    for later in ("checkpoints/8", "average"):
        shutil.rmtree(Path(task, later), ignore_errors=True)
    Path(task, "result.json").unlink()
    halfway = jf.load(task).variables
    with caplog.at_level("INFO", "jaxformer"):
        jf.train(f"{task}/config.yaml", out=task)
    assert "from step 4" in caplog.text

    leaves = (jax.tree.leaves(tree) for tree in (halfway, jf.load(task).variables))
    for (path, end), start, found in zip(jax.tree.leaves_with_path(then), *leaves, strict=True):
        # A key's bias has no gradient but rounding errors, which Adam scales up.
        if "['key']['bias']" not in jax.tree_util.keystr(path):
            moved = np.abs(np.subtract(end, start)).max()
            np.testing.assert_allclose(found, end, atol=0.01 * moved, rtol=0, err_msg=str(path))


def test_the_study_is_reused_without_training(contents):
    def trained():
        return {p: v for p, v in contents("study/runs").items() if "checkpoints" in p.parts}

    then, before = read("study/results.json")["variants"], trained()
    now = jf.ablate("study/study.yaml", out="study")["variants"]
    assert trained() == before
    for old, new in zip(then, now, strict=True):
        assert old.keys() <= new.keys()
        for key in ("name", "values", "seconds", "parameters", "flops_per_token", "verdict"):
            assert new[key] == old[key]


def test_a_run_that_diverged_then_is_not_trained_again():
    ended = read("translation/result.json") | {"status": "diverged"}
    Path("translation/result.json").write_text(json.dumps(ended))
    with pytest.raises(jf.RunError, match="diverged"):
        jf.train("translation/config.yaml", out="translation")
    assert read("translation/result.json") == ended
