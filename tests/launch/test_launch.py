"""The launcher, against stand_in.py. PATH holds no real gcloud, pip or uv."""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxformer
from jaxformer.launch import watch
from jaxformer.launch.snapshot import Snapshot
from scripts.launch_tpu import FOLDER, main

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="a worker runs Linux")

HERE = Path(__file__).parent
SLICE = ["lab", "--zone=z", "--tpu=v5e-16", "--out=gs://b/run"]
RESUME, WATCH = ["resume", *SLICE], ["watch", *SLICE]
# Checking a command that names no model traces nothing, which keeps these tests quick.
EVALUATE = ["--out=gs://b/eval.json", "--", "evaluate", "gs://b/run"]
STUDY = """
base: {task: lm, model: {width: 16, heads: 2, layers: 1}, data: {train: corpus.txt}}
variants: {plain: {}, mine: {model.ffn: launched}}
"""
PLUGIN = """
import flax.linen as nn, jaxformer as jf
class Launched(nn.Module):
    config: jf.ModelConfig
    @nn.compact
    def __call__(self, x, **options):
        return nn.Dense(self.config.width)(x)
jf.register("ffn", "launched", Launched)
"""


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        self.plan()

    def plan(self, **events):
        plan = {name.replace("_", "-"): value for name, value in events.items()}
        (self.folder / "plan.json").write_text(json.dumps(plan))

    def holds(self, state):
        assert main(["create", *SLICE[:3]]) == main(["install", *SLICE[:2]]) == 0
        (self.folder / "node" / "state").write_text(state)
        (self.folder / "calls").unlink()

    def read(self, log):
        path = self.folder / log
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def verbs(self, *only):
        return " ".join(c[0] for c in self.read("calls") if not only or c[0] in only)

    def wait_for(self, path):
        deadline = time.monotonic() + 30
        while not (self.folder / path).exists() and time.monotonic() < deadline:
            time.sleep(0.02)


@pytest.fixture(autouse=True)
def cloud(tmp_path, monkeypatch):
    tools, work = tmp_path / "bin", tmp_path / "work"
    tools.mkdir(), work.mkdir()
    for name in ("sh", "flock", "tar", "gzip", "rm", "mkdir", "cat", "cp", "nohup", "tail", "true"):
        (tools / name).symlink_to(shutil.which(name))
    for name in ("gcloud", "python3"):
        (tools / name).write_text(f"#!{sys.executable} -IS\n{(HERE / 'stand_in.py').read_text()}")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("STAND_IN_CLOUD", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    polls = iter([0.02] * 100)  # A watch that would never end fails instead.
    monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=lambda _: time.sleep(next(polls))))
    monkeypatch.setattr("jaxformer.config.registry._registered", {})
    monkeypatch.chdir(work)
    for name, text in {"study.yaml": STUDY, "mine.py": PLUGIN, "corpus.txt": "text"}.items():
        (work / name).write_text(text)
    return Cloud(tmp_path)


def test_a_dry_run_prints_every_step_and_calls_nothing(cloud, capsys):
    assert main([*RESUME, "--spot", "--project=p", "--dry-run", "--", "lm-tiny"]) == 0
    lines = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line)[4:] for line in lines if line.startswith("gcloud")]
    assert " ".join(c[0] for c in commands) == "list delete create ssh scp ssh scp ssh ssh"
    assert {"--accelerator-type=v5litepod-16", "--spot"} < set(commands[2])
    assert all(c[-2:] == ["--zone=z", "--project=p"] for c in commands)
    assert "jaxformer train lm-tiny --out gs://b/run --distributed" in commands[-1][3]
    assert not cloud.read("calls") and not (cloud.folder / "state").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "status", "verbs"),
    [
        ("PREEMPTED", 0, "list delete create ssh scp ssh scp ssh ssh"),
        (None, 0, "list create ssh scp ssh scp ssh ssh"),
        ("READY", 0, "list ssh"),
        ("CREATING", 1, "list"),
    ],
)
def test_resume_does_only_what_is_missing(cloud, state, status, verbs):
    if state:
        cloud.holds(state)
    assert main([*RESUME, *EVALUATE]) == status
    assert cloud.verbs() == verbs


def test_a_failed_command_stops_the_rest(cloud):
    cloud.plan(create=["full"])
    assert main([*RESUME, *EVALUATE]) == 1
    assert cloud.verbs() == "list create"


def test_arguments_reach_a_worker_as_typed(cloud, capfd):
    typed = ["my config.yaml", 'data.prefix=it\'s $HOME; `date` "and" *: ']
    run = ["run", "lab", "--zone=z", "--out=gs://b/a run", "--", *typed]
    assert main(["create", *SLICE[:3]]) == 0 and main(run) == 1
    assert "not installed" in capfd.readouterr().err
    assert main(["install", *SLICE[:2]]) == main(run) == 0
    cloud.wait_for(f"node/1/{FOLDER}/status")
    assert cloud.read("started-1") == [["train", *typed, "--out", "gs://b/a run", "--distributed"]]


@pytest.mark.slow
def test_a_study_outlives_a_preemption_with_the_same_code_and_versions(cloud, monkeypatch):
    cloud.plan(create=["ok", "full"], worker_1=["preempt"])
    take = Snapshot.take

    def take_once(*arguments):
        take(*arguments)
        monkeypatch.delattr(Snapshot, "take")

    monkeypatch.setattr(Snapshot, "take", take_once)
    copies = ["--copy=study.yaml", "--copy=mine.py", "--copy=corpus.txt", "--copy=gs://b/more"]
    command = ["ablate", "study.yaml", "--plugin", "mine.py"]
    assert main([*WATCH, *copies, "--spot", "--delete", "--with=einops", "--", *command]) == 0
    assert cloud.verbs("create", "delete") == "create delete create create delete"
    assert cloud.read("started-1") == [[*command, "--out", "gs://b/run", "--distributed"]] * 2
    first, *others = cloud.read("installed")
    assert others == [first] * 3 and first[0] == "libtpu==0.0.1\n"
    assert {"study.yaml", "mine.py", "corpus.txt"} < set(first[2])
    assert cloud.read("stored") == [[".", "gs://b/more"]] * 4
    (project,) = cloud.read("resolved")
    wanted = {f"jax=={jax.__version__}", "jax[tpu]", "gcsfs", "einops"}
    assert wanted < set(tomllib.loads(project)["project"]["dependencies"])


@pytest.mark.slow
def test_other_work_gets_a_new_snapshot(cloud):
    assert main([*WATCH, "--delete", *EVALUATE]) == 0
    assert main([*WATCH, "--delete", "--out=gs://b/other.json", *EVALUATE[1:]]) == 0
    assert [pins for pins, *_ in cloud.read("installed")[::2]] == [
        "libtpu==0.0.1\n",
        "libtpu==0.0.2\n",
    ]
    scores = '{"valid": 1}\n'
    assert cloud.read("stored") == [["gs://b/eval.json", scores], ["gs://b/other.json", scores]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "options", "status", "starts", "message"),
    [
        ({"worker_0": ["hang"], "worker_1": [1]}, [], 0, 2, "billed until"),
        ({"worker_1": [1] * 9}, ["--retries=2", "--delete"], 1, 3, "Gave up after 2"),
        ({"worker_1": [2]}, ["--delete"], 2, 1, "refused the command"),
        ({"create": ["full"] * 9}, ["--retries=1"], 1, 0, "No slice is left"),
    ],
)
def test_how_watching_ends(cloud, capsys, events, options, status, starts, message):
    cloud.plan(**events)
    assert main([*WATCH, *options, *EVALUATE]) == status
    assert message in capsys.readouterr().err and len(cloud.read("started-1")) == starts
    assert ("delete" in cloud.verbs()) == ("--delete" in options)


@pytest.mark.slow
def test_a_slice_that_does_other_work_is_left_alone(cloud, capsys):
    cloud.holds("READY")
    lock = cloud.folder / "node" / "0" / FOLDER / "train.lock"
    with subprocess.Popen(["flock", lock, "cat"], stdin=subprocess.PIPE):
        cloud.wait_for(lock)
        assert main([*WATCH, "--delete", *EVALUATE]) == 2
    assert "another command" in capsys.readouterr().err and cloud.verbs() == "list ssh"


def test_the_snapshot_holds_the_package_and_its_presets(tmp_path):
    snapshot = Snapshot(tmp_path / "snapshot")
    snapshot.take()
    with tarfile.open(snapshot.archive) as archive:
        names = set(archive.getnames())
        project = tomllib.load(archive.extractfile("pyproject.toml"))["project"]
    assert {"jaxformer/cli/launch.py", "jaxformer/configs/studies/quick.yaml"} < names
    assert project["version"] == jaxformer.__version__
    assert not any("__pycache__" in name for name in names)


ABLATE = ["--copy=study.yaml", "--copy=corpus.txt", "--", "ablate", "study.yaml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*RESUME, "--tpu=v5e-12", "--", "x"], "v5e-16"),
        ([*RESUME, "--out=runs/here", "--", "x"], "lost on preemption"),
        ([*RESUME, "--copy=absent.txt", "--", "x"], "absent.txt does not exist"),
        (RESUME, "Say what to train"),
        (["delete", "My Lab", "--zone=z"], "cannot name a slice"),
        (["create", *SLICE], "takes no --out"),
        (["wach", *SLICE], "watch"),
        ([*WATCH, "--", "generate", "x"], "Run generate on this machine"),
        ([*WATCH, "--", "train", "lm-tny"], "lm-tiny"),
        ([*WATCH, "--", "train", "lm-tiny", "model.widht=8"], "width"),
        ([*WATCH, "--", "train", "lm-tiny", "train.batch_size=8"], "multiple of 16"),
        ([*WATCH, "--", "ablate", "mesh.fsdp=32"], "there are 16"),
        ([*WATCH, "--", "train", "lm-tiny", "--no-such"], "--no-such"),
        ([*WATCH, "--", "train", "lm-tiny", "--out=gs://c"], "Leave --out"),
        ([*WATCH, "--copy=study.yaml", "--", "study.yaml"], "This is a study"),
        ([*WATCH, "--", "evaluate", "gs://b/run"], "file for the scores"),
        ([*WATCH, *EVALUATE, "data.tset=x"], "data.test"),
        ([*WATCH, *ABLATE], "neither built in nor registered"),
        ([*WATCH, *ABLATE, "--plugin=mine.py"], "would not have mine.py"),
        ([*WATCH, "--copy=mine.py", ABLATE[0], *ABLATE[2:], "--plugin=mine.py"], "have corpus.txt"),
    ],
)
def test_a_mistake_is_found_before_gcloud_is_called(cloud, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err and not cloud.read("calls")
