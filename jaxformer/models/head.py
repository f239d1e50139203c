"""The output that the families share: from vectors to logits."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig, RuntimeConfig
from jaxformer.nn.axes import constrain, parameter, platform
from jaxformer.nn.block import compute_dtype
from jaxformer.nn.linear import Embedding, normal


class Head(nn.Module):
    """[batch, ..., width] to float32 logits [batch, ..., outputs]."""

    config: ModelConfig
    runtime: RuntimeConfig
    outputs: int

    @nn.compact
    def __call__(
        self, x: jax.Array, tied: Embedding | None = None, train: bool = False
    ) -> jax.Array:
        config, dtype = self.config, compute_dtype(self.runtime)
        chex.assert_axis_dimension(x, -1, config.width)
        tokens = (x * config.logit_scale).reshape(-1, config.width).astype(dtype)
        weights: Any
        if tied is None:
            std = 0.0 if config.zero_init else config.init_std or (3 * config.width) ** -0.5
            shape = (config.width, self.outputs)
            weights, layout = (
                parameter(self, "kernel", normal(std), shape, ("embed", "vocab")),
                "wv",
            )
        else:
            weights, layout = tied.table, "vw"
        weights, result = weights.astype(dtype), jnp.float32
        if train and platform() == "gpu":
            # Float32 results would make both backward products float32, and the fast kernels
            # need sizes that 8 divides, which GPT-2's 50,257 is not.
            result, spare = dtype, -self.outputs % 64 if self.outputs % 8 else 0
            weights = jnp.pad(weights, [(0, spare if axis == "v" else 0) for axis in layout])
        logits = jnp.einsum(f"tw,{layout}->tv", tokens, weights, preferred_element_type=result)
        logits = logits.astype(jnp.float32)[:, : self.outputs]
        if config.has_bias("head"):
            logits += parameter(self, "bias", nn.initializers.zeros, (self.outputs,), ("vocab",))
        logits = logits.reshape(*x.shape[:-1], self.outputs)
        return constrain(logits, "batch", *[None] * (x.ndim - 2), "vocab")
