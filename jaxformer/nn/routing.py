"""Which experts a token goes to, and the losses that keep their loads even."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxformer.config.moe import MoeConfig

Pair = tuple[jax.Array, jax.Array]


class Routes(NamedTuple):
    """chosen and weights: [..., top_k]. probabilities: [..., experts], which sum to 1."""

    chosen: jax.Array
    weights: jax.Array
    probabilities: jax.Array


def route(config: MoeConfig, logits: jax.Array, bias: jax.Array | None = None) -> Routes:
    """Routes by logits [..., experts]. `bias` [experts] sways the choice, but not the weights."""
    return _choose(config, _log_scores(config, logits), bias)


def reroute(
    config: MoeConfig, logits: jax.Array, probabilities: jax.Array, bias: jax.Array | None
) -> Routes:
    """As `route`, but each token's total score is shared among the experts by `probabilities`."""
    total = jax.nn.logsumexp(_log_scores(config, logits), axis=-1, keepdims=True)
    return _choose(config, jnp.log(jnp.maximum(probabilities, 1e-30)) + total, bias)


def _log_scores(config: MoeConfig, logits: jax.Array) -> jax.Array:
    return (jax.nn.log_softmax if config.router == "softmax" else jax.nn.log_sigmoid)(logits)


def _choose(config: MoeConfig, log_scores: jax.Array, bias: jax.Array | None) -> Routes:
    ranks = jnp.exp(log_scores) + (0 if bias is None else bias)
    if config.groups > 1:
        ranks = _in_best_groups(config, ranks)
    chosen = jax.lax.top_k(jax.lax.stop_gradient(ranks), config.top_k)[1]
    picked = chosen[..., None] == jnp.arange(log_scores.shape[-1])
    log_weights = jnp.where(picked, log_scores[..., None, :], 0).sum(axis=-1)
    # A softmax of logarithms divides scores by their sum, even where all of them round to 0.
    weights = jax.nn.softmax(log_weights) if config.renormalizes else jnp.exp(log_weights)
    return Routes(chosen, config.routed_scale * weights, jax.nn.softmax(log_scores))


def _in_best_groups(config: MoeConfig, ranks: jax.Array) -> jax.Array:
    """Rules out experts outside the best groups. A group scores the sum of its best two."""
    size = ranks.shape[-1] // config.groups
    grouped = ranks.reshape(*ranks.shape[:-1], config.groups, size)
    scores = jax.lax.top_k(grouped, min(2, size))[0].sum(axis=-1)
    best = jax.lax.top_k(scores, config.top_groups or config.groups)[1]
    allowed = (best[..., None] == jnp.arange(config.groups)).any(axis=-2)
    return jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(ranks.shape)


def count_choices(routes: Routes, real: jax.Array) -> jax.Array:
    """[batch, experts]: how many of each row's `real` [batch, length] tokens chose each expert."""
    picked = routes.chosen[..., None] == jnp.arange(routes.probabilities.shape[-1])
    return (picked & real[..., None, None]).sum(axis=(1, 2), dtype=jnp.float32)


def balance_loss(config: MoeConfig, routes: Routes, real: jax.Array) -> Pair:
    """Experts × Σ (share of the choices × mean probability), as a sum over tokens and their count.

    It is 1 when the load is even. The shares are those of each row, or of all the rows given.
    """
    counts = count_choices(routes, real)
    if config.balance_over == "batch":
        counts = counts.sum(axis=0, keepdims=True)
    shares = counts / jnp.maximum(counts.sum(axis=1, keepdims=True), 1)
    probabilities = jnp.where(real[..., None], routes.probabilities, 0).sum(axis=1)
    return counts.shape[1] * (shares * probabilities).sum(), real.sum(dtype=jnp.float32)


def z_loss(logits: jax.Array, real: jax.Array) -> Pair:
    """The squared log-sum-exp of the logits, as a sum over the real tokens and their count."""
    squares = jnp.square(jax.nn.logsumexp(logits, axis=-1))
    return jnp.where(real, squares, 0).sum(), real.sum(dtype=jnp.float32)


def bias_loss(bias: jax.Array, counts: jax.Array, real: jax.Array) -> Pair:
    """A loss of 0, whose gradient for each expert's bias follows its load above the mean.

    That gradient is summed over micro-batches and devices like any other, and the optimizer moves
    the bias against its sign (Wang et al. 2024). counts: [experts].
    """
    excess = (counts - counts.mean()) / 1024  # Too small to show in the gradient's norm.
    return (excess * (bias - jax.lax.stop_gradient(bias))).sum(), real.sum(dtype=jnp.float32)
