"""The optimizer's settings that a step reads from its state, so that new values compile nothing."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxformer.config import OptimizerConfig
from jaxformer.training.optimizers.schedules import Schedule


class Numbers(NamedTuple):
    """Scalars, most of them named as in `OptimizerConfig`. No checkpoint holds them."""

    weight_decay: Any
    embedding_rate_scale: Any
    head_rate_scale: Any
    balance_rate: Any
    clip_norm: Any
    beta1: Any
    beta2: Any
    eps: Any
    momentum: Any
    log_ema: Any
    schedule: Schedule

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int, ema: float | None = None) -> "Numbers":
        """Those of a run of `steps`. What is turned off is 0, and is left out of the program."""
        own = [getattr(config, name) or 0 for name in cls._fields[:-2]]
        schedule = Schedule.of(config, steps)
        whole = jax.tree.map(np.int32, schedule)._replace(final=np.float32(schedule.final))
        return cls._make([*np.array([*own, math.log(ema or 1)], np.float32), whole])
