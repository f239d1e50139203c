"""Norms, feed-forward layers and embeddings against arithmetic."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import nn

SILU_1 = 1 / (1 + math.exp(-1))


@pytest.mark.parametrize(
    ("ffn", "x", "expected"),
    [
        ("gelu", 1, 0.841345),
        ("gelu_tanh", 1, 0.841192),
        ("relu", -1, 0),
        ("relu2", 3, 9),
        ("relu2", -3, 0),
        ("silu", 1, SILU_1),
        ("swiglu", 2, 2 * SILU_1),
        ("geglu", 2, 2 * 0.841192),
    ],
)
def test_activations(ffn, x, expected):
    layer = nn.FeedForward(jf.ModelConfig(width=1, heads=1, ffn=ffn, ffn_width=1, bias=False))
    weights = {"up": 1, "gate": 0.5, "down": 1}
    params = {name: {"kernel": np.full((1, 1), w, "f")} for name, w in weights.items()}
    output = jax.jit(layer.apply)({"params": params}, np.full((1, 1, 1), x, "f"))
    assert output.item() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2**-8)])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_norms_compute_in_float32(norm, dtype, tolerance):
    # bfloat16 holds each of these numbers, but neither their mean nor their squares.
    x = np.array([[256.0, 258, 258, 262]])
    params = {"scale": np.float32([1, 2, 3, 4]), "bias": np.float32([0, 0, 0, 1])}
    output = jax.jit(norm(jf.ModelConfig(norm_eps=0.5)).apply)({"params": params}, x.astype(dtype))
    centred, bias = (x - x.mean(), params["bias"]) if norm is nn.LayerNorm else (x, 0)
    expected = centred / np.sqrt(np.mean(centred**2) + 0.5) * params["scale"] + bias
    assert output.dtype == dtype
    np.testing.assert_allclose(np.float32(output), expected, rtol=tolerance)


@pytest.mark.parametrize("token", [8, -1])
def test_an_id_outside_the_table_is_an_error_or_under_jit_nan(token):
    embedding, variables = nn.Embedding(8, 2), {"params": {"table": np.ones((8, 2), "f")}}
    with pytest.raises(jf.InputError, match=f"The id {token} is outside the 8 rows"):
        embedding.apply(variables, np.array([7, token]))
    rows = jax.jit(embedding.apply)(variables, np.array([7, token]))
    np.testing.assert_array_equal(rows[:, 0], [1, np.nan])
