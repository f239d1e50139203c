"""The arrays that go with a model of any family: its parameters and its cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.errors import InputError
from jaxformer.models.classifier import Classifier, Encoder
from jaxformer.models.language_model import LanguageModel
from jaxformer.models.seq2seq import Seq2Seq
from jaxformer.nn import Cache
from jaxformer.nn.attention import attention_class
from jaxformer.nn.axes import logical_axes
from jaxformer.nn.block import compute_dtype

Model = LanguageModel | Classifier | Encoder | Seq2Seq


def init_params(model: Model, key: jax.Array) -> Any:
    """Fresh parameters, the same as `model.init(key, ...)["params"]` gives for any input."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    inputs = (tokens, tokens) if isinstance(model, Seq2Seq) else (tokens,)
    # A fused kernel has no parameters, and may refuse so small an input.
    plain = model.clone(runtime=type(model.runtime)(kernel="reference"))
    return plain.init(key, *inputs)["params"]


def param_shapes(model: Model) -> Any:
    """The parameters as a tree of `jax.ShapeDtypeStruct`, without allocating them."""
    return jax.eval_shape(functools.partial(_init_from_zero, model))


def param_axes(model: Model) -> Any:
    """The parameters as a tree of their logical axes."""
    return logical_axes(functools.partial(_init_from_zero, model))


def count_params(params: Any) -> int:
    """The number of weights in a tree of arrays or of shapes."""
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def init_cache(model: Model, batch_size: int, capacity: int) -> Cache:
    """An empty cache for `batch_size` rows of up to `capacity` tokens, padding included."""
    if not isinstance(model, LanguageModel | Seq2Seq):
        raise InputError(f"Only a LanguageModel or a Seq2Seq decodes, not {type(model).__name__}.")
    config = model.config.for_decoder() if isinstance(model, Seq2Seq) else model.config
    empty = getattr(attention_class(config), "empty_cache", None)
    if empty is None:
        raise InputError(
            f"The attention {config.attention!r} cannot decode, since it has no `empty_cache`. "
            "Subclass jaxformer.nn.MultiHeadAttention, or add that static method."
        )
    dtype = compute_dtype(model.runtime)
    return Cache(
        layers=tuple(empty(config, batch_size, capacity, dtype) for _ in range(config.layers)),
        valid=jnp.zeros((batch_size, capacity), bool),
        positions=jnp.zeros((batch_size, capacity), jnp.int32),
        index=jnp.zeros((), jnp.int32),
    )


def _init_from_zero(model: Model) -> Any:
    return init_params(model, jax.random.key(0))
