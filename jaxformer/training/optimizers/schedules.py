"""How the learning rate changes during a run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.config import OptimizerConfig


class Schedule(NamedTuple):
    """The warm-up and the decay's start and length, in steps, and the final share of the peak."""

    warmup: Any
    start: Any
    length: Any
    final: Any

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int) -> "Schedule":
        """That of a run of `steps`."""
        warmup, start = max(warmup_steps(config, steps), 1), decay_start(config, steps)
        return cls(warmup, start, max(steps - start, 1), config.final_rate_scale)

    def share(self, kind: str, step: Any) -> Any:
        """The share of the peak rate at `step`, counted from 0."""
        xp: Any = jnp if isinstance(step, jax.Array) else np  # The log asks without a device.
        rise = xp.minimum((step + 1) / self.warmup, 1.0)
        if kind == "constant":
            return rise
        if kind == "inverse_sqrt":
            return xp.minimum(rise, xp.sqrt(self.warmup / (step + 1)))
        done = xp.clip((step - self.start) / self.length, 0.0, 1.0)
        left = 1 - done if kind == "linear" else (1 + xp.cos(xp.pi * done)) / 2
        # Exactly 1 before the decay, whatever the rounding, so that runs can share those steps.
        return rise * xp.where(step > self.start, self.final + (1 - self.final) * left, 1.0)


def schedule(config: OptimizerConfig, steps: int, step: Any) -> Any:
    """The share of the peak rate at `step`, counted from 0, in a run of `steps`."""
    return Schedule.of(config, steps).share(config.schedule, step)


def warmup_steps(config: OptimizerConfig, steps: int) -> int:
    """The length of the warm-up."""
    return steps // 20 if config.warmup_steps is None else config.warmup_steps


def decay_start(config: OptimizerConfig, steps: int) -> int:
    """For how many steps the schedule is the same as a constant one."""
    flat = {"constant": 1.0, "inverse_sqrt": 0.0}.get(config.schedule, 1 - config.decay_fraction)
    return max(warmup_steps(config, steps), round(steps * flat))
