"""The input that the families share: from tokens to vectors."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.nn.linear import Embedding
from jaxformer.nn.roles import initializer


def token_table(config: ModelConfig) -> Embedding:
    """The config's token embedding."""
    return Embedding(config.vocab_size, config.width, initializer(config, "table").std)


def embed(table: Embedding, config: ModelConfig, tokens: jax.Array) -> jax.Array:
    """Tokens [batch, length] to [batch, length, width].

    Floats [batch, length, width] stand in for the rows of the table, and are scaled as those are.
    """
    shape: Any = getattr(tokens, "shape", ())
    if len(shape) == 3 and shape[2] == config.width and jnp.issubdtype(tokens.dtype, jnp.floating):
        x = jnp.asarray(tokens, jnp.float32)
        if table.is_initializing():  # The parameters are the same, whichever input makes them.
            table(jnp.zeros((), int))
    elif len(shape) == 2 and shape[1]:
        x = table(tokens)
    else:
        raise InputError(
            "Tokens must be an array [batch, length] with at least one token, or embeddings "
            f"[batch, length, {config.width}], not {shape or type(tokens).__name__}. "
            "For one row, pass tokens[None]."
        )
    return x * config.embedding_gain if config.scale_embeddings else x
