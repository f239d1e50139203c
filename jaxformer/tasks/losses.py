"""Cross-entropy as a (sum, weight) pair, which is divided only once every part is added up."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxformer.models import LanguageModel, Seq2Seq
from jaxformer.nn.axes import platform

# Above this many logits in one row, they are computed a stretch of the sequence at a time.
CHUNK_LOGITS = 2**23


def cross_entropy(
    logits: jax.Array, targets: jax.Array, weights: jax.Array, smoothing: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of the losses in nats, and the sum of the weights.

    logits: [..., classes]. targets, weights: [...]. `smoothing` is the share of each target's
    probability that is spread evenly over all classes.
    """
    chex.assert_shape([targets, weights], logits.shape[:-1])
    logits = logits.astype(jnp.float32)
    # A comparison, where a gather would force a vocabulary that is sharded onto one device.
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * logits.mean(-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - chosen
    return (losses * weights).sum(), weights.astype(jnp.float32).sum()


def token_loss(
    model: LanguageModel | Seq2Seq,
    params: Any,
    hidden: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    smoothing: float = 0.0,
    train: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`cross_entropy` of the model's head on `hidden` [batch, length, width].

    With a large vocabulary, no more than a chunk of the logits exists at a time, in the
    backward pass too. Chunks are computed twice, so a GPU with room to spare trains without.
    """

    def loss(part: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        logits: Any = model.apply({"params": params}, part[0], train=train, method="logits")
        return cross_entropy(logits, part[1], part[2], smoothing)

    batch, length = targets.shape
    vocab = model.config.decoder_vocab_size or model.config.vocab_size
    chunks = min(length, -(-length * vocab // CHUNK_LOGITS))
    if chunks == 1 or (train and _gpu_has_room(batch * length * vocab)):
        return loss((hidden, targets, weights))
    chunks = next((n for n in range(chunks, 2 * chunks) if length % n == 0), chunks)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    parts = (split(hidden), split(targets), split(weights))
    totals, counts = jax.lax.map(jax.checkpoint(loss, prevent_cse=False), parts)
    return totals.sum(), counts.sum()


def _gpu_has_room(logits: int) -> bool:
    """Whether bfloat16 logits and their gradient take at most an eighth of each card's memory."""
    if platform() != "gpu":
        return False
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    limit -= limit % 2**32  # Hosts must decide alike, and their limits may differ a little.
    return 4 * logits / max(jax.sharding.get_abstract_mesh().size, 1) <= limit / 8
