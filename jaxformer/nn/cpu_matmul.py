"""Matrix products for a few rows on a CPU, where a step takes as long as reading the weights.

XLA gives one row times a matrix to a single core, and for a few rows it repacks the matrix on the
right at every call. Here the same products are phrased so that it does neither.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.models.head import Head
from jaxformer.nn import Linear
from jaxformer.nn.axes import platform
from jaxformer.nn.block import compute_dtype

# A smaller matrix stays in the processor's cache, and is not worth sharing among cores.
LARGE = 1 << 18
# With more rows, repacking the weights is cheap beside the arithmetic.
FEW_ROWS = 64
# The name of a `Linear`'s kernel when it is held as [features, inputs].
TRANSPOSED = "transposed_kernel"


def applies(model: Any) -> bool:
    """Whether the model computes in float32 on one CPU device."""
    alone = jax.sharding.get_abstract_mesh().size <= 1
    return alone and platform() == "cpu" and compute_dtype(model.runtime) == jnp.float32


def fast_products(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Within this, the model's large `Linear` layers and its head use the products below."""
    return nn.intercept_methods(_intercept) if applies(model) else contextlib.nullcontext()


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if context.method_name != "__call__" or type(module) not in (Linear, Head) or kwargs:
        return call(*args, **kwargs)
    x, *tied = args
    params = module.variables.get("params", {})
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(module, Head):
        rows = rows * module.config.logit_scale
    transposed = tied[0].table if tied and tied[0] is not None else params.get(TRANSPOSED)
    if transposed is not None and _is_large(transposed, rows):
        y = _times_transposed(rows, transposed)
    elif transposed is None and _is_large(params["kernel"], rows) and rows.shape[0] == 1:
        y = _one_row_times(rows, params["kernel"])
    else:
        return call(*args)
    return (y + params["bias"] if "bias" in params else y).reshape(*x.shape[:-1], -1)


def _is_large(matrix: Any, rows: jax.Array) -> bool:
    """False for a symbolic batch too, since an exported program may run on any platform."""
    return isinstance(matrix, jax.Array) and matrix.size >= LARGE and isinstance(rows.shape[0], int)


def _one_row_times(row: jax.Array, kernel: jax.Array) -> jax.Array:
    """[1, inputs] times [inputs, features], as a batch of products that the cores share."""
    parts = next(n for n in (8, 4, 2, 1) if kernel.shape[0] % n == 0)
    pieces = row.reshape(parts, 1, -1) @ kernel.reshape(parts, -1, kernel.shape[1])
    return pieces.sum(axis=0)


def _times_transposed(rows: jax.Array, transposed: jax.Array) -> jax.Array:
    """[rows, inputs] and [features, inputs] to [rows, features]."""
    if rows.shape[0] > FEW_ROWS:
        return jnp.einsum("ri,fi->rf", rows, transposed)
    # Without the barriers XLA folds the transposes away, and the weights are on the right again.
    barrier = jax.lax.optimization_barrier
    return barrier(transposed @ barrier(rows.T)).T
