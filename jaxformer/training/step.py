"""One step of training, as a pure function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxformer.errors import InputError
from jaxformer.nn import constrain

LossFunction = Callable[[Any, Any, jax.Array], tuple[jax.Array, jax.Array]]
Step = Callable[["TrainState", Any], tuple["TrainState", dict[str, jax.Array]]]


@struct.dataclass
class TrainState:
    """All that changes during training. A step's random key is a function of `seed` and `step`."""

    step: jax.Array
    seed: jax.Array
    params: Any
    opt_state: Any

    @classmethod
    def create(cls, params: Any, optimizer: optax.GradientTransformation, seed: Any = 0) -> Any:
        """The state before the first step. It copies `params`, since a step consumes its state."""
        params = jax.tree.map(jnp.copy, params)
        return cls(jnp.int32(0), jnp.asarray(seed, jnp.uint32), params, optimizer.init(params))


def make_train_step(
    loss_fn: LossFunction,
    optimizer: optax.GradientTransformation,
    axis_name: str | None = None,
    *,
    micro_batches: int = 1,
) -> Step:
    """Returns `step(state, batch) -> (state, metrics)`, compiled and with its state donated.

    loss_fn(params, batch, key) returns (sum of the losses, their total weight).
    axis_name: for `jax.pmap(step, axis_name)`, which then does the compiling.
    micro_batches: splits the rows of every array in the batch, to the same gradient.
    The metrics are `loss`, `weight`, `gradient_norm` and `skipped`. A step whose loss, gradient
    or update is not finite is skipped: only `state.step` changes.
    """
    step = pure_step(loss_fn, optimizer, axis_name, micro_batches)
    return step if axis_name else jax.jit(step, donate_argnums=0)


def pure_step(
    loss_fn: LossFunction,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
    micro_batches: int,
) -> Step:
    """`make_train_step`, not yet compiled."""

    def step(state: TrainState, batch: Any) -> tuple[TrainState, dict[str, jax.Array]]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        if axis_name:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        sums = _accumulate(loss_fn, state.params, batch, key, micro_batches)
        (total, weight), grads = jax.lax.psum(sums, axis_name) if axis_name else sums
        divisor = jnp.where(weight > 0, weight, 1)
        loss, grads = total / divisor, jax.tree.map(lambda g: (g / divisor).astype(g.dtype), grads)

        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(loss + norm + optax.tree.norm(updates))
        params, opt_state = optax.tree.where(
            finite,
            (optax.apply_updates(state.params, updates), opt_state),
            (state.params, state.opt_state),
        )
        metrics = {"loss": loss, "weight": weight, "gradient_norm": norm, "skipped": ~finite}
        return TrainState(state.step + 1, state.seed, params, opt_state), metrics

    return step


def _accumulate(loss_fn: LossFunction, params: Any, batch: Any, key: jax.Array, parts: int) -> Any:
    """((summed loss, weight), gradient of the summed loss), over the whole batch."""

    def checked(params: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        pair = loss_fn(params, batch, key)
        if not isinstance(pair, tuple) or [jnp.shape(x) for x in pair] != [(), ()]:
            raise InputError(
                "loss_fn must return two scalars: the sum of the losses, and their total weight, "
                "such as the number of real tokens. The step divides them."
            )
        return jnp.asarray(pair[0], jnp.float32), jnp.asarray(pair[1], jnp.float32)

    gradient = jax.value_and_grad(checked, has_aux=True)
    if parts == 1:
        return gradient(params, batch, key)

    def split(x: jax.Array) -> jax.Array:
        if x.ndim == 0 or x.shape[0] % parts:
            raise InputError(f"{parts} micro-batches do not divide the rows of an array {x.shape}.")
        # Every nth row, so that each device keeps the rows it already has.
        x = x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)
        return constrain(x, None, "batch", *[None] * (x.ndim - 2))

    def add(sums: Any, part: Any) -> tuple[Any, None]:
        return optax.tree.add(sums, gradient(params, *part)), None

    zeros = ((jnp.float32(0), jnp.float32(0)), optax.tree.zeros_like(params))
    return jax.lax.scan(add, zeros, (jax.tree.map(split, batch), jax.random.split(key, parts)))[0]
