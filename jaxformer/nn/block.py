"""The one block from which every variant and every family is built."""

from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer.config import ModelConfig, RuntimeConfig
from jaxformer.config.registry import registered
from jaxformer.nn.attention import CrossAttention, as_mask, attention_class
from jaxformer.nn.axes import constrain, platform
from jaxformer.nn.cache import KeyValues
from jaxformer.nn.dropout import maybe_dropout
from jaxformer.nn.feed_forward import FeedForward
from jaxformer.nn.kernels import block_runtime
from jaxformer.nn.masks import Mask
from jaxformer.nn.norms import normalize
from jaxformer.nn.positions import PositionSignal
from jaxformer.nn.recording import is_recording, record


class Block(nn.Module):
    """Self-attention, then cross-attention if there is a memory, then the feed-forward layer."""

    config: ModelConfig
    runtime: RuntimeConfig = RuntimeConfig()

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        mask: Mask | None = None,
        *,
        positions: PositionSignal | None = None,
        memory: jax.Array | KeyValues | None = None,
        memory_mask: jax.Array | None = None,
        cache: Any = None,
        train: bool = False,
    ) -> Any:
        """[batch, length, width] to the same shape.

        With a cache, returns that, the new cache, and the projected memory or None.
        """
        config = self.config
        runtime = block_runtime(config, self.runtime, plain=cache is not None or is_recording(self))
        chex.assert_shape(x, (None, None, config.width))
        mask = as_mask(mask)
        if mask.window is None:
            mask = mask.replace(window=config.window)  # type: ignore[attr-defined]

        def attention(h: jax.Array) -> tuple[jax.Array, Any]:
            layer = attention_class(config)(config, runtime, name="attention")
            result = layer(h, mask, positions=positions, cache=cache, train=train)
            return (result, None) if cache is None else result

        def cross_attention(h: jax.Array) -> tuple[jax.Array, Any]:
            assert memory is not None
            layer = CrossAttention(config, runtime, name="cross_attention")
            return layer(h, memory, memory_mask, return_memory=True, train=train)

        def ffn(h: jax.Array) -> tuple[jax.Array, Any]:
            layer = (registered("ffn", config.ffn) or FeedForward)(config, name="ffn")
            return layer(h, train=train), None

        record(self, "input", x)
        x, new_cache = self._sublayer("attention", attention, x, train)
        if memory is not None:
            x, memory = self._sublayer("cross_attention", cross_attention, x, train)
        if config.ffn != "none":
            x, _ = self._sublayer("ffn", ffn, x, train)
        record(self, "output", x)
        return x if cache is None else (x, new_cache, memory)

    @nn.nowrap
    def _sublayer(
        self, name: str, layer: Callable[..., tuple[jax.Array, Any]], x: jax.Array, train: bool
    ) -> tuple[jax.Array, Any]:
        """x + layer(norm(x)) in a pre-norm block, and norm(x + layer(x)) in a post-norm one."""
        config = self.config
        pre_norm = config.norm_placement == "pre"
        h = normalize(config, x, f"{name}_norm") if pre_norm else x
        update, state = layer(h.astype(compute_dtype(self.runtime)))
        chex.assert_equal_shape([x, update])
        # The stream keeps its own precision, so small updates are not rounded away.
        update = maybe_dropout(self, update.astype(x.dtype), config.dropout, train)
        record(self, f"{name}_update", update)
        x = constrain(x + update if config.residual else update, "batch", None, None)
        return (x if pre_norm else normalize(config, x, f"{name}_norm")), state


def compute_dtype(runtime: RuntimeConfig) -> Any:
    """The dtype of the matrix products: by default bfloat16 on accelerators, else float32."""
    if runtime.precision == "auto":
        return jnp.float32 if platform() == "cpu" else jnp.bfloat16
    return jnp.dtype(runtime.precision)
