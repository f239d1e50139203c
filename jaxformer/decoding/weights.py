"""Weights in the form that a decoding loop reads fastest: one array for each layer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.config.registry import plugin_hashes
from jaxformer.decoding.arguments import Generative
from jaxformer.errors import InputError
from jaxformer.nn.block import compute_dtype
from jaxformer.nn.stack import unstack


def per_layer(variables: Any, split: Callable[[Any], Any] = unstack) -> Any:
    """`variables` with the decoder's blocks apart. Slicing in the loop would copy at each token."""
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise InputError('`variables` must be {"params": ...}, as `model.init` returns.')
    params = variables["params"]
    blocks = params["decoder"]["blocks"]
    if not isinstance(blocks, Mapping):
        return variables
    return {"params": {**params, "decoder": {**params["decoder"], "blocks": split(blocks)}}}


def prepare(model: Generative, variables: Any) -> Any:
    """`per_layer`, done once for many calls. In float32 on one CPU device it copies nothing."""
    dtype = jnp.dtype(compute_dtype(model.runtime))
    variables = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), variables
    )
    devices = {device for leaf in jax.tree.leaves(variables) for device in leaf.devices()}
    if dtype == jnp.float32 and [device.platform for device in devices] == ["cpu"]:
        return per_layer(variables, _views)
    # A user's own layer may want its kernel in float32.
    cast = None if plugin_hashes(model.config) else dtype
    return per_layer(variables, functools.partial(_copies, dtype=cast))


def _views(blocks: Any) -> tuple[Any, ...]:
    def layer(i: int, stacked: jax.Array) -> jax.Array:
        device = stacked.device if stacked.committed else None
        return jax.device_put(np.asarray(stacked)[i], device, may_alias=True)

    layers = len(jax.tree.leaves(blocks)[0])
    return tuple(jax.tree.map(functools.partial(layer, i), blocks) for i in range(layers))


@functools.partial(jax.jit, static_argnames="dtype")
def _copies(blocks: Any, dtype: Any) -> tuple[Any, ...]:
    def cast(path: Any, leaf: jax.Array) -> jax.Array:
        return leaf.astype(dtype) if dtype is not None and path[-1].key == "kernel" else leaf

    return unstack(jax.tree.map_with_path(cast, blocks))
