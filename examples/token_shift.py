"""A feed-forward layer that reads a learned blend of each token and the one before it.

This is the channel mixing of RWKV (Peng et al. 2023, arXiv 2305.13048), without its gate.

    jaxformer check lm-tiny model.ffn=token_shift --plugin examples/token_shift.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxformer as jf
from jaxformer.nn import Projection, current_layer, parameter


def previous_tokens(x):
    """For each token of `x` [batch, length, width], the real token before it, or zeros."""
    layer, (batch, length, _) = current_layer(), x.shape
    real = jnp.ones((batch, length), bool) if layer.padding is None else layer.padding
    # Slot 0 is the last token of the call before. Padding may be anywhere, so step over it.
    tokens = jnp.concatenate([layer.state.get("last_token", jnp.zeros_like(x[:, :1])), x], axis=1)
    slots = jnp.pad(real * jnp.arange(1, length + 1), [(0, 0), (1, 0)])
    latest = jax.lax.cummax(slots, axis=1)
    tokens = jnp.take_along_axis(tokens, latest[..., None], axis=1)
    if "last_token" in layer.state:
        layer.state["last_token"] = tokens[:, -1:]
    if layer.segment_ids is None:
        return tokens[:, :-1]
    before = jnp.take_along_axis(layer.segment_ids, jnp.maximum(latest[:, :-1] - 1, 0), axis=1)
    return tokens[:, :-1] * (before == layer.segment_ids)[..., None]


class TokenShiftFeedForward(nn.Module):
    config: jf.ModelConfig

    @nn.compact
    def __call__(self, x, *, train=False):
        config, init = self.config, nn.initializers.constant(0.5)
        share = parameter(self, "share", init, x.shape[-1:], (None,), role="gain")
        blend = x + share.astype(x.dtype) * (previous_tokens(x) - x)
        hidden = Projection(config, config.resolved_ffn_width, "up", name="up")(blend)
        return Projection(config, config.width, "down", name="down")(nn.relu(hidden) ** 2)

    @staticmethod
    def empty_state(config, batch, capacity, dtype):
        return {"last_token": jnp.zeros((batch, 1, config.width), dtype)}


jf.register("ffn", "token_shift", TokenShiftFeedForward)
