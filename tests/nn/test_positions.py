"""Each position scheme against arithmetic."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import nn
from jaxformer.nn.positions import count_positions


def signal(scheme, positions, causal=True, params=None, **settings):
    module, positions = scheme(jf.ModelConfig(**settings), causal), np.array([positions])
    return jax.jit(lambda p: module.apply({"params": params or {}}, p, p, method="signal"))(
        positions
    )


@pytest.mark.parametrize(
    ("layout", "order"), [("interleaved", [0, 1, 2, 3]), ("halves", [0, 2, 1, 3])]
)
def test_sinusoids(layout, order):
    module = nn.SinusoidalPosition(jf.ModelConfig(width=4, heads=1, sinusoid_layout=layout))
    added = module.apply({}, np.ones((1, 1, 4)), np.array([[3]]), method="embed") - 1
    waves = np.array([math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03)])
    np.testing.assert_allclose(added[0, 0], waves[order], atol=1e-6)


def test_rope_turns_each_pair_at_its_own_rate():
    turn = signal(nn.RotaryPosition, [2], width=4, heads=1, rope_base=100)
    turned = np.ravel(turn.rotate(jnp.array([[[[1.0, 0, 0, 1]]]])))
    expected = [math.cos(2), -math.sin(0.2), math.sin(2), math.cos(0.2)]
    np.testing.assert_allclose(turned, expected, atol=1e-6)


def test_rope_scores_depend_only_on_distance():
    x = np.tile(np.random.default_rng(0).standard_normal((1, 1, 2, 8), "f"), (1, 1, 3, 1))
    turned = np.asarray(signal(nn.RotaryPosition, [0, 3, 50, 53, 0, 4], width=8, heads=1).rotate(x))
    near, moved, further = (turned[0, 0, i] @ turned[0, 0, i + 1] for i in (0, 2, 4))
    assert near == pytest.approx(moved, abs=1e-4) and abs(near - further) > 0.01


def test_rope_angles_are_float32_in_bfloat16():
    turn = signal(nn.RotaryPosition, [4095], width=2, heads=1)
    turned = turn.rotate(jnp.array([[[[1, 0]]]], jnp.bfloat16))
    assert turned.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        np.float32(turned).ravel(), [math.cos(4095), math.sin(4095)], atol=4e-3
    )


def test_rope_scaling():
    def rates(**scaling):
        config = jf.ModelConfig(width=6, heads=1, rope_base=1000, rope_scaling=scaling)
        return nn.RotaryPosition(config).apply({}, np.array([[1]]), method="angles")[0, 0]

    np.testing.assert_allclose(
        rates(kind="linear", factor=4), [1 / 4, 0.1 / 4, 0.01 / 4], rtol=1e-6
    )
    # In 128 positions the three waves turn 20, 2.04 and 0.2 times: kept, blended and slowed.
    blend = (12.8 / (2 * math.pi) - 1) / 3
    expected = [1, 0.1 * (blend + (1 - blend) / 4), 0.01 / 4]
    np.testing.assert_allclose(rates(kind="llama3", factor=4, original_max_len=128), expected, 1e-6)


@pytest.mark.parametrize(("heads", "exponents"), [(4, [2, 4, 6, 8]), (6, [2, 4, 6, 8, 1, 3])])
def test_alibi_slopes(heads, exponents):
    bias = np.asarray(signal(nn.AlibiPosition, [0, 3], heads=heads).bias)[0]
    np.testing.assert_allclose(bias, 0.5 ** np.reshape(exponents, (-1, 1, 1)) * [[0, -3], [-3, 0]])


def test_relative_buckets_are_exact_nearby_and_logarithmic_beyond():
    params = {"table": np.arange(32.0)[:, None]}
    distances = [0, 1, 7, 8, 15, 16, 32, 64, 127, 128, 1000]
    both, back = (
        np.asarray(signal(nn.RelativePosition, distances, causal, params, heads=1).bias)[0, 0]
        for causal in (False, True)
    )
    # 8 + floor(8 * log(d / 8) / log(16)), up to 15; keys ahead of the query take the next 16.
    behind = [0, 1, 7, 8, 9, 10, 12, 14, 15, 15, 15]
    assert both[:, 0].tolist() == behind
    assert both[0].tolist() == [0] + [16 + bucket for bucket in behind[1:]]
    # 16 + floor(16 * log(d / 16) / log(8)), up to 31.
    assert back[:, 0].tolist() == [0, 1, 7, 8, 15, 16, 21, 26, 31, 31, 31]


def test_positions_count_real_tokens_and_restart_in_each_segment():
    mask = np.array([[0, 1, 1, 0, 1, 1, 1]], bool)
    segments = np.array([[5, 5, 5, 5, 5, 2, 2]])
    count = jax.jit(count_positions, static_argnums=0)
    assert np.asarray(count(7, mask, None))[mask].tolist() == [0, 1, 2, 3, 4]
    assert np.asarray(count(7, mask, segments))[mask].tolist() == [0, 1, 2, 0, 1]
    assert count(7, None, segments).tolist() == [[0, 1, 2, 3, 4, 0, 1]]


def test_a_position_beyond_the_learned_ones_is_never_clamped():
    module = nn.LearnedPosition(jf.ModelConfig(width=2, heads=1, max_len=3))

    def embed(positions):
        variables = {"params": {"table": np.ones((3, 2), "f")}}
        return module.apply(variables, np.zeros((1, 2, 2), "f"), positions, method="embed")

    with pytest.raises(jf.InputError, match="learned only 3"):
        embed(np.array([[2, 3]]))
    np.testing.assert_array_equal(jax.jit(embed)(np.array([[2, 3]]))[0, :, 0], [1, np.nan])
