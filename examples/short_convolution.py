"""A short causal convolution before each sub-layer, as in the Canon layers of Allen-Zhu (2025).

jaxformer ablate variants.mine.model.block=convolution --plugin examples/short_convolution.py
"""

import jax.numpy as jnp

import jaxformer as jf
from jaxformer.nn import Block, CausalConvolution, current_layer

SIZE = 4


class ConvolutionBlock(Block):
    def before(self, name, h, train):
        layer = current_layer()
        convolve = CausalConvolution(SIZE, name=f"{name}_convolution")
        history = layer.state.get(name)  # None unless the model is decoding.
        y, history = convolve(h, history, padding=layer.padding, segment_ids=layer.segment_ids)
        if history is not None:
            layer.state[name] = history
        return h + y

    @staticmethod
    def empty_state(config, batch, capacity, dtype):
        history = jnp.zeros((batch, SIZE - 1, config.width))
        return dict.fromkeys(("attention", "cross_attention", "ffn"), history)


jf.register("block", "convolution", ConvolutionBlock)
