"""A stack of blocks, with the positions before it and the norm after it."""

from collections.abc import Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig, RuntimeConfig
from jaxformer.errors import InputError
from jaxformer.nn.axes import constrain, platform, stack_labels, unbox
from jaxformer.nn.block import Block
from jaxformer.nn.cache import Cache
from jaxformer.nn.dropout import maybe_dropout
from jaxformer.nn.masks import Mask, check_per_token
from jaxformer.nn.norms import normalize
from jaxformer.nn.positions import check_length, count_positions, position_module
from jaxformer.nn.recording import COLLECTION, is_recording, record


class Stack(nn.Module):
    """An encoder, or with `causal` a decoder.

    The blocks' weights are stacked on a leading axis of layers, whether the layers are scanned
    or unrolled, so one checkpoint serves both.
    """

    config: ModelConfig
    runtime: RuntimeConfig = RuntimeConfig()
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array | None = None,
        *,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        memory: jax.Array | None = None,
        memory_mask: jax.Array | None = None,
        cache: Cache | None = None,
        train: bool = False,
    ) -> Any:
        """Embeddings [batch, length, width] to hidden states; with a cache, also the new cache.

        mask, positions, segment_ids: [batch, length]. The hidden state is 0 at padding.
        memory: [batch, source, width] for cross-attention, with memory_mask [batch, source].
        """
        config = self.config
        chex.assert_shape(x, (None, None, config.width))
        self._check(x, mask, positions, segment_ids, cache)
        mask = None if mask is None else jnp.asarray(mask, bool)
        if positions is None:
            positions = count_positions(x.shape[1], mask, segment_ids)
            if cache is not None:
                positions += cache.valid.sum(axis=1, keepdims=True)
            if mask is not None:
                positions = jnp.where(mask, positions, 0)

        if cache is None:
            rule, key_positions = Mask(self.causal, config.window, mask, segment_ids), positions
        else:
            slot = cache.index
            cache = cache.claim(jnp.ones(x.shape[:2], bool) if mask is None else mask, positions)
            key_positions = cache.positions
            rule = Mask(True, config.window, cache.valid, None, slot, key_positions)

        position = position_module(config, self.causal)
        x = position.embed(x.astype(jnp.float32), positions)
        if config.embedding_norm:
            x = normalize(config, x, "embedding_norm")
        x = constrain(maybe_dropout(self, x, config.dropout, train), "batch", None, None)
        shared = {
            "mask": rule,
            "positions": position.signal(positions, key_positions),
            "memory": memory,
            "memory_mask": memory_mask,
        }
        weights = self._block_weights(x, shared, cache)
        if cache is None:
            x = self._run(weights, x, shared, train)
        else:
            x, cache = self._run_cached(weights, x, shared, cache)

        if config.has_final_norm:
            x = normalize(config, x, "final_norm")
        if mask is not None:
            x = jnp.where(mask[..., None], x, 0)
        record(self, "output", x)
        return x if cache is None else (x, cache)

    @nn.nowrap
    def _check(self, x: jax.Array, mask: Any, positions: Any, segment_ids: Any, cache: Any) -> None:
        batch, length = x.shape[:2]
        check_per_token("The mask", mask, (batch, length))
        check_per_token("segment_ids", segment_ids, (batch, length))
        if getattr(positions, "shape", None) != (1, length):
            check_per_token("positions", positions, (batch, length))
        if positions is None and segment_ids is None:
            check_length(self.config, length)
        if cache is not None:
            if not self.causal or segment_ids is not None:
                raise InputError("A cache needs a causal model, and rows without segment_ids.")
            cache.check_room(batch, length)

    @nn.nowrap
    def _block(self) -> Block:
        return Block(self.config, self.runtime, parent=None)

    @nn.nowrap
    def _block_weights(self, x: jax.Array, shared: dict[str, Any], cache: Cache | None) -> Any:
        if self.has_variable("params", "blocks"):
            return unbox(self.get_variable("params", "blocks"))

        def init_layer(key: jax.Array) -> Any:
            state = None if cache is None else cache.layers[0]
            variables = self._block().init(key, x, **shared, cache=state)
            if len(variables) > 1:
                raise InputError(
                    f"A block may hold only parameters, but this one has {sorted(variables)}. "
                    "Keep a variant's other state in its cache."
                )
            return variables["params"]

        def init(key: jax.Array) -> Any:
            return stack_labels(jax.jit(jax.vmap(init_layer))(self._layer_keys(key)))

        return unbox(self.param("blocks", init, unbox=False))

    @nn.nowrap
    def _layer_keys(self, key: jax.Array) -> jax.Array:
        return jax.random.split(key, self.config.layers)

    @nn.nowrap
    def _run(self, weights: Any, x: jax.Array, shared: dict[str, Any], train: bool) -> jax.Array:
        recording = is_recording(self)
        random = train and self.has_rng("dropout")
        keys = self._layer_keys(self.make_rng("dropout")) if random else None

        def layer(x: jax.Array, own: tuple[Any, Any]) -> tuple[jax.Array, Any]:
            params, key = own
            x, seen = self._block().apply(
                {"params": params},
                x,
                **shared,
                train=train,
                rngs={} if key is None else {"dropout": key},
                mutable=[COLLECTION] if recording else [],
            )
            return x, seen.get(COLLECTION)

        scan = scans(self.config, self.runtime) and isinstance(weights, Mapping)
        if self.runtime.remat:
            layer = jax.checkpoint(layer, prevent_cse=not scan)
        if scan:
            x, seen = jax.lax.scan(layer, x, (weights, keys))
        else:
            each = []
            for i, params in enumerate(unstack(weights)):
                x, seen = layer(x, (params, None if keys is None else keys[i]))
                each.append(seen)
            seen = jax.tree.map(lambda *layers: jnp.stack(layers), *each)
        record(self, "blocks", seen)
        return x

    @nn.nowrap
    def _run_cached(
        self, weights: Any, x: jax.Array, shared: dict[str, Any], cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """Always unrolled: a scan would copy each layer's weights and cache at every token."""
        if cache.memory is not None:
            shared = shared | {"memory_mask": cache.memory_mask}
        states, memories = [], []
        for i, params in enumerate(unstack(weights)):
            inputs = shared if cache.memory is None else shared | {"memory": cache.memory[i]}
            out: Any = self._block().apply({"params": params}, x, **inputs, cache=cache.layers[i])
            x, state, memory = out
            states.append(state)
            memories.append(memory)
        # Under jit an overflow cannot raise, and JAX would overwrite the last slots in silence.
        x = jnp.where(cache.index > cache.capacity, jnp.nan, x)
        return x, cache.replace(  # type: ignore[attr-defined]
            layers=tuple(states),
            memory=None if memories[0] is None else tuple(memories),
            memory_mask=shared["memory_mask"],
        )


def scans(config: ModelConfig, runtime: RuntimeConfig) -> bool:
    """Unrolled layers run faster, but each adds to the compilation: on a TPU, by minutes."""
    return config.layers > 6 or platform() == "tpu" if runtime.scan is None else runtime.scan


def unstack(weights: Any) -> tuple[Any, ...]:
    """Each layer's weights, from stacked ones. Weights that are already apart pass through."""
    if not isinstance(weights, Mapping):
        return tuple(weights)
    leaves, structure = jax.tree.flatten(weights)
    return tuple(
        jax.tree.unflatten(structure, layer)
        for layer in zip(*map(jnp.unstack, leaves), strict=True)
    )
