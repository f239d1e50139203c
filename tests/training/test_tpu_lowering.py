"""The sharded train step is lowered for a TPU slice, which needs neither a TPU nor libtpu."""

import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxformer.api.resolve import without_data
from jaxformer.nn.axes import MESH_AXES
from jaxformer.tasks import TASKS
from jaxformer.training.compiled_step import CompiledStep

SMALL = ["model.width=256", "model.heads=4", "model.layers=2", "model.max_len=128"]
SMALL += ["model.ffn_width=128", "model.vocab_size=256", "mesh.fsdp=2", "mesh.tensor=2"]


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("llama-7b", ["train.batch_size=8", "model.attention_softcap=50"]),
        ("transformer-base", ["train.batch_tokens=1024"]),
    ],
)
def test_the_step_lowers_with_splash_on_every_chip(preset, settings):
    config, model = without_data(preset, SMALL + settings)
    axes = dict.fromkeys(MESH_AXES, 1) | {"data": 2, "fsdp": 2, "tensor": 2}
    chip = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    mesh = AbstractMesh(
        tuple(axes.values()), MESH_AXES, (AxisType.Auto,) * len(axes), abstract_device=chip
    )
    step = CompiledStep(config, model, mesh)
    batch = step.abstract_batch(TASKS[config.task].batch_shapes(config))
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(step.step, platforms=["tpu"])(step.abstract_state, batch)

    assert exported.nr_devices == 8
    text = exported.mlir_module()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert {re.search(r"splash_mha_(fwd|dq|dkv)", call)[1] for call in calls} == {
        "fwd",
        "dq",
        "dkv",
    }
    # Each chip has 2 of the 8 rows and 2 of the 4 heads.
    assert all("tensor<2x2x128x64xbf16>" in call for call in calls)
    assert '{"fsdp"}, {"tensor"}]' in text
