"""An attention from outside the package: each head gates its output by its own query."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxformer as jf
from jaxformer.nn import MultiHeadAttention, parameter


class GatedAttention(MultiHeadAttention):
    """Reads `model.options.gate_temperature`, which is 1 by default."""

    def attend(self, query, key, value, mask, bias, train):
        mixed, weights = super().attend(query, key, value, mask, bias, train)
        _, heads, _, dim = query.shape
        init = nn.initializers.normal(dim**-0.5)
        gate = parameter(self, "gate", init, (heads, dim, dim), ("heads", None, None))
        scores = jnp.einsum("bhqd,hde->bhqe", query, gate.astype(query.dtype))
        temperature = self.config.options.get("gate_temperature", 1.0)
        return mixed * jax.nn.sigmoid(scores / temperature), weights


jf.register("attention", "gated", GatedAttention)
