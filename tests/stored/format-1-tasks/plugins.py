"""One plug-in of each kind, as a user of the first release wrote them. Runs hash these bytes."""

import flax.linen as nn
import jax.numpy as jnp

import jaxformer as jf
from jaxformer.nn import Linear, MultiHeadAttention, Position, parameter


class MixedFeedForward(nn.Module):
    """Makes its weights in all three ways: Linear, parameter and a plain Flax layer."""

    config: jf.ModelConfig

    @nn.compact
    def __call__(self, x, *, train=False):
        width = self.config.width
        hidden = jnp.sin(Linear(width, ("embed", "mlp"), name="up")(x))
        w1 = parameter(self, "w1", nn.initializers.normal(0.3), (width, width), ("mlp", None))
        return nn.Dense(width, name="down")(hidden @ w1.astype(x.dtype))


class GatedAttention(MultiHeadAttention):
    def attend(self, query, key, value, mask, bias, train):
        mixed, weights = super().attend(query, key, value, mask, bias, train)
        _, heads, _, dim = query.shape
        gate = parameter(self, "gate", nn.initializers.zeros, (heads, dim), ("heads", None))
        return mixed * nn.sigmoid(query * gate[:, None].astype(query.dtype)), weights


class TanhNorm(nn.Module):
    config: jf.ModelConfig

    @nn.compact
    def __call__(self, x):
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:], (None,))
        return (jnp.tanh(x) * scale).astype(x.dtype)


class LogDistance(Position):
    def bias(self, queries, keys):
        return -jnp.log1p(jnp.abs(queries[:, None, :, None] - keys[:, None, None, :]))


jf.register("ffn", "mixed", MixedFeedForward)
jf.register("attention", "query_gated", GatedAttention)
jf.register("norm", "tanh", TanhNorm)
jf.register("position", "log_distance", LogDistance)
