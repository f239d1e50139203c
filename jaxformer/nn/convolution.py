"""A short convolution over earlier tokens, which skips padding and stays inside a document."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.nn.masks import check_per_token
from jaxformer.nn.roles import Normal
from jaxformer.nn.weights import parameter


class CausalConvolution(nn.Module):
    """Mixes each feature with the same feature of the `size - 1` real tokens before it.

    The weight `taps` is [size, features], and its last row multiplies the current token.
    `axis` is the logical axis of the features, for sharding.
    """

    size: int
    use_bias: bool = False
    axis: str | None = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        history: jax.Array | None = None,
        *,
        padding: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        """`x` [batch, length, features] to the same shape, and the history for the next call.

        history: [batch, size - 1, features], the last real inputs so far, and zeros at first.
            Without it, the new history is None.
        padding, segment_ids: [batch, length], True at real tokens. The output is 0 at padding.
        """
        chex.assert_rank(x, 3)
        batch, length, features = x.shape
        check_per_token("The padding mask", padding, (batch, length))
        check_per_token("segment_ids", segment_ids, (batch, length))
        before = self.size - 1
        past = jnp.zeros((batch, before, features), x.dtype) if history is None else history
        chex.assert_shape(past, (batch, before, features))
        init = Normal((3 * self.size) ** -0.5)  # As in PyTorch's depthwise Conv1d.
        taps = parameter(self, "taps", init, (self.size, features), (None, self.axis), role="other")

        documents = None if segment_ids is None else number_documents(segment_ids, padding)
        real = jnp.ones((batch, length), bool) if padding is None else jnp.asarray(padding, bool)
        if padding is not None:  # Real tokens move to the front, where they are neighbours.
            order = jnp.argsort(~real, axis=1, stable=True)
            x = _take(jnp.where(real[..., None], x, 0), order)
            documents = None if documents is None else _take(documents, order)
        inputs = jnp.concatenate([past.astype(x.dtype), x], axis=1)
        owners = None if documents is None else jnp.pad(documents, [(0, 0), (before, 0)])

        y = jnp.zeros(x.shape, jnp.float32)
        for tap in range(self.size):
            shifted = inputs[:, tap : tap + length]
            if owners is not None:
                own = owners[:, tap : tap + length] == owners[:, before:]
                shifted = jnp.where(own[..., None], shifted, 0)
            y += shifted.astype(jnp.float32) * taps[tap]
        if self.use_bias:
            zeros = nn.initializers.zeros
            y += parameter(self, "bias", zeros, (features,), (self.axis,), role="bias")
        if padding is not None:
            y = jnp.where(real[..., None], _take(y, jnp.cumsum(real, axis=1) - real), 0)
        if history is None:
            return y.astype(x.dtype), None

        last = real.sum(axis=1, keepdims=True) + jnp.arange(before)
        kept = _take(inputs, last)
        if owners is not None:
            own = _take(owners, last) == owners.max(axis=1, keepdims=True)
            kept = jnp.where(own[..., None], kept, 0)
        return y.astype(x.dtype), kept.astype(history.dtype)


def number_documents(segment_ids: jax.Array, padding: jax.Array | None = None) -> jax.Array:
    """[batch, length]: how many documents ended before each token. Padding ends none."""
    real = jnp.ones(segment_ids.shape, bool) if padding is None else jnp.asarray(padding, bool)
    latest = jax.lax.cummax(jnp.where(real, jnp.arange(real.shape[1]), -1), axis=1)
    previous = jnp.pad(latest[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    starts = real & (previous >= 0) & (segment_ids != _take(segment_ids, jnp.maximum(previous, 0)))
    return jnp.cumsum(starts, axis=1)


def _take(x: jax.Array, tokens: jax.Array) -> jax.Array:
    """Each row's own choice of tokens, from [batch, length] or [batch, length, features]."""
    return jnp.take_along_axis(x, tokens[..., None] if x.ndim == 3 else tokens, axis=1)
