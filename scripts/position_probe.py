"""Can a token's position be read from a language model's residual stream, by a linear map?"""

import functools
from typing import Any

import jax
import numpy as np

import jaxformer as jf
from jaxformer.models import init_params

# Tokens that the probe is fitted to, and as many again that it is scored on.
TOKENS = 32_768
RIDGE = 1e-3


def probe_model(
    model: jf.LanguageModel, params: Any, held_out: np.ndarray, length: int, seed: int
) -> dict[str, list[float]]:
    """R² after the embedding and after each layer, for the model and for three controls.

    held_out: token ids [tokens]. The probe is fitted to its first half and scored on its second.
    """
    random = np.random.default_rng(seed)
    halves = [
        windows(text, length, TOKENS // length, random) for text in np.array_split(held_out, 2)
    ]
    fit, score = (np.broadcast_to(np.arange(length), rows.shape).ravel() for rows in halves)

    def read(model: Any, params: Any) -> list[np.ndarray]:
        return [streams(model, params, rows) for rows in halves]

    def probe(features: list[np.ndarray], labels: np.ndarray) -> list[float]:
        layers = zip(*features, strict=True)
        return [r_squared(seen, labels, unseen, score) for seen, unseen in layers]

    trained = read(model, params)
    untrained = jax.jit(init_params, static_argnums=0)(model, jax.random.key(seed))
    unmasked = {"embedding": params["embedding"], "encoder": params["decoder"]}
    return {
        "trained": probe(trained, fit),
        "untrained": probe(read(model, untrained), fit),
        "shuffled labels": probe(trained, random.permutation(fit)),
        "unmasked": probe(read(jf.Encoder(model.config, model.runtime), unmasked), fit),
    }


def windows(text: np.ndarray, length: int, rows: int, random: np.random.Generator) -> np.ndarray:
    """[rows, length] at random offsets, so that no token says anything about its own position."""
    starts = random.integers(len(text) - length + 1, size=(rows, 1))
    return text[starts + np.arange(length)].astype(np.int32)


def streams(model: Any, params: Any, rows: np.ndarray) -> np.ndarray:
    """[1 + layers, tokens, width]: what enters the first block, and what leaves each."""
    parts = [_streams(model, params, part) for part in np.array_split(rows, 8)]
    return np.concatenate(parts, axis=1).reshape(-1, rows.size, model.config.width)


@functools.partial(jax.jit, static_argnums=0)
def _streams(model: Any, params: Any, rows: jax.Array) -> jax.Array:
    _, seen = jf.trace(model, {"params": params}, rows)
    stack = "encoder" if "encoder" in params else "decoder"
    outputs = [seen[f"{stack}.{layer}.output"] for layer in range(model.config.layers)]
    return jax.numpy.stack([seen[f"{stack}.embedding"], *outputs])


def r_squared(x: np.ndarray, y: np.ndarray, unseen_x: np.ndarray, unseen_y: np.ndarray) -> float:
    """The share of the variance of `unseen_y` that ridge regression of y on x explains."""
    x = x.astype(np.float64)
    centre, spread = x.mean(0), x.std(0) + 1e-12
    x, unseen_x = (x - centre) / spread, (unseen_x - centre) / spread
    weights = np.linalg.solve(x.T @ x + RIDGE * len(x) * np.eye(x.shape[1]), x.T @ (y - y.mean()))
    error = unseen_x @ weights + y.mean() - unseen_y
    return float(1 - np.mean(error**2) / np.var(unseen_y))
