"""A function under test, and the one judgement that every comparison needs: real, or rounding?"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.analysis.checks.float64 import in_float64
from jaxformer.errors import InputError

# (tokens, mask) to outputs, all on the host.
Run = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Makes its calls through the `Run` that it is given; returns the largest change and its place.
Experiment = Callable[[Run], tuple[float, str]]


@dataclasses.dataclass(frozen=True)
class Change:
    """`size` is a share of the outputs' spread. `real` is None if rounding might explain it."""

    real: bool | None
    size: float
    where: str


class Probe:
    """Calls `fn` on batches of one shape, so that it compiles once.

    With equal shapes, the same arithmetic gives the same bits. Most correct functions therefore
    show no change at all, and any change in them is worth a closer look.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        vocab_size: int,
        rows: int,
        length: int,
        compiled: bool = False,
    ) -> None:
        self.fn, self.vocab_size, self.rows, self.length = fn, vocab_size, rows, length
        self.tokens = np.random.default_rng(0).integers(vocab_size, size=(rows, length), dtype="i4")
        self.everything = np.ones((rows, length), bool)
        self._compiled = fn if compiled or hasattr(fn, "lower") else None
        self._widened: dict[tuple[int, ...], Run] = {}
        first = fn(jnp.asarray(self.tokens), jnp.asarray(self.everything))
        self._check_output(first)
        self.pooled = len(first.shape) == 2
        self._dtype = first.dtype
        self.first = _to_host(first)
        self.peak = float(np.abs(self.first[np.isfinite(self.first)]).max(initial=0))

    def run(self, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """[batch, length, features], where a pooled output has length 1."""
        return _to_host((self._compiled or self.fn)(jnp.asarray(tokens), jnp.asarray(mask)))

    def compile(self) -> None:
        """Speeds up later calls, if `fn` can be traced. This would freeze any noise in it."""
        if self._compiled or self._traced is None:
            return
        traced = self._traced
        # The weights go in as arguments, since XLA would fold them into the program.
        fast = jax.jit(lambda *inputs: jax.core.eval_jaxpr(traced.jaxpr, *inputs)[0])
        self._compiled = lambda tokens, mask: (
            fast(traced.consts, tokens, mask)
            if tokens.shape == self.tokens.shape
            else self.fn(tokens, mask)
        )

    def lacks_features(self) -> bool:
        """Whether what looks like a pooled output is in truth one number for each token."""
        if self.first.shape[-1] != self.length:
            return False
        try:
            return self.run(self.tokens[:, 1:], self.everything[:, 1:]).shape[-1] != self.length
        except Exception:  # It takes only one length.
            return False

    def other_tokens(self, where: np.ndarray, seed: int = 0) -> np.ndarray:
        """`self.tokens`, with a different token at each place where `where` is True."""
        shift = np.random.default_rng([1, seed]).integers(1, self.vocab_size, self.tokens.shape)
        return ((self.tokens + shift * where) % self.vocab_size).astype(np.int32)

    @functools.cached_property
    def spread(self) -> float:
        """How far an output typically moves when all the tokens change."""
        inputs = (self.tokens, self.other_tokens(self.everything))
        moved = distance(*(self.run(tokens, self.everything) for tokens in inputs))
        return float(np.sqrt(np.mean(np.square(moved, dtype=np.float64))))

    def measure(self, experiment: Experiment, ignore: float = 0.0) -> Change:
        """Runs the experiment, and again in float64 if its result might be rounding.

        A change of at most `ignore` times the largest output counts as none.
        """
        size, where = experiment(self.run)
        real: bool | None
        if size <= ignore * self.peak:
            real = False
        elif size > 0.25 * self.peak or (size > 1e-3 * self.peak and not self._has_16_bits):
            real = True
        else:
            try:
                size, where = experiment(self._run_in_float64)
                real = size > max(1e-7 * self.spread, 1e-12 * self.peak)
            except Exception:  # NumPy code, or a primitive that has no float64 form.
                real = None if self._has_16_bits else size > 2e-6 * self.peak
        return Change(real, size / (self.spread or 1), where)

    def flips_coins(self) -> bool:
        """Whether the outputs depend on a mask from `jax.random.bernoulli`, whatever its key."""
        if "bernoulli" not in str(self._traced):
            return False
        inputs = self.tokens, self.everything
        try:
            redrawn = _to_host(in_float64(self._traced, redraw=True)(*inputs))
            return bool(distance(self._run_in_float64(*inputs), redrawn).max() > 1e-7 * self.spread)
        except Exception:  # A primitive that has no float64 form.
            return False

    def _run_in_float64(self, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if tokens.shape not in self._widened:
            self._widened[tokens.shape] = in_float64(jax.make_jaxpr(self.fn)(tokens, mask))
        return _to_host(self._widened[tokens.shape](tokens, mask))

    @functools.cached_property
    def _traced(self) -> Any:
        try:
            return jax.make_jaxpr(self.fn)(self.tokens, self.everything)
        except Exception:  # It ran on arrays, so it is valid code that cannot be traced.
            return None

    @functools.cached_property
    def _has_16_bits(self) -> bool:
        return self._dtype.itemsize < 4 or bool(re.search(r"f(16|8_\w+)\[", str(self._traced)))

    def _check_output(self, output: Any) -> None:
        wanted = (
            f"It must return one array of floats, [batch, length, features] = [{self.rows}, "
            f"{self.length}, ...], or [batch, features] if it is pooled."
        )
        if not isinstance(output, jax.Array | np.ndarray):
            raise InputError(f"The function returned a {type(output).__name__}. {wanted}")
        leading = output.shape[:-1]
        if leading not in (self.tokens.shape, (self.rows,)) or not output.size:
            raise InputError(f"The function returned the shape {output.shape}. {wanted}")
        if not jnp.issubdtype(output.dtype, jnp.floating):
            raise InputError(f"The function returned {output.dtype}. {wanted}")


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, or 0 where either is not finite: that is the business of the `finite` check."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(np.abs(a - b), copy=False, posinf=0)


def largest(a: np.ndarray, b: np.ndarray, among: np.ndarray) -> tuple[float, int, int]:
    """The largest change between two outputs where `among` [batch, length] is True, with its row
    and position. A pooled output counts if any of its row does.
    """
    changes = distance(a, b).max(-1) * (among.any(1, keepdims=True) if a.shape[1] == 1 else among)
    row, position = np.unravel_index(changes.argmax(), changes.shape)
    return float(changes[row, position]), int(row), int(position)


def _to_host(output: Any) -> np.ndarray:
    # A copy, since NumPy code may write its next result into the same buffer.
    array = np.array(output, np.float64 if output.dtype == np.float64 else np.float32)
    return array[:, None] if array.ndim == 2 else array
