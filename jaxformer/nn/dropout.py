"""Dropout whose mask depends on the key and on each element's index, and so not on the mesh."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp


def dropout(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Zeroes each element of `x` [rows, ...] with probability `rate`, and scales up the rest.

    The bits are a keyed integer hash. It fuses into the neighbouring arithmetic, where
    `jax.random.bernoulli` would cost a small model more than its matrix products do.
    """
    words = jax.random.key_data(key)
    rows = jnp.arange(x.shape[0], dtype=jnp.uint32)[:, None]
    columns = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32)
    return jnp.where(keep_mask(words, rows, columns, rate, x.shape), x / (1 - rate), 0)


def keep_mask(
    words: jax.Array, rows: jax.Array, columns: jax.Array, rate: float, shape: tuple[int, ...]
) -> jax.Array:
    """True where dropout keeps an element, from a key's data and uint32 indices, in `shape`."""
    # The words of a key such as key(0) are small, and rows and columns would share their hashes.
    bits = _mix(_mix(rows + words[0]) ^ _mix(columns + _mix(~words[-1])))
    return bits.reshape(shape) >= jnp.uint32(int(rate * 2**32))


def maybe_dropout(module: nn.Module, x: jax.Array, rate: float, train: bool) -> jax.Array:
    """Dropout from the module's "dropout" stream when training, and `x` itself otherwise."""
    return dropout(x, rate, module.make_rng("dropout")) if train and rate else x


def _mix(x: jax.Array) -> jax.Array:
    # The constants of MurmurHash3's finaliser: each input bit flips each output bit half the time.
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
