"""Cutting a sequence of any length into equal blocks."""

import math

import jax
import jax.numpy as jnp


def tiling(length: int, most: int, multiple: int = 1) -> tuple[int, int]:
    """A block size of at most `most` that wastes little, and the length padded to whole blocks."""
    count = math.ceil(length / most)
    block = multiple * math.ceil(length / count / multiple)
    return block, block * count


def pad_to(x: jax.Array, axis: int, length: int, fill: int = 0) -> jax.Array:
    """`x` with `fill` appended along `axis`, up to `length`."""
    widths = [(0, length - size if i == axis else 0) for i, size in enumerate(x.shape)]
    return x if x.shape[axis] == length else jnp.pad(x, widths, constant_values=fill)
