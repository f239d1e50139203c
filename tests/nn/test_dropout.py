"""The hashed dropout must be as good as independent coin flips."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxformer as jf
from jaxformer import nn
from jaxformer.nn.dropout import dropout

SIZE = 256


@jax.jit(static_argnums=1)
def dropped(seed, rate):
    # Keys straight from small seeds have the fewest random bits to offer.
    return dropout(np.ones((SIZE, SIZE), "f"), rate, jax.random.key(seed))


def signs(seed):
    return np.sign(np.asarray(dropped(seed, 0.5)) - 1)


def unbiased(products):
    """Whether a mean of fair signs is within five standard errors of zero."""
    return abs(products.mean()) < 5 / products.size**0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_the_rate_and_the_scale(rate):
    x = np.asarray(dropped(0, rate))
    np.testing.assert_allclose(np.unique(x), [0, 1 / (1 - rate)], rtol=1e-6)
    assert stats.binomtest(int((x == 0).sum()), x.size, rate).pvalue > 1e-4


@pytest.mark.parametrize("seed", [0, 1, 12345])
def test_a_mask_has_no_pattern(seed):
    x = signs(seed)
    for shift in [(0, 1), (1, 0), (1, 1), (0, 2), (0, 64), (128, 0)]:
        assert unbiased(x * np.roll(x, shift, (0, 1)))
    assert unbiased(np.diagonal(x)) and unbiased((x * x.T)[np.triu_indices(SIZE, 1)])
    # The corners of a rectangle would betray a mask that is a row pattern times a column pattern.
    assert unbiased(x[::2, ::2] * x[1::2, ::2] * x[::2, 1::2] * x[1::2, 1::2])
    # Independent signs have no singular value much above 2 sqrt(n).
    assert np.linalg.norm(x, 2) < 2.1 * SIZE**0.5


def test_masks_of_neighbouring_seeds_are_unrelated():
    for seed in range(4):
        for shift in (-1, 0, 1):
            assert unbiased(signs(seed) * np.roll(signs(seed + 1), shift, axis=1))


def test_attention_dropout_differs_across_rows_and_heads():
    zeros, identity = np.zeros((2, 2, 16, 16), "f"), np.tile(np.eye(16, dtype="f"), (2, 2, 1, 1))
    attend = jax.jit(
        lambda key: nn.dot_product_attention(
            zeros, zeros, identity, dropout_rate=0.5, dropout_key=key
        )
    )
    kept = np.asarray(attend(jax.random.key(0))).reshape(4, -1) > 0
    assert len(np.unique(kept, axis=0)) == 4 and 0.4 < kept.mean() < 0.6


def test_masks_differ_across_keys_layers_sublayers_and_rows(random_variables):
    model = jf.Encoder(jf.ModelConfig(vocab_size=4, width=16, heads=2, layers=2, dropout=0.5))

    @jax.jit
    def masks(variables, key):
        tokens, options = np.ones((2, 4), int), {"mutable": "intermediates", "train": True}
        _, seen = model.apply(variables, tokens, rngs={"dropout": key}, **options)
        blocks = seen["intermediates"]["encoder"]["blocks"]
        return blocks["attention_update"] == 0, blocks["ffn_update"] == 0

    variables = random_variables(model)
    every = np.reshape([masks(variables, jax.random.key(seed)) for seed in (0, 1)], (16, 64))
    assert len(np.unique(every, axis=0)) == 16 and 0.4 < every.mean() < 0.6
