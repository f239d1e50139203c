"""Projections and embedding tables. Weights are float32 and are cast to the input's dtype."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.nn.axes import parameter


class Linear(nn.Module):
    """[..., inputs] to [..., features].

    `axes` are the kernel's logical axes. `std` is its initial spread; the default is that of
    PyTorch's `Linear`, 1 / sqrt(3 * inputs).
    """

    features: int
    axes: tuple[str | None, str | None] = (None, None)
    use_bias: bool = True
    std: float | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inputs = x.shape[-1]
        std = (3 * inputs) ** -0.5 if self.std is None else self.std
        kernel = parameter(self, "kernel", normal(std), (inputs, self.features), self.axes)
        y = matmul(x, kernel)
        if self.use_bias:
            bias = parameter(self, "bias", nn.initializers.zeros, (self.features,), self.axes[1:])
            y += bias.astype(y.dtype)
        return y


class Embedding(nn.Module):
    """Ids [...] to float32 vectors [..., width], from a table of `size` rows."""

    size: int
    width: int
    std: float = 1.0
    axis: str | None = "vocab"

    def setup(self) -> None:
        shape = (self.size, self.width)
        self.table = parameter(self, "table", normal(self.std), shape, (self.axis, "embed"))

    def __call__(self, ids: jax.Array) -> jax.Array:
        """An id outside the table is an error, or under `jit` a row of NaN. It is never clamped."""
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError(f"Ids must be integers, not {ids.dtype}. Tokenise the text first.")
        if not isinstance(ids, jax.core.Tracer):
            values = np.asarray(ids)
            outside = values[(values < 0) | (values >= self.size)]
            if outside.size:
                raise InputError(
                    f"The id {outside[0]} is outside the {self.size} rows of {self.name or 'the'} "
                    f"table (0 to {self.size - 1}). Use the tokenizer that belongs to the model."
                )
        table = jnp.asarray(self.table, jnp.float32)
        return table.at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[..., inputs] times [inputs, features], as one matrix of tokens in the dtype of `x`."""
    chex.assert_shape(kernel, (x.shape[-1], None))
    y = x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype)
    return y.reshape(*x.shape[:-1], kernel.shape[1])


def normal(std: float) -> nn.initializers.Initializer:
    """A normal initialiser that draws nothing when `std` is 0."""
    return nn.initializers.normal(std) if std else nn.initializers.zeros


def output_std(config: ModelConfig) -> float | None:
    """The initial spread of a projection that writes to the residual stream."""
    if config.zero_init:
        return 0.0
    return config.init_std and config.init_std / math.sqrt(2 * config.layers)


def embedding_std(config: ModelConfig) -> float:
    """The initial spread of the token table: 1, unless it is scaled up or also gives the logits."""
    small = config.tie_embeddings or config.scale_embeddings
    return config.init_std or (config.width**-0.5 if small else 1.0)
