"""The launcher, against a stand-in for gcloud that only writes down what it was asked."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from scripts.launch_tpu import FOLDER, main

GCLOUD = """
import json, os, sys, tarfile
words = sys.argv[4:]
if words[0] == "scp":
    assert {"pyproject.toml", "jaxformer/errors.py"} <= set(tarfile.open(words[1]).getnames())
print(json.dumps(words), file=open(os.environ["CALLS"], "a"))
if words[0] == "list":
    print(os.environ["NODES"])
sys.exit(words[0] == os.environ.get("FAIL"))
"""
RESUME = ["resume", "lab", "--zone=z", "--tpu=v5e-16", "--out=gs://b/run"]


def program(path, source):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def cloud(tmp_path, monkeypatch):
    program(tmp_path / "bin" / "gcloud", GCLOUD)
    calls = tmp_path / "calls"
    calls.touch()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CALLS", str(calls))

    def holds(**states):
        nodes = [{"name": f"projects/p/nodes/{k}", "state": v} for k, v in states.items()]
        monkeypatch.setenv("NODES", json.dumps(nodes))

    return SimpleNamespace(
        holds=holds, calls=lambda: [json.loads(line) for line in calls.read_text().splitlines()]
    )


def test_a_dry_run_prints_every_step_and_calls_nothing(cloud, capsys):
    assert main([*RESUME, "--spot", "--project=p", "--dry-run", "--", "gpt2-124m"]) == 0
    lines = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line)[4:] for line in lines if line.startswith("gcloud")]
    assert [c[0] for c in commands] == ["list", "delete", "create", "ssh", "scp", "ssh", "ssh"]
    assert {"--accelerator-type=v5litepod-16", "--spot"} < set(commands[2])
    assert all(c[-2:] == ["--zone=z", "--project=p"] for c in commands)
    assert all("--worker=all" in c for c in commands[3:])
    assert cloud.calls() == []


@pytest.mark.parametrize(
    ("states", "status", "verbs"),
    [
        ({"lab": "PREEMPTED"}, 0, "list delete create ssh scp ssh ssh"),
        ({"other-lab": "PREEMPTED"}, 0, "list create ssh scp ssh ssh"),
        ({"lab": "READY"}, 0, "list ssh"),
        ({"lab": "CREATING"}, 1, "list"),
    ],
)
def test_resume_does_only_what_is_missing(cloud, states, status, verbs):
    cloud.holds(**states)
    assert main([*RESUME, "--", "gpt2-124m"]) == status
    assert [call[0] for call in cloud.calls()] == verbs.split()


def test_a_failed_command_stops_the_rest(cloud, monkeypatch):
    cloud.holds()
    monkeypatch.setenv("FAIL", "create")
    assert main([*RESUME, "--", "gpt2-124m"]) == 1
    assert [call[0] for call in cloud.calls()] == ["list", "create"]


@pytest.mark.skipif(not shutil.which("flock"), reason="a worker runs Linux")
def test_arguments_reach_a_worker_as_typed(cloud, tmp_path):
    typed = ["my config.yaml", 'data.prefix=it\'s $HOME; `date` "and" *: ']
    assert main(["run", "lab", "--zone=z", "--out=gs://b/a run", "--", *typed]) == 0
    script = cloud.calls()[0][3].removeprefix("--command=")

    def worker():
        return subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)

    assert "not installed" in worker().stderr
    echo = "import json, sys; print(json.dumps(sys.argv[1:]))"
    program(tmp_path / FOLDER / ".venv" / "bin" / "jaxformer", echo)
    assert worker().returncode == 0
    log, deadline = tmp_path / FOLDER / "train.log", time.monotonic() + 30
    while not (log.exists() and log.read_text().endswith("\n")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert json.loads(log.read_text()) == [
        "train",
        *typed,
        "--out",
        "gs://b/a run",
        "--distributed",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*RESUME, "--tpu=v5e-12", "--", "x"], "v5e-16"),
        ([*RESUME, "--out=runs/here", "--", "x"], "lost on preemption"),
        ([*RESUME, "--copy=absent.txt", "--", "x"], "absent.txt does not exist"),
        (RESUME, "Say what to train"),
        (["delete", "My Lab", "--zone=z"], "cannot name a slice"),
    ],
)
def test_a_mistake_is_found_before_gcloud_is_called(cloud, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err and cloud.calls() == []
