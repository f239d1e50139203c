"""A run's whole optimizer: clipping, the schedule, each weight's rule, and the moving average."""

import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxformer.config import ModelConfig, OptimizerConfig
from jaxformer.config.registry import registered
from jaxformer.errors import InputError
from jaxformer.training.optimizers.groups import BY_SIGN, param_groups, rule_names
from jaxformer.training.optimizers.numbers import Numbers
from jaxformer.training.optimizers.rules import Rule, takes

logger = logging.getLogger(__name__)


class OptimizerState(NamedTuple):
    """The peak learning rate and the other numbers are state, so that new ones compile nothing.

    count: the updates made so far. rules: each optimizer's own state, by its name.
    average: the weights to score and save, or None if those are the ones that train.
    """

    count: jax.Array  # type: ignore[assignment]
    peak_rate: jax.Array
    numbers: Numbers
    rules: dict[str, Any]
    average: Any


def evaluation_weights(opt_state: Any, params: Any) -> Any:
    """The weights to score and save: a moving or schedule-free average, or else `params`."""
    average = getattr(opt_state, "average", None)
    return params if average is None else average


def build_optimizer(
    config: OptimizerConfig,
    steps: int,
    weights: Any,
    model: ModelConfig | None = None,
    ema: float | None = None,
) -> optax.GradientTransformation:
    """The optimizer of a run of `steps`, for a tree of `WeightSpec`.

    model: their model's config, for muP. ema: the decay of the weights' moving average.
    """
    specs, groups = flatten_dict(weights), flatten_dict(param_groups(config, weights, model))
    signed = [path for path, group in groups.items() if group.optimizer == BY_SIGN]
    matrices, others = rule_names(config)
    owners = {path: others if path in signed else g.optimizer for path, g in groups.items()}
    rules = [
        Rule(name, config, {p: spec for p, spec in specs.items() if owners[p] == name}, groups)
        for name in dict.fromkeys((matrices, others))
    ]
    _check(config, rules)

    def to_score(states: dict[str, Any], params: dict[Any, Any]) -> Any:
        own = {k: v for r in rules for k, v in r.evaluation_weights(states[r.name], params).items()}
        return unflatten_dict(params | own) if own or ema else None

    def init(params: Any) -> OptimizerState:
        flat, peak = flatten_dict(params), jnp.float32(config.learning_rate)
        states = {rule.name: rule.init(flat, peak) for rule in rules}
        average = jax.tree.map(jnp.copy, to_score(states, flat))
        numbers = jax.tree.map(jnp.asarray, Numbers.of(config, steps, ema))
        return OptimizerState(jnp.int32(0), peak, numbers, states, average)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, OptimizerState]:
        grads, params, count = flatten_dict(grads), flatten_dict(params), state.count + 1
        numbers = state.numbers
        sign_steps = {path: -numbers.balance_rate * jnp.sign(grads[path]) for path in signed}
        grads |= optax.tree.zeros_like(sign_steps)
        if config.clip_norm:
            grads, _ = optax.clip_by_global_norm(numbers.clip_norm).update(grads, ())
        learning_rate = state.peak_rate * numbers.schedule.share(config.schedule, state.count)
        updates, states = dict[Any, jax.Array](), {}
        for rule in rules:
            own, states[rule.name] = rule.update(
                grads, state.rules[rule.name], params, learning_rate, numbers
            )
            updates |= own
        updates |= sign_steps
        average = to_score(states, {path: x + updates[path] for path, x in params.items()})
        if ema:  # Corrected as Adam's moments are, so that the initial weights have no share.
            newest = jnp.expm1(numbers.log_ema) / jnp.expm1(count * numbers.log_ema)
            average = optax.incremental_update(average, state.average, newest)
        return unflatten_dict(updates), state._replace(count=count, rules=states, average=average)

    return optax.GradientTransformation(init, update)


def _check(config: OptimizerConfig, rules: list[Rule]) -> None:
    names = [rule.name for rule in rules]
    unknown = [key for key in config.options if not any(takes(name, key) for name in names)]
    # With only built-in optimizers, the warning about unused settings names them.
    if unknown and any(registered("optimizer", name) for name in names):
        raise InputError(
            f"optimizer.options has {unknown[0]!r}, which the function of "
            f"{' or '.join(map(repr, names))} does not take. Remove it, or add that argument."
        )
    for rule in rules:
        if rule.as_is:
            logger.warning(
                "With optimizer.as_is, %r sees the layers stacked and keeps its own weight decay, "
                "so it may not do what its docs say. For a new run, set optimizer.as_is=null.",
                rule.name,
            )
        elif config.weight_decay and rule.decays_by_itself():
            raise InputError(
                f"The optimizer {rule.name!r} has a weight decay of its own, which would come on "
                f"top of optimizer.weight_decay ({config.weight_decay:g}). Turn its own off, or "
                "set optimizer.weight_decay=0."
            )
