"""The causal convolution, against NumPy's on each document alone."""

import jax
import numpy as np
import pytest

from jaxformer.nn import CausalConvolution

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 9, 2), np.float32)
# Padding on the right, on the left, inside a document and between two, and everywhere.
IDS = np.array([list(map(int, r)) for r in ("111122200", "000111121", "101002021", "000000000")])


def alone(x, params):
    columns = zip(x.T, params["taps"].T, strict=True)
    return (
        np.stack([np.convolve(a, taps[::-1])[: len(x)] for a, taps in columns], 1) + params["bias"]
    )


@pytest.mark.parametrize(("size", "packed"), [(1, False), (4, False), (3, True)])
def test_each_document_gives_what_it_gives_alone(size, packed):
    params = {"taps": RANDOM.standard_normal((size, 2), np.float32), "bias": np.float32([1, -2])}
    expected = np.zeros_like(X)
    for row, ids in enumerate(IDS):
        real = np.flatnonzero(ids)
        for tokens in np.split(real, np.flatnonzero(np.diff(ids[real]) * packed) + 1):
            if len(tokens):
                expected[row, tokens] = alone(X[row, tokens], params)

    @jax.jit
    def convolve(x, ids, history=None):
        layer, segments = CausalConvolution(size, use_bias=True), ids if packed else None
        return layer.apply({"params": params}, x, history, padding=ids > 0, segment_ids=segments)

    poisoned = np.where(IDS[..., None] > 0, X, np.nan)
    y, history = convolve(poisoned, IDS)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert history is None

    # A history continues the first document of the next call, so packed rows are cut inside one.
    rows = slice(2) if packed else slice(None)
    history, pieces = np.zeros((4, size - 1, 2), np.float32)[rows], []
    for cut in np.split(np.arange(9), [5] if packed else [3, 6]):
        y, history = convolve(poisoned[rows][:, cut], IDS[rows][:, cut], history)
        pieces.append(y)
    np.testing.assert_allclose(np.concatenate(pieces, 1), expected[rows], atol=1e-5)
