"""Forms of a matrix product for a few rows on a CPU, where it takes as long as reading the weights.

XLA gives one row times a matrix to a single core, and for a few rows it repacks the matrix on the
right at every call. Here the same products are phrased so that it does neither.
"""

import jax
import jax.numpy as jnp

# A smaller matrix stays in the processor's cache, and is not worth sharing among cores.
LARGE = 1 << 18
# With more rows, repacking the weights is cheap beside the arithmetic.
FEW_ROWS = 64


def helps(rows: jax.Array, matrix: jax.Array) -> bool:
    """False for a symbolic batch too, since an exported program may run on any platform."""
    return isinstance(rows.shape[0], int) and rows.shape[0] <= FEW_ROWS and matrix.size >= LARGE


def one_row_times(row: jax.Array, kernel: jax.Array) -> jax.Array:
    """[1, inputs] times [inputs, features], as a batch of products that the cores share."""
    parts = next(n for n in (8, 4, 2, 1) if kernel.shape[0] % n == 0)
    pieces = row.reshape(parts, 1, -1) @ kernel.reshape(parts, -1, kernel.shape[1])
    return pieces.sum(axis=0)


def times_transposed(rows: jax.Array, transposed: jax.Array) -> jax.Array:
    """[rows, inputs] and [features, inputs] to [rows, features]."""
    # Without the barriers XLA folds the transposes away, and the weights are on the right again.
    barrier = jax.lax.optimization_barrier
    return barrier(transposed @ barrier(rows.T)).T


def times_narrow(rows: jax.Array, transposed: jax.Array) -> jax.Array:
    """As `times_transposed`, for a matrix in bfloat16 or int8 that is never widened whole."""
    if len(rows) == 1:  # In this form alone, XLA casts each weight as it reads it.
        # The conditional stops it from casting them all ahead of the decoding loop, and from
        # computing the row again for each feature.
        return jax.lax.cond(
            jnp.isnan(rows[0, 0]),
            lambda: jnp.full((1, len(transposed)), jnp.nan, rows.dtype),
            lambda: rows @ transposed.astype(rows.dtype).T,
        )
    features, inputs = transposed.shape
    size, columns = min(features, max(1, LARGE // inputs)), jax.lax.optimization_barrier(rows.T)

    def block(i: jax.Array, out: jax.Array) -> jax.Array:
        wide = jax.lax.dynamic_slice_in_dim(transposed, i * size, size).astype(rows.dtype)
        product = jax.lax.optimization_barrier(wide @ columns)
        return jax.lax.dynamic_update_slice_in_dim(out, product, i * size, 0)

    out = jnp.zeros((features, len(rows)), rows.dtype)
    return jax.lax.fori_loop(0, -(-features // size), block, out).T
