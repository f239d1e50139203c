"""`model.block=short_convolution`: the Canon layers of Allen-Zhu (2025), before each sub-layer."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig
from jaxformer.config.registry import built_in
from jaxformer.nn.block import Block
from jaxformer.nn.convolution import CausalConvolution
from jaxformer.nn.layer import current_layer

_TAPS = 4


@built_in("block", "short_convolution")
class ShortConvolutionBlock(Block):
    """Adds to each sub-layer's input a mix of that token and the three before it."""

    def before(self, name: str, h: jax.Array, train: bool) -> jax.Array:
        layer = current_layer()
        mixed, history = CausalConvolution(_TAPS, name=f"{name}_convolution")(
            h, layer.state.get(name), padding=layer.padding, segment_ids=layer.segment_ids
        )
        if history is not None:
            layer.state[name] = history
        return h + mixed

    @staticmethod
    def empty_state(config: ModelConfig, batch: int, capacity: int, dtype: Any) -> Any:
        """For each sub-layer, its last inputs [batch, 3, width]."""
        shape = (batch, _TAPS - 1, config.width)
        return {name: jnp.zeros(shape) for name in ("attention", "cross_attention", "ffn")}
