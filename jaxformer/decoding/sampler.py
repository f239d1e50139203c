"""From logits to one id for each row: greedy, or drawn with temperature, top-k and top-p."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxformer.decoding.arguments import setting


@struct.dataclass
class Sampler:
    """The settings, as arrays, and what makes each draw different.

    key: a PRNG key, a seed, or None for greedy. rows: [batch], each row's number. earlier: [batch],
    how many tokens it made before this call. A draw depends on those alone, and not on the batch.
    """

    key: Any
    temperature: Any
    top_k: Any
    top_p: Any
    rows: Any = None
    earlier: Any = 0

    def choose(self, logits: jax.Array, step: jax.Array) -> jax.Array:
        """Logits [batch, vocab] to ids [batch]. Only the branch that is taken costs anything."""
        chex.assert_rank(logits, 2)
        if self.key is None:
            return logits.argmax(-1).astype(jnp.int32)
        return jax.lax.cond(
            self.temperature > 0, lambda: self._draw(logits, step), lambda: logits.argmax(-1)
        ).astype(jnp.int32)

    def _draw(self, logits: jax.Array, step: jax.Array) -> jax.Array:
        scaled = (logits - logits.max(-1, keepdims=True)) / self.temperature
        key = self.key
        if jnp.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer):
            key = jax.random.key(key)

        def draw(row: jax.Array, made: jax.Array, logits: jax.Array) -> jax.Array:
            own = jax.random.fold_in(jax.random.fold_in(key, row), made)
            return jax.random.categorical(own, logits)

        rows = jnp.arange(logits.shape[0]) if self.rows is None else self.rows
        made = jnp.broadcast_to(self.earlier + step, rows.shape)
        return jax.vmap(draw)(rows, made, truncate(scaled, self.top_k, self.top_p))


def make_sampler(key: Any, temperature: Any, top_k: Any, top_p: Any) -> Sampler:
    """A sampler with checked settings. A `top_k` or `top_p` of None keeps every id."""
    top_k, top_p = 0 if top_k is None else top_k, 1.0 if top_p is None else top_p
    return Sampler(
        key,
        setting("temperature", temperature, np.float32, lambda x: x >= 0, "0 (greedy) or more"),
        setting("top_k", top_k, np.int32, lambda n: n >= 0, "a whole number; 0 keeps every id"),
        setting("top_p", top_p, np.float32, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    )


def truncate(logits: jax.Array, top_k: Any, top_p: Any) -> jax.Array:
    """Keeps the `top_k` best ids, then the fewest of those that hold `top_p` of the probability."""
    logits = jax.lax.cond(top_k > 0, lambda x: _keep_best(x, 1, top_k), lambda x: x, logits)
    return jax.lax.cond(
        top_p < 1, lambda x: _keep_best(x, jax.nn.softmax(x), top_p), lambda x: x, logits
    )


def _keep_best(logits: jax.Array, weights: Any, total: Any) -> jax.Array:
    """-inf below the highest threshold at which the ids that remain weigh at least `total`.

    The threshold is found one bit at a time: 32 sums cost far less than sorting a vocabulary.
    """
    bits, sign = jax.lax.bitcast_convert_type(logits, jnp.uint32), np.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # These order as the floats do.

    def refine(bit: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (sign >> bit.astype(jnp.uint32))
        kept = jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True)
        return jnp.where(kept >= total, higher, threshold)

    threshold = jax.lax.fori_loop(0, 32, refine, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks >= threshold, logits, -jnp.inf)
