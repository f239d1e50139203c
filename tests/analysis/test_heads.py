"""Entropy and flags, on heads whose patterns are known."""

import numpy as np
import pytest
from scipy import stats

from jaxformer.analysis.heads import study_heads


def causal_heads(length):
    allowed = np.tri(length, dtype=bool)
    previous, first = np.eye(length, k=-1), np.zeros((length, length))
    previous[0, 0] = first[:, 0] = 1
    recent = allowed * 2.0 ** np.arange(length)
    weights = np.stack([allowed, first, previous, np.eye(length), recent])[None]
    tokens = list(map(str, range(length)))
    return study_heads(weights / weights.sum(-1, keepdims=True), allowed, tokens, tokens)


@pytest.mark.parametrize("length", [5, 64])
def test_only_the_uniform_and_the_stuck_head_are_flagged(length):
    found = causal_heads(length)
    assert found.flags == [
        {"layer": 0, "head": 0, "flag": "uniform", "key": None},
        {"layer": 0, "head": 1, "flag": "stuck", "key": 0},
    ]
    expected = stats.entropy(found.weights[:, :, 1:], base=2, axis=-1).mean(-1)
    np.testing.assert_allclose(found.entropy, expected, atol=1e-9)
    assert found.max_entropy == pytest.approx(found.entropy[0, 0])


@pytest.mark.parametrize("length", [1, 4])
def test_a_short_text_judges_no_head(length):
    found = causal_heads(length)
    assert found.flags is None
    assert np.isfinite(found.entropy).all()
