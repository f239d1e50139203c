"""`jaxformer plan`. What loads libtpu runs in a process of its own."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import jax
import pytest
import yaml

from jaxformer.api.resolve import without_data
from jaxformer.config.slices import find_slice
from jaxformer.models import count_params, param_shapes
from jaxformer.planning import compiler_output

SMALL = ["model.width=128", "model.heads=2", "model.layers=1", "model.max_len=128"]

HLO = """
%all-reduce-scatter.1 (input: bf16[64,8]) -> bf16[16,8] {
  %all-reduce.1 = bf16[64,8]{1,0:T(8,128)(2,1)} all-reduce(%input), channel_id=1, to_apply=%add
}
%async_collective_fusion (p: bf16[1,8]) -> bf16[4,8] {
  %all-gather.1 = bf16[4,8]{1,0} all-gather(%p), channel_id=2, dimensions={0}
}
ENTRY %main (p: f32[]) -> f32[] {
  %all-gather.2 = bf16[4,8]{1,0} all-gather(%p), channel_id=2, dimensions={0}
  %all-gather.3 = (pred[2]{0}, pred[8]{0}) all-gather-start(%p), channel_id=3
  %all-gather.4 = pred[8]{0} all-gather-done(%all-gather.3)
  %all-reduce.2 = (f32[]{:T(128)}, /*index=1*/f32[5]{0}) all-reduce(%p, %q), channel_id=4
  %sum = f32[999]{0} add(%all-reduce.2, %p)
}
"""


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("gpt2-124m", 124_439_808),
        ("llama-7b", 6_738_415_616),
        # The table, then six pairs of blocks: 3 attentions, 2 feed-forwards and 5 norms each.
        ("transformer-base", 37_000 * 512 + 6 * (3 * 1_050_624 + 2 * 2_099_712 + 5 * 1024)),
    ],
)
def test_the_presets_have_the_published_shapes(preset, parameters):
    assert count_params(param_shapes(without_data(preset)[1])) == parameters


def test_some_names_count_cores_and_others_chips():
    chips = {"v4-8": 4, "v5p-128": 64, "v5e-256": 256, "V5litepod-16": 16, "v6e-1": 1}
    assert {name: find_slice(name).chips for name in chips} == chips


def test_collectives_are_counted_once_each():
    assert compiler_output.collectives(HLO) == {
        "all-gather": {"count": 2, "largest_bytes": 64},
        "all-reduce": {"count": 1, "largest_bytes": 20},
        "reduce-scatter": {"count": 1, "largest_bytes": 1024},
    }


def test_only_a_lack_of_hbm_means_that_it_does_not_fit():
    message = "Ran out of memory in memory space {0}. Used 20.50G of 15.75G {0}."
    assert compiler_output.bytes_wanted(message.format("hbm")) == 20.5 * 2**30
    assert compiler_output.bytes_wanted(message.format("vmem")) is None


@pytest.mark.parametrize(("name", "hint"), [("v5e-12", "v5e-8, v5e-16"), ("h100", "v4, v5e, v5p")])
def test_an_unknown_slice(cli, name, hint):
    result = cli("plan", "gpt2-124m", "--tpu", name)
    assert result.exit_code == 2 and hint in result.stderr


def test_a_missing_libtpu(cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "libtpu" else find(name, *rest),
    )
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    result = cli("plan", "gpt2-124m", "--tpu", "v5e-8")
    assert result.exit_code == 2 and "[tpu]" in result.stderr


@pytest.fixture
def plan(shell):
    def run(*arguments):
        done = shell("plan", *arguments, "--json", env={"HF_HUB_OFFLINE": "1"})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.tpu_compiler
def test_a_language_model(plan):
    settings = ["model.vocab_size=8193", "train.batch_size=4", "mesh.fsdp=2", "mesh.tensor=2"]
    found = plan("llama-7b", *SMALL, "model.ffn_width=256", *settings, "--tpu", "v5e-4")
    assert (found["fits"], found["devices"], found["attention_kernel"]) == (True, 4, "splash")
    assert found["state_bytes_per_device"] < found["bytes_per_device"] < found["capacity_bytes"]
    assert 15 * 2**30 < found["capacity_bytes"] <= 16 * 2**30
    assert found["collectives"]["all-reduce"]["count"] and not found["suggestions"]
    weights = 4 * 128**2 + 3 * 128 * 256 + 128 * 8193
    assert found["flops_per_step"] == 4 * 128 * (6 * weights + 12 * 128 * 128)
    # Two devices do not divide an odd vocabulary.
    copies = {weight["name"]: weight["copies"] for weight in found["replicated"]}
    assert copies == {"embedding/table": 2, "head/kernel": 2}


@pytest.mark.tpu_compiler
def test_a_translator(plan):
    settings = ["model.vocab_size=256", "model.ffn_width=128", "train.batch_tokens=384"]
    found = plan("transformer-base", *SMALL, *settings, "--tpu", "v4-8")
    assert (found["fits"], found["devices"], found["attention_kernel"]) == (True, 4, "splash")
    assert found["tokens_per_step"] == 4 * 128 and not found["replicated"]


@pytest.mark.tpu_compiler
def test_what_does_not_fit_gets_a_figure_and_a_mend(plan):
    settings = ["model.layers=2000", "model.vocab_size=256", "model.ffn_width=128", "mesh.fsdp=1"]
    found = plan("llama-7b", *SMALL, *settings, "runtime.remat=false", "--tpu", "v6e-1")
    assert not found["fits"] and found["bytes_per_device"] > found["capacity_bytes"]
    assert "runtime.remat=true" in found["suggestions"][0]
    assert "train.micro_batches=" in found["suggestions"][1]


@pytest.mark.tpu_compiler
def test_a_mesh_that_is_not_the_slice(shell):
    done = shell("plan", "llama-7b", "--tpu", "v5p-16")
    assert done.returncode == 2 and "there are 8" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def chips(monkeypatch):
    """A CPU and its compiler stand in for a slice of one chip."""
    monkeypatch.setattr("jaxformer.config.slices.use_offline_compiler", lambda tpu: None)
    monkeypatch.setattr("jaxformer.planning.tpu_plan.tpu_devices", lambda tpu: jax.devices())


def test_a_study(cli, chips, tiny, tmp_path):
    study = {"base": tiny(), "seeds": "auto", "max_seeds": 5, "learning_rates": [0.1, 0.2]}
    path = tmp_path / "study.yaml"
    path.write_text(yaml.safe_dump(study | {"variants": {"[red]": {"train.steps": 3}}}))
    found = json.loads(cli("plan", path, "--tpu", "v5e-1", "--json").stdout)
    (row,) = found["variants"]
    assert found["fits"] and (found["runs"], row["devices"], row["runs_at_once"]) == (7, 1, 1)
    assert found["flops"] == 7 * 3 * row["flops_per_step"] > 0
    assert re.search(r"\[red\] .* yes", cli("plan", path, "--tpu", "v5e-1").stdout)
    wrong = cli("plan", "quick", "variants.wide.mesh.fsdp=2", "--tpu", "v5e-1")
    assert wrong.exit_code == 2 and "'wide'" in wrong.stderr and "Compiling" not in wrong.stderr


ON_SIXTEEN_CHIPS = """
import json, sys, jax
from jaxformer.api.resolve import without_data
from jaxformer.config.slices import find_slice
from jaxformer.planning import tpu_plan

tpu_plan.tpu_devices = lambda tpu: jax.devices()
tpu_plan._capacity = lambda *given: 3_000_000
changes = {"small": {}, "long": {"train.batch_size": 256}, "sharded": {"mesh.fsdp": 8}}
base = json.loads(sys.argv[1])
variants = {name: without_data(base, own) for name, own in changes.items()}
print(json.dumps(tpu_plan.plan_study(variants, 3, find_slice("v5e-16"))))
"""


@pytest.mark.slow
def test_a_study_s_runs_get_a_chip_a_host_or_the_slice(tiny):
    base = tiny(**{"train.batch_size": 16, "train.micro_batches": 1, "model.vocab_size": 32})
    command = [sys.executable, "-c", ON_SIXTEEN_CHIPS, json.dumps(base)]
    output = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "16"})
    rows = json.loads(output)["variants"]
    assert [(row["devices"], row["runs_at_once"]) for row in rows] == [(1, 16), (4, 4), (16, 1)]
