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
        position on which it is stuck. A head that its layer lacks, or that gives no weights, is
        "absent", and has zeros. None if the text is too short to tell.
    """

    queries: list[str]
    keys: list[str]
    weights: np.ndarray
    entropy: np.ndarray
    max_entropy: float
    flags: list[dict[str, Any]] | None


def study_heads(
    weights: Any, allowed: np.ndarray, queries: list[str], keys: list[str]
) -> Attention:
    """Judges each layer's `weights` [heads, query, key], or None, against the mask.

    allowed: [query, key], or [layers, query, key] where the layers' windows differ.
    """
    heads = max(len(layer) for layer in weights if layer is not None)
    maps = np.zeros((len(weights), heads, *allowed.shape[-2:]), np.float32)
    choices = np.broadcast_to(allowed.sum(-1), (len(weights), len(queries)))
    entropy, most, flags = np.zeros(maps.shape[:2]), 0.0, []
    for layer, head in np.ndindex(*entropy.shape):
        free, place = choices[layer] > 1, {"layer": layer, "head": head}
        if weights[layer] is None or head >= len(weights[layer]):
            flags.append(place | {"flag": "absent", "key": None})
            continue
        maps[layer, head] = weights[layer][head]
        if not free.any():
            continue
        rows, uniform = weights[layer][head][free], float(np.log2(choices[layer, free]).mean())
        entropy[layer, head] = (rows * -np.log2(np.where(rows > 0, rows, 1))).sum(-1).mean()
        share, most = rows.mean(0), max(most, uniform)
        if share.max() >= STUCK:
            flags.append(place | {"flag": "stuck", "key": int(share.argmax())})
        elif 2 ** -abs(entropy[layer, head] - uniform) >= UNIFORM:
            flags.append(place | {"flag": "uniform", "key": None})
    judged = (choices > 1).sum(-1).max() >= MIN_QUERIES
    return Attention(queries, keys, maps, entropy, most, flags if judged else None)
