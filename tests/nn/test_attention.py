"""Attention and its masks, against arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxformer as jf
from jaxformer.nn import Block, CrossAttention, Mask, MultiHeadAttention, dot_product_attention

attend = jax.jit(functools.partial(dot_product_attention, return_weights=True))


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_attention_is_the_formula(kv_heads):
    q, k, v = draw(2, 4, 3, 8), draw(2, kv_heads, 5, 8, seed=1), draw(2, kv_heads, 5, 6, seed=2)
    bias = draw(1, 4, 3, 5, seed=3)
    output, weights = attend(q, k, v, bias=bias)
    k, v = (np.repeat(x, 4 // kv_heads, axis=1) for x in (k, v))
    expected = softmax(q @ k.swapaxes(2, 3) / 8**0.5 + bias, axis=-1)
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    np.testing.assert_allclose(output, expected @ v, atol=1e-5)


def test_true_means_may_attend():
    q, k, v = np.ones((1, 1, 1, 1)), np.ones((1, 1, 2, 1)), np.reshape([1.0, 100.0], (1, 1, 2, 1))
    real = np.array([[True, False]])
    for mask in (Mask(padding=real), real[None, None]):
        assert attend(q, k, v, mask)[0].item() == 1


def test_a_query_with_no_key_gets_zeros_and_finite_gradients():
    mask = Mask(padding=np.array([[False] * 3, [True] * 3]))

    def total(qkv):
        output, weights = attend(*qkv, mask)
        return output.sum(), (output, weights)

    qkv = [draw(2, 2, 3, 4, seed=i) for i in range(3)]
    grads, (output, weights) = jax.jit(jax.grad(total, has_aux=True))(qkv)
    assert not np.asarray(output)[0].any() and not np.asarray(weights)[0].any()
    assert all(np.isfinite(g).all() and np.asarray(g)[1].any() for g in grads)


def test_scores_are_float32_in_bfloat16():
    q = np.array([[[[1, 1]]]], jnp.bfloat16)
    k = np.array([[[[256, 0], [256, 1]]]], jnp.bfloat16)
    output, weights = attend(q, k, k, scale=1.0)
    assert output.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.ravel(weights), [0.269, 0.731], atol=1e-3)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 3])
def test_a_mask_is_all_of_its_conditions(causal, window):
    padding = np.array([[1, 1, 0, 1, 1, 1], [0, 1, 1, 1, 1, 0]], bool)
    segments = np.array([[0, 0, 0, 0, 1, 1], [7, 7, 7, 7, 7, 7]])
    dense = np.asarray(Mask(causal, window, jnp.asarray(padding), segments).dense(6, 6))
    assert dense.shape == (2, 1, 6, 6)
    for b, q, k in np.ndindex(2, 6, 6):
        near = window is None or abs(q - k) < window
        same = segments[b, q] == segments[b, k]
        assert dense[b, 0, q, k] == (padding[b, k] and same and near and (k <= q or not causal))


def test_an_offset_places_the_queries_among_the_keys():
    dense = Mask(causal=True, window=2, offset=jnp.array(2)).dense(2, 5)
    np.testing.assert_array_equal(dense[0, 0], [[0, 1, 1, 0, 0], [0, 0, 1, 1, 0]])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((2, 5), bool), r"must be \[batch, heads, query, key\]"),
        (np.zeros((1, 1, 3, 5), np.float32), "Give booleans"),
        (Mask(padding=np.ones((2, 3), bool)), r"\(2, 5\)"),
        (Mask(padding=np.zeros((2, 5), np.float32)), "not added to the scores"),
        (Mask(causal=True), "as many queries"),
    ],
)
def test_a_wrong_mask_is_an_error(mask, message):
    with pytest.raises(jf.InputError, match=message):
        dot_product_attention(draw(2, 1, 3, 4), draw(2, 1, 5, 4), draw(2, 1, 5, 4), mask)


CONFIG = jf.ModelConfig(width=8, heads=2, kv_heads=1, position="rope")


@pytest.mark.parametrize("module", [MultiHeadAttention, Block])
def test_a_module_alone_takes_a_mask_description(module):
    x = draw(1, 4, 8)

    @jax.jit
    def run(x):
        return module(CONFIG).init_with_output(jax.random.key(0), x, Mask(causal=True))[0]

    before, after = np.asarray(run(x)), np.asarray(run(x * np.float32([[1], [1], [-1], [1]])))
    np.testing.assert_array_equal(before[:, :2], after[:, :2])
    assert abs(before - after)[0, 3].max() > 1e-3
    with pytest.raises(jf.InputError, match="not an array"):
        module(CONFIG).init(jax.random.key(0), x, np.ones((1, 4), bool))


def test_cross_attention_reads_only_the_real_memory_of_any_width():
    @jax.jit
    def run(memory, mask):
        layer = CrossAttention(CONFIG)
        return layer.init_with_output(jax.random.key(0), draw(1, 2, 8), memory, mask)[0]

    memory, mask = draw(1, 3, 5), np.array([[True, False, True]])
    hidden, shown = (memory + np.eye(3, dtype="f")[:, i : i + 1] for i in (1, 2))
    np.testing.assert_array_equal(run(memory, mask), run(hidden, mask))
    assert not np.allclose(run(memory, mask), run(shown, mask))
