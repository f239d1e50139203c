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


@struct.dataclass
class Adapted:
    """A kernel [..., inputs, features] with a LoRA adapter. It stands for base + scale * a @ b."""

    base: jax.Array
    a: jax.Array
    b: jax.Array
    scale: float = struct.field(pytree_node=False, default=1.0)

    def merged(self) -> jax.Array:
        """The float32 matrix that it stands for."""
        update = jnp.matmul(self.a, self.b * self.scale, precision="highest")
        return self.base.astype(jnp.float32) + update


Kernel = jax.Array | Transposed | Adapted


def matmul(x: jax.Array, kernel: Kernel, dtype: Any = None) -> jax.Array:
    """[..., inputs] times [inputs, features], computed in the dtype of `x`.

    dtype: that of the result, by default also that of `x`.
    """
    if isinstance(kernel, Adapted):  # Apart, so that no gradient has the size of the base.
        update = matmul(matmul(x, kernel.a), kernel.b * kernel.scale, dtype)
        return matmul(x, kernel.base, dtype) + update
    if jax.tree.leaves(kernel)[0].dtype.itemsize < x.dtype.itemsize:
        # The backward pass widens it again, or else a wide copy of every layer would be kept.
        return jax.checkpoint(_product, prevent_cse=False, static_argnums=2)(x, kernel, dtype)
    return _product(x, kernel, dtype)


def _product(x: jax.Array, kernel: jax.Array | Transposed, dtype: Any) -> jax.Array:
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
