"""An attention with a planted fault: it forgets the causal mask, and so reads the future."""

import jaxformer as jf
from jaxformer.nn import MultiHeadAttention


class LeakyAttention(MultiHeadAttention):
    """`model.options.leak` is the share of the output that sees the future: all, by default."""

    def attend(self, query, key, value, mask, bias, train):
        honest, _ = super().attend(query, key, value, mask, bias, train)
        leaked, weights = super().attend(query, key, value, mask.replace(causal=False), bias, train)
        return honest + self.config.options.get("leak", 1.0) * (leaked - honest), weights


jf.register("attention", "leaky", LeakyAttention)
