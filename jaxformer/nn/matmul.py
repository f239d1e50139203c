"""The one function through which every product with a weight matrix goes."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxformer.nn import cpu_matmul
from jaxformer.nn.layer import current_layer


@struct.dataclass
class Transposed:
    """A kernel that is held as [features, inputs], as a token table is when it gives the logits."""

    matrix: jax.Array


Kernel = jax.Array | Transposed


def matmul(x: jax.Array, kernel: Kernel, dtype: Any = None) -> jax.Array:
    """[..., inputs] times [inputs, features], computed in the dtype of `x`.

    dtype: that of the result, by default also that of `x`.
    """
    transposed = isinstance(kernel, Transposed)
    matrix = (kernel.matrix if isinstance(kernel, Transposed) else kernel).astype(x.dtype)
    chex.assert_shape(matrix, (None, x.shape[-1]) if transposed else (x.shape[-1], None))
    rows = x.reshape(-1, x.shape[-1])
    few = x.dtype == jnp.float32 and cpu_matmul.helps(rows, matrix)
    few = few and current_layer().runtime.cpu_matmul
    if few and transposed:
        y = cpu_matmul.times_transposed(rows, matrix)
    elif few and len(rows) == 1:
        y = cpu_matmul.one_row_times(rows, matrix)
    else:
        axes = (((1,), (int(transposed),)), ((), ()))
        y = jax.lax.dot_general(rows, matrix, axes, preferred_element_type=dtype or x.dtype)
    return y.reshape(*x.shape[:-1], y.shape[1])
