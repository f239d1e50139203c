"""No path that a command takes is read as a pattern, whatever characters it holds."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

ODD = "[v2] a*b? {c} 研究 $x^$ 50%20#"


@pytest.mark.slow
def test_every_command_takes_odd_paths(cli, tiny, corpus_file, tmp_path, monkeypatch):
    def run(*arguments):
        result = cli(*arguments)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    home = tmp_path / ODD
    (home / f"data {ODD}").mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.setenv("JAXFORMER_CACHE", str(home / f"cache {ODD}"))
    text = shutil.copy(corpus_file, f"data {ODD}/{ODD}.txt")
    config, plugin, out = f"{ODD}.yaml", f"{ODD}.py", f"run {ODD}"
    Path(config).write_text(yaml.safe_dump(tiny(**{"data.train": f"data {ODD}/*.txt"})))
    Path(plugin).write_text("from pathlib import Path\nPath('ran').touch()\n")

    assert f"{ODD}.txt" in run("prepare", config, "--plugin", plugin) and Path("ran").exists()
    then = json.loads(run("train", config, "--out", out, "--json"))["valid"]

    monkeypatch.chdir(tmp_path)  # The stored config must find its files from anywhere.
    out, text = home / out, home / text
    shutil.rmtree(out / "checkpoints/8")
    (out / "result.json").unlink()
    resumed = json.loads(run("train", out / "config.yaml", "--out", out, "--json"))
    assert resumed["valid"] == then == json.loads(run("evaluate", out, "--json"))["valid"]

    exported, scored = home / f"export {ODD}", (f"data.test={text}", "--json")
    run("export", out, "--format", "hf", "--out", exported)
    ours, theirs = (
        json.loads(run("evaluate", model, *scored))["test"] for model in (out, exported)
    )
    assert theirs["loss"] == pytest.approx(ours["loss"], rel=1e-4)
    run("prepare", home / config, f"data.tokenizer={exported}")
    run("prepare", "finetune", f"init_from={exported}", f"data.train={text}", "data.max_len=8")
    run("describe", out, exported)
    run("generate", exported, "--prompt", "the", "--max-new-tokens", "2")
    run("inspect", out, "--text", "the cat", "--out", home / f"page {ODD}.html")
    assert (home / f"page {ODD}.html").stat().st_size
