"""Forms of a matrix product for a few rows on a CPU, where it takes as long as reading the weights.

XLA gives one row times a matrix to a single core, and for a few rows it repacks the matrix on the
right at every call. Here the same products are phrased so that it does neither.
"""

import jax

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
