"""How widely each attention head spreads its weight, and which heads do nothing else."""

import dataclasses
from typing import Any

import numpy as np

# A head is uniform if it spreads over this share of the keys that it may see, and stuck if one
# key takes this share of all its weight. A head that follows the previous token is neither.
UNIFORM, STUCK = 0.9, 0.9
# With fewer queries that have a choice of keys, a healthy head can look like either.
MIN_QUERIES = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Attention:
    """One kind of attention on one text.

    queries, keys: the tokens on each axis.
    weights: [layers, heads, query, key].
    entropy: [layers, heads], in bits, averaged over the queries that have a choice of keys.
    max_entropy: what a perfectly uniform head would have under the same mask.
    flags: {"layer", "head", "flag", "key"} for each "uniform" or "stuck" head, where `key` is the
        position on which it is stuck. None if the text is too short to tell.
    """

    queries: list[str]
    keys: list[str]
    weights: np.ndarray
    entropy: np.ndarray
    max_entropy: float
    flags: list[dict[str, Any]] | None


def study_heads(
    weights: np.ndarray, allowed: np.ndarray, queries: list[str], keys: list[str]
) -> Attention:
    """Judges `weights` [layers, heads, query, key] against the mask `allowed` [query, key]."""
    choices = allowed.sum(-1)
    free = choices > 1
    if not free.any():
        return Attention(queries, keys, weights, np.zeros(weights.shape[:2]), 0.0, None)
    most = float(np.log2(choices[free]).mean())
    entropy, flags = np.zeros(weights.shape[:2]), []
    for layer, head in np.ndindex(*entropy.shape):
        rows = weights[layer, head, free]
        entropy[layer, head] = (rows * -np.log2(np.where(rows > 0, rows, 1))).sum(-1).mean()
        share, place = rows.mean(0), {"layer": layer, "head": head}
        if share.max() >= STUCK:
            flags.append(place | {"flag": "stuck", "key": int(share.argmax())})
        elif 2 ** -abs(entropy[layer, head] - most) >= UNIFORM:
            flags.append(place | {"flag": "uniform", "key": None})
    judged = free.sum() >= MIN_QUERIES
    return Attention(queries, keys, weights, entropy, most, flags if judged else None)
