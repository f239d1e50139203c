"""Normalisation over the last axis, computed in float32 and returned in the input's dtype."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig
from jaxformer.config.registry import built_in, lookup
from jaxformer.nn.weights import parameter


@built_in("norm", "rmsnorm")
class RMSNorm(nn.Module):
    """Scales each vector of [..., features] to unit root mean square, then by a learned gain."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = _gain(self, x.shape[-1])
        return (_unit_rms(x.astype(jnp.float32), self.config.norm_eps) * scale).astype(x.dtype)


@built_in("norm", "layernorm")
class LayerNorm(nn.Module):
    """Gives each vector of [..., features] mean 0 and variance 1, then a learned gain and bias."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y = _unit_rms(y - y.mean(-1, keepdims=True), self.config.norm_eps)
        y *= _gain(self, x.shape[-1])
        if self.config.bias:
            y += parameter(self, "bias", nn.initializers.zeros, x.shape[-1:], (None,), role="bias")
        return y.astype(x.dtype)


@built_in("norm", "none")
class _NoNorm(nn.Module):
    config: ModelConfig

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def normalize(config: ModelConfig, x: jax.Array, name: str) -> jax.Array:
    """Applies the config's norm as a sub-module, called `name`, of the calling module."""
    return lookup("norm", config.norm)(config, name=name)(x)


def _gain(norm: RMSNorm | LayerNorm, features: int) -> jax.Array:
    """[features], which start at 1. A centered gain is stored as its difference from 1."""
    centered = norm.config.centered_gains
    init = nn.initializers.zeros if centered else nn.initializers.ones
    stored = parameter(norm, "scale", init, (features,), (None,), role="gain")
    return 1 + stored.astype(jnp.float32) if centered else stored


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
