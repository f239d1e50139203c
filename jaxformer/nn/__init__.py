"""The parts of a Transformer, as Flax Linen modules that each work alone."""

from jaxformer.nn.attention import CrossAttention, MultiHeadAttention
from jaxformer.nn.axes import constrain, parameter
from jaxformer.nn.block import Block
from jaxformer.nn.cache import Cache, KeyValues
from jaxformer.nn.feed_forward import FeedForward
from jaxformer.nn.kernels import dot_product_attention
from jaxformer.nn.linear import Embedding, Linear
from jaxformer.nn.masks import Mask
from jaxformer.nn.norms import LayerNorm, RMSNorm
from jaxformer.nn.positions import (
    AlibiPosition,
    LearnedPosition,
    Position,
    PositionSignal,
    RelativePosition,
    RotaryPosition,
    SinusoidalPosition,
)
from jaxformer.nn.stack import Stack

__all__ = [
    "AlibiPosition",
    "Block",
    "Cache",
    "CrossAttention",
    "Embedding",
    "FeedForward",
    "KeyValues",
    "LayerNorm",
    "LearnedPosition",
    "Linear",
    "Mask",
    "MultiHeadAttention",
    "Position",
    "PositionSignal",
    "RMSNorm",
    "RelativePosition",
    "RotaryPosition",
    "SinusoidalPosition",
    "Stack",
    "constrain",
    "dot_product_attention",
    "parameter",
]
