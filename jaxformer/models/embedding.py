"""The input that the families share: from tokens to vectors."""

import math

import jax

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.nn.linear import Embedding, embedding_std


def token_table(config: ModelConfig) -> Embedding:
    """The config's token embedding."""
    return Embedding(config.vocab_size, config.width, embedding_std(config))


def embed(table: Embedding, config: ModelConfig, tokens: jax.Array) -> jax.Array:
    """Tokens [batch, length] to [batch, length, width]."""
    shape = getattr(tokens, "shape", None)
    if shape is None or len(shape) != 2 or shape[1] == 0:
        raise InputError(
            f"Tokens must be an array [batch, length] with at least one token, not "
            f"{type(tokens).__name__ if shape is None else shape}. For one row, pass tokens[None]."
        )
    x = table(tokens)
    return x * math.sqrt(config.width) if config.scale_embeddings else x
