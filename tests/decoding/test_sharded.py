import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, numpy as np, jaxformer as jf
from jax.sharding import AxisType, NamedSharding
from jaxformer.decoding import Decoder
from jaxformer.models import param_axes
from jaxformer.models import param_shapes
from jaxformer.nn.axes import MESH_AXES, partition_spec

mesh = jax.make_mesh((2, 2, 2), MESH_AXES, axis_types=(AxisType.Auto,) * 3)
config = jf.ModelConfig(vocab_size=24, max_len=16, width=16, heads=2, layers=2)
rng = np.random.default_rng(0)
tokens = rng.integers(3, 24, (4, 5))

def sample(model, variables):
    options = {"max_new_tokens": 5, "key": jax.random.key(0), "top_k": 9, "top_p": 0.9}
    found = jf.generate(model, variables, tokens, repetition_penalty=1.3, **options)
    return found.tokens.tolist(), list(Decoder(model, variables).stream([3], max_new_tokens=5))

def search(model, variables):
    found = Decoder(model, variables).search(tokens.tolist(), start_ids=[1], stop_ids=[2], n_best=2)
    return [[h.ids for h in row] for row in found]

for model, run in ((jf.LanguageModel(config), sample), (jf.Seq2Seq(config), search)):
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f"), param_shapes(model))
    place = lambda x, axes: NamedSharding(mesh, partition_spec(axes, x.shape, mesh.shape))
    sharded = jax.device_put(params, jax.tree.map(place, params, param_axes(model)))
    assert not sharded["embedding"]["table"].is_fully_replicated
    alone = run(model, {"params": params})
    with jax.set_mesh(mesh):
        assert run(model, {"params": sharded}) == alone
print("equal")
"""


@pytest.mark.slow
def test_sharded_weights_decode_as_on_one_device():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "equal\n", done.stderr
