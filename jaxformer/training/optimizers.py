"""AdamW and Muon with their schedules. The peak rate is state, so a new rate compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxformer.config import OptimizerConfig


class RateState(NamedTuple):
    """The updates made so far, and the learning rate at the schedule's peak."""

    count: jax.Array  # type: ignore[assignment]
    peak_rate: jax.Array


def schedule(config: OptimizerConfig, steps: int, step: Any) -> Any:
    """The share of the peak rate at `step`, counted from 0, in a run of `steps`."""
    xp: Any = jnp if isinstance(step, jax.Array) else np  # The log asks without a device.
    warmup = steps // 20 if config.warmup_steps is None else config.warmup_steps
    rise = xp.minimum((step + 1) / max(warmup, 1), 1.0)
    if config.schedule == "constant":
        return rise
    if config.schedule == "inverse_sqrt":
        return xp.minimum(rise, xp.sqrt(max(warmup, 1) / (step + 1)))
    start = max(warmup, round(steps * (1 - config.decay_fraction)))
    done = xp.clip((step - start) / max(steps - start, 1), 0.0, 1.0)
    left = 1 - done if config.schedule == "linear" else (1 + xp.cos(xp.pi * done)) / 2
    return rise * (config.final_rate_scale + (1 - config.final_rate_scale) * left)


def build_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """The config's optimizer, for the parameters of one of our models."""
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    if config.name == "muon":
        direction = optax.partition({"muon": _muon(config), "adam": direction}, _muon_or_adam)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(
            config.weight_decay, lambda p: jax.tree.map_with_path(_decays, p)
        ),
        _scale_by_rate(config, steps),
    )


def _in_blocks(path: Any) -> bool:
    return any(entry.key == "blocks" for entry in path)


def _decays(path: Any, leaf: jax.Array) -> bool:
    """Matrices decay. Gains and biases do not, although the axis of layers makes them 2-D."""
    return leaf.ndim - _in_blocks(path) >= 2


def _muon_or_adam(params: Any) -> Any:
    def label(path: Any, leaf: jax.Array) -> str:
        return (
            "muon" if _in_blocks(path) and path[-1].key == "kernel" and leaf.ndim >= 3 else "adam"
        )

    return jax.tree.map_with_path(label, params)


def _muon(config: OptimizerConfig) -> optax.GradientTransformation:
    def matrices(updates: Any) -> Any:
        # Optax would choose by rank, and take the stacked kernels for something else.
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(-2, -1), updates)

    def match_adam(update: jax.Array, _: Any) -> jax.Array:
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side), and Adam's updates about
        # 0.2. Matching them lets one learning rate serve both (Liu et al. 2025).
        return update * 0.2 * max(update.shape[-2:]) ** 0.5

    return optax.chain(
        optax.contrib.scale_by_muon(beta=config.momentum, weight_dimension_numbers=matrices),
        optax.stateless_with_tree_map(match_adam),
    )


def _scale_by_rate(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    def scale(path: Any) -> float:
        if path[0].key == "head":
            return config.head_rate_scale
        return config.embedding_rate_scale if path[-1].key == "table" else 1.0

    def init(params: Any) -> RateState:
        return RateState(jnp.int32(0), jnp.float32(config.learning_rate))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, RateState]:
        rate = state.peak_rate * schedule(config, steps, state.count)
        updates = jax.tree.map_with_path(lambda path, u: -rate * scale(path) * u, updates)
        return updates, RateState(state.count + 1, state.peak_rate)

    return optax.GradientTransformation(init, update)
