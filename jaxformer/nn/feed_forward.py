"""The feed-forward sub-layer, plain or gated."""

import functools
from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig
from jaxformer.config.model import GATED
from jaxformer.config.registry import built_in
from jaxformer.errors import InputError
from jaxformer.nn.axes import constrain
from jaxformer.nn.costs import Costs, Workload
from jaxformer.nn.linear import Projection
from jaxformer.nn.recording import record


def _gelu(x: jax.Array) -> jax.Array:
    # jax.nn.gelu goes through erfc, which costs several times as much as erf.
    y = x.astype(jnp.float32)
    return (0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
    "swiglu": jax.nn.silu,
    "geglu": functools.partial(jax.nn.gelu, approximate=True),
}


@built_in("ffn", *ACTIVATIONS)
class FeedForward(nn.Module):
    """Transforms each token alone: [batch, length, width] to the same shape."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        config = self.config
        chex.assert_shape(x, (None, None, config.width))
        if config.ffn not in ACTIVATIONS:
            raise InputError(f"FeedForward builds {', '.join(ACTIVATIONS)}, not {config.ffn!r}.")
        activation = ACTIVATIONS[config.ffn]
        widen = functools.partial(Projection, config, config.resolved_ffn_width, "up")
        hidden = widen(name="up")(x)
        if config.ffn in GATED:
            hidden *= activation(widen(name="gate")(x))
        else:
            hidden = activation(hidden)
        hidden = constrain(record(self, "hidden", hidden), "batch", None, "mlp")
        return Projection(config, config.width, "down", name="down")(hidden)

    @staticmethod
    def costs(config: ModelConfig, workload: Workload) -> Costs:
        """It keeps its hidden units."""
        units = (2 if config.ffn in GATED else 1) * config.resolved_ffn_width
        return Costs(activation_bytes=units * workload.itemsize)


built_in("ffn", "none")(None)
