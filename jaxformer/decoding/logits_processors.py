"""What sampling and beam search both obey: which ids may come next, and when a row ends."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxformer.decoding.arguments import id_array, is_traced, setting

# Fills a history where there is no token: the prompt's padding, and what is yet to come.
EMPTY = -1


@struct.dataclass
class LogitsProcessors:
    """Arrays, all of them, so that changing one does not compile again.

    stop_ids: [count]. banned: [vocab], True at ids that are never produced.
    """

    stop_ids: jax.Array
    banned: jax.Array
    repetition_penalty: jax.Array
    min_new_tokens: jax.Array
    no_repeat_ngram: jax.Array

    def stops(self, ids: jax.Array) -> jax.Array:
        """True where an id ends its row."""
        return (ids[..., None] == self.stop_ids).any(-1)

    def apply(
        self, logits: jax.Array, history: jax.Array, end: jax.Array, made: jax.Array
    ) -> jax.Array:
        """Logits [rows, vocab] with repeats penalised, and -inf at ids that may not come next.

        history: [rows, slots], filled up to `end`. made: how many new tokens the rows have.
        """
        chex.assert_shape(logits, (history.shape[0], self.banned.shape[0]))
        logits = jax.lax.cond(
            (self.repetition_penalty != 1) | (self.no_repeat_ngram > 0),
            lambda: self._discourage_repeats(logits, history, end),
            lambda: logits,
        )
        too_soon = jnp.reshape(made < self.min_new_tokens, (-1, 1))
        barred = self.banned | (too_soon & self.stops(jnp.arange(logits.shape[1])))
        return jnp.where(barred, -jnp.inf, logits)

    def _discourage_repeats(
        self, logits: jax.Array, history: jax.Array, end: jax.Array
    ) -> jax.Array:
        slots = jnp.arange(history.shape[1])

        def also_matches(back: jax.Array, repeats: jax.Array) -> jax.Array:
            before = history[:, jnp.maximum(slots - back, 0)]
            same = before == history[:, jnp.maximum(end - back, 0), None]
            return repeats & same & (slots >= back) & (before != EMPTY)

        # A token would repeat an n-gram if the n - 1 before it equal the latest n - 1.
        size = jnp.minimum(self.no_repeat_ngram, history.shape[1] + 1)
        repeats = jax.lax.fori_loop(1, size, also_matches, (history != EMPTY) & (size > 0))
        rows = jnp.arange(history.shape[0])[:, None]
        seen = logits[rows, jnp.maximum(history, 0)]
        seen = jnp.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        ids = jnp.where(history == EMPTY, logits.shape[1], history)
        logits = logits.at[rows, ids].set(seen, mode="drop")
        return logits.at[rows, ids].min(jnp.where(repeats, -jnp.inf, jnp.inf), mode="drop")


def make_processors(
    vocab_size: int,
    *,
    stop_ids: Any = (),
    banned_ids: Any = (),
    repetition_penalty: Any = 1.0,
    min_new_tokens: Any = 0,
    no_repeat_ngram: Any = 0,
) -> LogitsProcessors:
    """Checked rules for a model that produces `vocab_size` ids."""
    banned = id_array("banned_ids", banned_ids, vocab_size)
    isin: Any = jnp.isin if is_traced(banned) else np.isin
    whole = (np.int32, lambda n: n >= 0, "a whole number, 0 or more")
    return LogitsProcessors(
        id_array("stop_ids", stop_ids, vocab_size).ravel(),
        isin(np.arange(vocab_size), banned),
        setting("repetition_penalty", repetition_penalty, np.float32, lambda x: x > 0, "above 0"),
        setting("min_new_tokens", min_new_tokens, *whole),
        setting("no_repeat_ngram", no_repeat_ngram, *whole),
    )
