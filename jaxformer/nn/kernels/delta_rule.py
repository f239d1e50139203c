"""The gated delta rule, computed a chunk of tokens at a time.

Each head keeps a matrix `state` that maps keys to values. At each token:

    state = exp(log_decay) * state
    write = strength * (value - key @ state)
    state = state + outer(key, write)
    output = query @ state

Within a chunk, each write depends linearly on the earlier ones, so one triangular system gives
them all, and only the state passes from chunk to chunk (Yang, Kautz and Hatamizadeh, 2024).
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 32


def gated_delta_rule(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    strength: jax.Array,
    state: jax.Array | None = None,
    documents: jax.Array | None = None,
    *,
    chunk: int = CHUNK,
) -> tuple[jax.Array, jax.Array]:
    """The outputs [batch, heads, length, value_dim] and the last state, both in float32.

    query, key: [batch, heads, length, key_dim]. value: [batch, heads, length, value_dim].
    log_decay, strength: [batch, heads, length]. A token at which both are 0 changes nothing.
    state: [batch, heads, key_dim, value_dim], zeros by default.
    documents: [batch, length], counted from 0. The state is cleared whenever the number rises.
    """
    batch, heads, length, key_dim = key.shape
    shape = (batch, heads, key_dim, value.shape[-1])
    state = jnp.zeros(shape, jnp.float32) if state is None else state
    chex.assert_shape(state, shape)
    chex.assert_shape([log_decay, strength], (batch, heads, length))
    chex.assert_equal_shape([query, key])
    chunk = min(chunk, length)

    def split(x: jax.Array) -> jax.Array:
        """[batch, heads, length, features] to [chunks, batch, heads, chunk, features]."""
        x = jnp.pad(x.astype(jnp.float32), [(0, 0), (0, 0), (0, -length % chunk), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, chunk, x.shape[-1]), 2, 0)

    q, k, v, log_decay, strength = map(
        split, (query, key, value, log_decay[..., None], strength[..., None])
    )
    # What is left at each token of the chunk's first state, and of each earlier token's write.
    # Each span is summed alone, since a difference of running sums would cancel in float32.
    upto, before = np.tri(chunk, dtype=np.float32), np.tri(chunk, k=-1, dtype=np.float32)
    of_state = jnp.exp(_exact(upto, log_decay))
    of_write = jnp.exp(_exact(upto, log_decay * before)) * upto
    if documents is not None:
        starts = jnp.diff(documents, axis=1, prepend=0)
        passed = jnp.cumsum(split(starts[:, None, :, None]), axis=-2)
        of_state = jnp.where(passed == 0, of_state, 0)
        of_write = jnp.where(passed == passed.mT, of_write, 0)

    solve = _unit_lower_inverse(strength * (k @ k.mT) * of_write * before) * strength.mT
    parts = {
        "values": solve @ v,
        "keys": solve @ (k * of_state),
        "queries": q * of_state,
        "scores": (q @ k.mT) * of_write,
        "kept": of_state[..., -1:, :],
        "written": k.mT * of_write[..., -1:, :],
    }

    def step(state: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        writes = own["values"] - own["keys"] @ state
        outputs = own["queries"] @ state + own["scores"] @ writes
        return own["kept"] * state + own["written"] @ writes, outputs

    state, outputs = jax.lax.scan(step, state, parts)
    return jnp.moveaxis(outputs, 0, 2).reshape(batch, heads, -1, shape[-1])[:, :, :length], state


@jax.custom_jvp
def _unit_lower_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of I + `lower`, which is zero on and above its diagonal.

    It joins the inverses of diagonal blocks in pairs. That is as stable as substitution, and needs
    only matrix products, which every platform batches and shards.
    """
    size = lower.shape[-1]
    # 0 for the entries that join two single rows, 1 for those that join two pairs, and so on.
    level = np.log2(np.maximum(np.arange(size)[:, None] ^ np.arange(size), 1)).astype(int)
    inverse = jnp.eye(size, dtype=lower.dtype) - jnp.where(level == 0, lower, 0)
    for joined in range(1, level.max() + 1):
        inverse -= _exact(inverse, _exact(jnp.where(level == joined, lower, 0), inverse))
    return inverse


@_unit_lower_inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The backward pass then keeps the inverse alone, and none of the steps that led to it.
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_exact(inverse, _exact(tangents[0], inverse))


def _exact(a: Any, b: jax.Array) -> jax.Array:
    """A product in full float32, where an accelerator would round to fewer bits."""
    return jnp.matmul(a, b, precision="highest")
