"""Two real processes that meet on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import yaml

import jaxformer as jf
from jaxformer.distributed import hosts

ACCIDENTS = Path(__file__).parent.parent / "plugins" / "accidents.py"


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def two_hosts(*arguments, accident=""):
    """Runs a command as two hosts, with the accident on the second. Returns (status, output)s."""
    joining = ["--coordinator", free_address(), "--num-processes", "2", "--plugin", ACCIDENTS]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "jaxformer", *map(str, arguments), *joining, "--process-id", i],
            env=os.environ | {"ACCIDENT": accident if i == "1" else "", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in "01"
    ]
    try:
        second = processes[1].communicate(timeout=400)[0]
        if processes[1].returncode < 0:  # As a scheduler does, once one host of a job is lost.
            processes[0].kill()
        first = processes[0].communicate(timeout=100)[0]
        return [(processes[0].returncode, first), (processes[1].returncode, second)]
    finally:
        for process in processes:
            process.kill()


def written(folder, settings):
    (folder / "settings.yaml").write_text(yaml.safe_dump(settings))
    return folder / "settings.yaml"


@pytest.mark.slow
def test_two_hosts_match_one_and_resume_exactly(tiny, tmp_path, same_weights, logged):
    settings = tiny(**{"train.steps": 12})
    alone = jf.train(settings, out=tmp_path / "alone")
    command = ("train", written(tmp_path, settings), "mesh.fsdp=2", "--json", "--out")
    (status, output), second = two_hosts(*command, tmp_path / "pair")
    assert (status, second) == (0, (0, ""))
    assert json.loads(output)["valid"] == pytest.approx(alone["valid"], rel=1e-5)
    for ours, theirs in zip(logged(tmp_path / "pair"), logged(tmp_path / "alone"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)

    out = tmp_path / "broken"
    assert two_hosts(*command, out, accident="SIGKILL@5")[1][0] == -9
    assert [status for status, _ in two_hosts(*command, out, accident="SIGTERM@9")] == [1, 1]
    assert (out / "checkpoints" / "10" / "commit_success.txt").exists()
    assert [status for status, _ in two_hosts(*command, out)] == [0, 0]
    assert same_weights(out, tmp_path / "pair")
    assert logged(out) == logged(tmp_path / "pair")


@pytest.mark.slow
def test_a_study_of_translators_on_two_hosts(tiny, tmp_path):
    base = tiny("translation", **{"decoding.beam_size": 1, "data.valid_fraction": 0.01})
    study = {"base": base, "seeds": 2, "metric": "loss", "variants": {"full": {}}}
    alone = jf.ablate(study, out=tmp_path / "alone")
    (status, output), second = two_hosts(
        "ablate", written(tmp_path, study), "--json", "--out", tmp_path / "pair"
    )
    assert (status, second) == (0, (0, ""))
    values = json.loads(output)["variants"][0]["values"]
    assert values == pytest.approx(alone["variants"][0]["values"], rel=1e-5)


def test_no_cluster_is_looked_for_unless_there_is_a_sign_of_one(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append(k))
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    hosts.join()
    assert not calls
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    hosts.join(detect=False)
    hosts.join()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, 2, 0), "together"),
        (("localhost", 2, 0), "HOST:PORT"),
        (("localhost:1", 2, 2), "from 0 to 1"),
    ],
)
def test_bad_coordinator_settings(arguments, message):
    with pytest.raises(jf.InputError, match=message):
        hosts.join(*arguments)


def test_an_unreachable_coordinator_is_an_error_within_the_timeout():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(jf.InputError, match="did not answer within 1 second"):
            hosts.join(f"127.0.0.1:{deaf.getsockname()[1]}", 2, 1, timeout=1)
