"""How a model learns where its tokens are: through the embedding, a rotation, or a bias."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxformer.config import ModelConfig
from jaxformer.config.registry import built_in, lookup, registered
from jaxformer.errors import InputError
from jaxformer.nn.roles import Normal, initializer
from jaxformer.nn.weights import parameter


@struct.dataclass
class PositionSignal:
    """What attention is told about positions. It is computed once and shared by every layer.

    index: [batch or 1, length], each token's position.
    rotation: cosines and sines [batch or 1, 1, length, pairs], for queries and keys.
    bias: [batch or 1, heads, query, key], added to the scores.
    """

    index: jax.Array
    rotation: tuple[jax.Array, jax.Array] | None = None
    bias: jax.Array | None = None

    def rotate(self, x: jax.Array) -> jax.Array:
        """Turns feature i with feature i + pairs, in `x` [batch, heads, length, head_dim]."""
        if self.rotation is None:
            return x
        cos, sin = self.rotation
        a, b, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)


@built_in("position", "none")
class Position(nn.Module):
    """No position signal, and the base of every scheme. Override any of the three hooks."""

    config: ModelConfig
    causal: bool = True

    def embed(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Changes the embeddings [batch, length, width]; `positions` is [batch or 1, length]."""
        return x

    def angles(self, positions: jax.Array) -> jax.Array | None:
        """Float32 [batch or 1, length, pairs] by which to rotate queries and keys."""
        return None

    def bias(self, queries: jax.Array, keys: jax.Array) -> jax.Array | None:
        """[batch or 1, heads, query, key] to add to the scores, from the two sets of positions."""
        return None

    def signal(self, queries: jax.Array, keys: jax.Array) -> PositionSignal:
        """The rotation and the bias, for positions [batch or 1, query] and [batch or 1, key]."""
        chex.assert_rank([queries, keys], 2)
        angles = self.angles(queries)
        rotation = None if angles is None else (jnp.cos(angles)[:, None], jnp.sin(angles)[:, None])
        return PositionSignal(queries, rotation, self.bias(queries, keys))


@built_in("position", "learned")
class LearnedPosition(Position):
    """Adds a trained vector for each position below `max_len`."""

    @nn.compact
    def embed(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        config = self.config
        if not isinstance(positions, jax.core.Tracer):
            check_length(config, int(np.max(np.asarray(positions))) + 1)
        init, shape = initializer(config, "table"), (config.max_len, config.width)
        table = jnp.asarray(parameter(self, "table", init, shape, (None, "embed"), role="table"))
        return x + table.at[positions].get(
            mode="fill", fill_value=jnp.nan, wrap_negative_indices=False
        )


@built_in("position", "sinusoidal")
class SinusoidalPosition(Position):
    """Adds the fixed sines and cosines of the 2017 design."""

    def embed(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        width = self.config.width
        angles = _angles(positions, _frequencies(width, 10_000.0))
        waves = [jnp.sin(angles), jnp.cos(angles)]
        if self.config.sinusoid_layout == "halves":
            return x + jnp.concatenate(waves, -1)[..., :width]
        return x + jnp.stack(waves, -1).reshape(*positions.shape, -1)[..., :width]


@built_in("position", "rope")
class RotaryPosition(Position):
    """RoPE: rotates queries and keys, so that their product depends only on their distance."""

    def angles(self, positions: jax.Array) -> jax.Array:
        rates = _frequencies(self.config.resolved_head_dim, self.config.rope_base)
        scaling = self.config.rope_scaling
        if scaling is not None:
            kept = np.zeros_like(rates)
            if scaling.kind == "llama3":
                # Waves that turn often within the original context keep their frequency.
                turns = scaling.original_max_len * rates / (2 * np.pi)
                limits = [scaling.low_frequency_factor, scaling.high_frequency_factor]
                kept = np.interp(turns, limits, [0, 1])
            rates = rates * (kept + (1 - kept) / scaling.factor)
        return _angles(positions, rates)


@built_in("position", "alibi")
class AlibiPosition(Position):
    """ALiBi: lowers each score in proportion to the distance, at a fixed slope for each head."""

    def bias(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        heads = self.config.heads
        # A geometric series for a power of two; further heads fall between its terms.
        whole = 2 ** int(math.log2(heads))
        steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
        slopes = (2 ** (-8 * steps / whole)).astype(np.float32)
        return -slopes[:, None, None] * jnp.abs(_distances(queries, keys))[:, None]


@built_in("position", "relative")
class RelativePosition(Position):
    """T5's scheme: a trained bias for each head and bucket of distances."""

    @nn.compact
    def bias(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        config = self.config
        shape = (config.relative_buckets, config.heads)
        table = parameter(
            self, "table", Normal(config.width**-0.5), shape, (None, "heads"), role="table"
        )
        ahead = _distances(queries, keys)
        if self.causal:
            bucket = self._bucket(jnp.maximum(-ahead, 0), config.relative_buckets)
        else:
            each_way = config.relative_buckets // 2
            bucket = self._bucket(jnp.abs(ahead), each_way) + each_way * (ahead > 0)
        return jnp.moveaxis(jnp.asarray(table)[bucket], -1, 1)

    def _bucket(self, distance: jax.Array, buckets: int) -> jax.Array:
        """Half of the buckets hold one distance each; the rest widen logarithmically."""
        exact, far = buckets // 2, self.config.relative_max_distance
        # A table made on the host, since a device's logarithm may round across a bucket's edge.
        beyond = np.log(np.arange(exact, far + 1) / exact) / np.log(far / exact) * (buckets - exact)
        wide = np.minimum(exact + (beyond + 1e-9).astype(np.int32), buckets - 1)
        return jnp.asarray(np.concatenate([np.arange(exact), wide]))[jnp.minimum(distance, far)]


def position_module(config: ModelConfig, causal: bool, name: str = "position") -> Position:
    """The config's scheme, as a sub-module of the calling module."""
    return lookup("position", config.position)(config, causal, name=name)


def signal_settings(config: ModelConfig) -> tuple[object, ...]:
    """What a `PositionSignal` depends on. Layers that agree in these share one."""
    own = [v for name, v in vars(config).items() if name.startswith(("rope_", "relative_"))]
    if registered("position", config.position):
        own += [config.heads, config.resolved_head_dim, config.options]
    elif config.position in ("alibi", "relative"):
        own += [config.heads]
    elif config.position == "rope":
        own += [config.resolved_head_dim, config.attention]
    return config.position, *own


def count_positions(
    length: int, mask: jax.Array | None, segment_ids: jax.Array | None
) -> jax.Array:
    """[batch or 1, length]: the real tokens before each one, in its own segment."""
    if mask is None and segment_ids is None:
        return jnp.arange(length)[None]
    real = jnp.ones_like(segment_ids, int) if mask is None else mask.astype(int)  # type: ignore[arg-type]
    before = jnp.cumsum(real, axis=1) - real
    if segment_ids is None:
        return before
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return before - jax.lax.cummax(jnp.where(starts, before, 0), axis=1)


def check_length(config: ModelConfig, length: int) -> None:
    """Raises if learned positions do not reach that far. The other schemes have no limit."""
    if config.position == "learned" and length > config.max_len:
        raise InputError(
            f"The sequence has {length} tokens, but the model learned only {config.max_len} "
            "positions. Shorten it, raise model.max_len, or choose another model.position."
        )


def _frequencies(features: int, base: float) -> np.ndarray:
    return base ** -(np.arange(0, features, 2) / features)


def _angles(positions: jax.Array, frequencies: np.ndarray) -> jax.Array:
    # Always float32: bfloat16 cannot tell position 4,095 from 4,088.
    return jnp.asarray(positions, jnp.float32)[..., None] * frequencies.astype(np.float32)


def _distances(queries: jax.Array, keys: jax.Array) -> jax.Array:
    return keys[:, None, :] - queries[:, :, None]
