"""A stack of blocks, with the positions before it and the norm after it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig, RuntimeConfig
from jaxformer.config.layers import layer_configs, layer_groups, layer_kinds, plugins_of
from jaxformer.config.registry import lookup
from jaxformer.errors import InputError
from jaxformer.nn import recording
from jaxformer.nn.axes import constrain
from jaxformer.nn.cache import Cache, LayerState
from jaxformer.nn.depth import Repeat, find_repeat, run_layers, unstack
from jaxformer.nn.dropout import maybe_dropout
from jaxformer.nn.layer import Layer, running
from jaxformer.nn.masks import Mask, check_dense, check_per_token
from jaxformer.nn.norms import normalize
from jaxformer.nn.positions import check_length, count_positions, position_module, signal_settings
from jaxformer.nn.recording import COLLECTION, SOWN, is_recording, record
from jaxformer.nn.runtime import at_runtime_precision, resolve
from jaxformer.nn.weights import stack_labels, unbox

# For a layer's config and index: the block's keywords, and the `Layer` that it runs in.
_Inputs = Callable[[ModelConfig, jax.Array], tuple[dict[str, Any], Layer]]


class Stack(nn.Module):
    """An encoder, or with `causal` a decoder.

    The blocks' weights are stacked on a leading axis of layers, whether the layers are scanned
    or unrolled, so one checkpoint serves both.
    """

    config: ModelConfig
    runtime: RuntimeConfig = RuntimeConfig()
    causal: bool = False

    @nn.compact
    @at_runtime_precision
    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array | None = None,
        *,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        attention_mask: jax.Array | None = None,
        memory: jax.Array | None = None,
        memory_mask: jax.Array | None = None,
        cache: Cache | None = None,
        train: bool = False,
    ) -> Any:
        """Embeddings [batch, length, width] to hidden states; with a cache, also the new cache.

        mask, positions, segment_ids: [batch, length]. The hidden state is 0 at padding.
        attention_mask: [batch or 1, length, length], in place of the causal mask.
        memory: [batch, source, width] for cross-attention, with memory_mask [batch, source].
        """
        config = self.config
        chex.assert_shape(x, (None, None, config.width))
        self._check(x, mask, positions, segment_ids, cache)
        check_dense(attention_mask, x.shape[0], x.shape[1], x.shape[1])
        mask = None if mask is None else jnp.asarray(mask, bool)
        if positions is None:
            positions = count_positions(x.shape[1], mask, segment_ids)
            if cache is not None:
                positions += cache.valid.sum(axis=1, keepdims=True)
            if mask is not None:
                positions = jnp.where(mask, positions, 0)

        causal = self.causal and attention_mask is None
        if cache is None:
            rule = Mask(causal, None, mask, segment_ids, allowed=attention_mask)
            key_positions = positions
        else:
            slot = cache.index
            cache = cache.claim(jnp.ones(x.shape[:2], bool) if mask is None else mask, positions)
            key_positions = cache.positions
            if attention_mask is not None:  # It covers the new tokens, which see all earlier ones.
                slots = jnp.ones((*attention_mask.shape[:2], cache.capacity), bool)
                attention_mask = jax.lax.dynamic_update_slice_in_dim(slots, attention_mask, slot, 2)
            rule = Mask(causal, None, cache.valid, None, slot, key_positions, attention_mask)

        position = position_module(config, self.causal)
        x = position.embed(x.astype(jnp.float32), positions)
        if config.embedding_norm:
            x = normalize(config, x, "embedding_norm")
        x = constrain(maybe_dropout(self, x, config.dropout, train), "batch", None, None)
        x = record(self, "embedding", x)
        signals = self._signals(position, positions, key_positions)
        runtime = resolve(self.runtime)

        def inputs(own: ModelConfig, index: jax.Array) -> tuple[dict[str, Any], Layer]:
            keywords = {
                "mask": rule.replace(window=own.window),  # type: ignore[attr-defined]
                "positions": signals[signal_settings(own)],
                "memory": memory,
                "memory_mask": memory_mask,
            }
            return keywords, Layer(runtime, index, mask, segment_ids)

        weights = self._block_weights(x, inputs, cache)
        if cache is None:
            x = self._run(weights, x, inputs, train)
        else:
            if cache.memory is None:
                cache = cache.replace(memory_mask=memory_mask)  # type: ignore[attr-defined]
            x, cache = self._run_cached(weights, x, inputs, cache)

        if config.has_final_norm:
            x = normalize(config, x, "final_norm")
        if mask is not None:
            x = jnp.where(mask[..., None], x, 0)
        x = record(self, "output", x)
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
    def _signals(self, position: Any, queries: jax.Array, keys: jax.Array) -> dict[Any, Any]:
        """The position signal of each kind of layer, computed once for all that share it."""
        modules = {signal_settings(self.config): position}
        signals = {}
        for kind in layer_kinds(self.config):
            settings = signal_settings(kind)
            if settings not in modules:
                modules[settings] = position_module(kind, self.causal, f"position_{len(modules)}")
            if settings not in signals:
                signals[settings] = modules[settings].signal(queries, keys)
        return signals

    @nn.nowrap
    def _block_weights(self, x: jax.Array, inputs: _Inputs, cache: Cache | None) -> dict[str, Any]:
        """Each group's stacked weights. A layer's draw depends on its index, not on its group."""
        groups = layer_groups(self.config)

        def init_layer(config: ModelConfig, state: Any, key: jax.Array, index: jax.Array) -> Any:
            keywords, layer = inputs(config, index)
            with running(layer):
                variables = _block(config, layer).init(
                    key, x, **keywords, cache=_open(state, layer)
                )
            if len(held := sorted(set(variables) - set(SOWN))) > 1:
                raise InputError(
                    f"A block may hold only parameters, but this one has {held}. "
                    "Keep a variant's other state in its cache."
                )
            return variables["params"]

        if not self.has_variable("params", "blocks") and self.is_mutable_collection("params"):
            keys = jax.random.split(self.make_rng("params"), self.config.layers)
            for name, config, layers in groups:
                state = None if cache is None else cache.layers[layers[0]]
                init = jax.jit(jax.vmap(functools.partial(init_layer, config, state)))
                index = jnp.asarray(layers, jnp.int32)
                self.put_variable("params", name, stack_labels(init(keys[index], index)))
        for group in groups:
            if not self.has_variable("params", group.name):
                raise InputError(
                    f"The variables have no {self.name or 'stack'}/{group.name}, which holds layer "
                    f"{group.layers[0]}. Use variables that were made for this config."
                )
        return {group.name: unbox(self.get_variable("params", group.name)) for group in groups}

    @nn.nowrap
    def _run(
        self, weights: dict[str, Any], x: jax.Array, inputs: _Inputs, train: bool
    ) -> jax.Array:
        config, runtime = self.config, resolve(self.runtime)
        wanted = [COLLECTION] if is_recording(self) else []
        wanted += [c for c in SOWN if self.is_mutable_collection(c) and not self.is_initializing()]
        random = train and self.has_rng("dropout")
        keys = jax.random.split(self.make_rng("dropout"), config.layers) if random else None

        def call(own: ModelConfig, carry: Any, params: Any, index: jax.Array, key: Any) -> Any:
            keywords, layer = inputs(own, index)
            layer.sent.update(carry[1])
            rngs = {} if key is None else {"dropout": key}
            with running(layer):
                x, seen = _block(own, layer).apply(
                    {"params": params}, carry[0], **keywords, train=train, rngs=rngs, mutable=wanted
                )
            return (x, layer.sent), seen

        def recorded_call(
            layers: range, carry: Any, params: Any, index: jax.Array, key: Any
        ) -> Any:
            """Records the stream on both sides, so that a user's block need not."""
            with recording.at_layers(self.path, layers, index):
                before = recording.edited_at(("input",), carry[0])
                (x, sent), seen = call(configs[layers[0]], (before, carry[1]), params, index, key)
                x = recording.edited_at(("output",), x)
            own = {**seen.get(COLLECTION, {}), "input": before, "output": x}
            return (x, sent), {**seen, COLLECTION: recording.only_wanted(self.path, own)}

        def widen(period: Callable[[Any], Any], carry: Any) -> Any:
            if not plugins_of(config):  # No built-in part sends, so spare it a second trace.
                return carry
            unsent = jax.tree.map(jnp.zeros_like, jax.eval_shape(period, carry)[1])
            return carry[0], unsent | carry[1]

        configs = layer_configs(config)
        scan = runtime.scans(config.layers) and isinstance(weights["blocks"], Mapping)
        repeat = find_repeat(configs) if scan else Repeat()
        function: Any = recorded_call if COLLECTION in wanted else call
        if runtime.remat:
            prevent_cse = repeat.times < config.layers
            function = jax.checkpoint(function, prevent_cse=prevent_cse, static_argnums=0)

        def layer(layers: range, *arguments: Any) -> Any:
            # Layers of one config share a checkpointed trace, unless an edit may tell them apart.
            return function(layers if COLLECTION in wanted else configs[layers[0]], *arguments)

        recording.announce(self, config)
        groups = layer_groups(config)
        (x, _), seen = run_layers(layer, (x, {}), configs, groups, weights, keys, repeat, widen)
        for name, collections in seen.items():
            for collection, values in collections.items():
                self.put_variable(collection, name, values)
        return x

    @nn.nowrap
    def _run_cached(
        self, weights: dict[str, Any], x: jax.Array, inputs: _Inputs, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """Always unrolled: a scan would copy each layer's weights and cache at every token."""
        params = {
            index: own
            for group in layer_groups(self.config)
            for index, own in zip(group.layers, unstack(weights[group.name]), strict=True)
        }
        sent: dict[str, Any] = {}

        def call(config: ModelConfig, index: Any, own: Any, x: Any, state: Any, memory: Any) -> Any:
            keywords, layer = inputs(config, index)
            if memory is not None:
                keywords |= {"memory": memory, "memory_mask": cache.memory_mask}
            layer.sent, state = sent, _open(state, layer)
            with running(layer):
                out: Any = _block(config, layer).apply({"params": own}, x, **keywords, cache=state)
            x, state, memory = out
            return x, LayerState(state, layer.state) if layer.state else state, memory

        # Layers of one config then share a trace. A plug-in may send values from one to the next.
        shared = isinstance(x, jax.core.Tracer) and not plugins_of(self.config)
        layer: Any = jax.jit(call, static_argnums=0) if shared else call
        states, memories = [], []
        for i, config in enumerate(layer_configs(self.config)):
            memory = None if cache.memory is None else cache.memory[i]
            x, state, memory = layer(config, jnp.int32(i), params[i], x, cache.layers[i], memory)
            states.append(state)
            memories.append(memory)
        # Under jit an overflow cannot raise, and JAX would overwrite the last slots in silence.
        x = jnp.where(cache.index > cache.capacity, jnp.nan, x)
        return x, cache.replace(  # type: ignore[attr-defined]
            layers=tuple(states),
            memory=None if memories[0] is None else tuple(memories),
        )


def _block(config: ModelConfig, layer: Layer) -> Any:
    return lookup("block", config.block)(config, layer.runtime, parent=None)


def _open(state: Any, layer: Layer) -> Any:
    """The attention's part of a layer's cache. The rest goes into `layer.state`."""
    if not isinstance(state, LayerState):
        return state
    layer.state.update(state.own)
    return state.attention
