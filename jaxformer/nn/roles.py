"""The role of a weight decides its initialisation, learning rate, weight decay and optimizer."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError, suggest


@dataclasses.dataclass(frozen=True)
class Normal:
    """A normal initialiser that says its standard deviation, and draws nothing when that is 0."""

    std: float

    def __call__(self, key: jax.Array, shape: Any, dtype: Any = "float32") -> jax.Array:
        draw = nn.initializers.normal(self.std) if self.std else nn.initializers.zeros
        return draw(key, shape, dtype)


def _table(config: ModelConfig, inputs: int) -> Normal:
    # 1, unless the table is scaled up or also gives the logits.
    small = config.tie_embeddings or config.scale_embeddings
    return Normal(
        config.init_std or ((config.base_width or config.width) ** -0.5 if small else 1.0)
    )


def _plain(config: ModelConfig, inputs: float) -> Normal:
    return Normal(config.init_std or (3 * inputs) ** -0.5)  # The latter is PyTorch's.


def _hidden(config: ModelConfig, inputs: int) -> Normal:
    # The default already falls with the width as muP asks.
    return Normal(_plain(config, inputs).std / (config.width_ratio**0.5 if config.init_std else 1))


def _output(config: ModelConfig, inputs: int) -> Normal:
    depth = math.sqrt(2 * (config.base_layers or config.layers)) if config.init_std else 1
    return Normal(0.0 if config.zero_init else _hidden(config, inputs).std / depth)


def _head(config: ModelConfig, inputs: int) -> Normal:
    return Normal(0.0) if config.zero_init else _plain(config, inputs / config.width_ratio)


class Role(NamedTuple):
    """init: from the config and the number of inputs to an initialiser.

    rate_scale: the setting of `optimizer` that multiplies its learning rate.
    decays: whether weight decay applies to it, if it is a matrix.
    muon: whether Muon trains it, if it is a matrix in a block. AdamW trains the rest.
    wide: whether it sums over inputs that grow with the width, so that muP slows it.
    by_sign: whether it moves by `optimizer.balance_rate` against its gradient, and by nothing else.
    """

    init: Callable[[ModelConfig, int], Any]
    rate_scale: str | None = None
    decays: bool = False
    muon: bool = False
    wide: bool = False
    by_sign: bool = False


ROLES = {
    "table": Role(_table, "embedding_rate_scale", decays=True),
    "hidden": Role(_hidden, decays=True, muon=True, wide=True),
    "output": Role(_output, decays=True, muon=True, wide=True),  # It writes to the residual stream.
    "head": Role(_head, "head_rate_scale", decays=True),
    "head_bias": Role(lambda *_: nn.initializers.zeros, "head_rate_scale"),
    "router": Role(_hidden, decays=True, wide=True),
    "balance": Role(lambda *_: nn.initializers.zeros, by_sign=True),  # It evens experts' loads.
    "gain": Role(lambda *_: nn.initializers.ones),
    "bias": Role(lambda *_: nn.initializers.zeros),
    "other": Role(_plain, decays=True),
}


def check_role(role: str) -> None:
    """Raises unless there is such a role."""
    if role not in ROLES:
        raise InputError(f"A weight cannot have the role {role!r}. {suggest(str(role), ROLES)}")


def initializer(config: ModelConfig, role: str, inputs: int | None = None) -> Any:
    """How the config initialises a weight of that role, which has `inputs` (by default `width`)."""
    check_role(role)
    return ROLES[role].init(config, inputs or config.width)
