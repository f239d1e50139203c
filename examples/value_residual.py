"""Value residuals (Zhou et al. 2024): each layer mixes the first layer's values into its own.

jaxformer ablate variants.mine.model.attention=value_residual --plugin examples/value_residual.py
"""

import flax.linen as nn

import jaxformer as jf
from jaxformer.nn import MultiHeadAttention, current_layer, parameter


class ValueResidual(MultiHeadAttention):
    def attend(self, query, key, value, mask, bias, train):
        layer = current_layer()
        first = layer.receive("first_values", default=value)  # The first layer gets its own.
        layer.send("first_values", first)
        mix = parameter(self, "mix", nn.initializers.constant(0.5), (), (), role="gain")
        self.sow("metrics", "value_mix", mix)
        value = value + mix.astype(value.dtype) * (first - value)
        return super().attend(query, key, value, mask, bias, train)


jf.register("attention", "value_residual", ValueResidual)
