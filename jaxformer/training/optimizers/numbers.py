"""The optimizer's settings that a step reads from its state, so that new values compile nothing."""

import math
from typing import Any, NamedTuple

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
        """Those of a run of `steps`. Clipping or averaging that is off gets 0, and is not read."""
        warmup, start, length, final = Schedule.of(config, steps)
        return cls(
            weight_decay=np.float32(config.weight_decay),
            embedding_rate_scale=np.float32(config.embedding_rate_scale),
            head_rate_scale=np.float32(config.head_rate_scale),
            balance_rate=np.float32(config.balance_rate),
            clip_norm=np.float32(config.clip_norm or 0),
            beta1=np.float32(config.beta1),
            beta2=np.float32(config.beta2),
            eps=np.float32(config.eps),
            momentum=np.float32(config.momentum),
            log_ema=np.float32(math.log(ema) if ema else 0),
            schedule=Schedule(
                np.int32(warmup), np.int32(start), np.int32(length), np.float32(final)
            ),
        )
