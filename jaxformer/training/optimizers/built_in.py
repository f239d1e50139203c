"""AdamW and Muon, which get their settings as arrays. The run adds the weight decay."""

from typing import Any

import jax
import optax

from jaxformer.config.registry import built_in
from jaxformer.training.optimizers.numbers import Numbers


@built_in("optimizer", "adamw")
def adamw(learning_rate: jax.Array, numbers: Numbers, groups: Any) -> optax.GradientTransformation:
    """Adam, with muP's epsilon for each weight."""
    return optax.chain(
        _scale_epsilon(groups),
        optax.scale_by_adam(numbers.beta1, numbers.beta2, numbers.eps),
        optax.scale_by_learning_rate(learning_rate),
    )


@built_in("optimizer", "muon")
def muon(learning_rate: jax.Array, numbers: Numbers, groups: Any) -> optax.GradientTransformation:
    """Momentum, orthogonalised over the last two axes of each weight."""

    def last_two_axes(updates: Any) -> Any:
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(-2, -1), updates)

    def match_adam(update: jax.Array, _: Any) -> jax.Array:
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side), and Adam's updates about
        # 0.2. Matching them lets one learning rate serve both (Liu et al. 2025).
        return update * 0.2 * max(update.shape[-2:]) ** 0.5

    return optax.chain(
        _scale_epsilon(groups),
        optax.contrib.scale_by_muon(beta=numbers.momentum, weight_dimension_numbers=last_two_axes),
        optax.stateless_with_tree_map(match_adam),
        optax.scale_by_learning_rate(learning_rate),
    )


def _scale_epsilon(groups: Any) -> optax.GradientTransformation:
    """A rule that normalises gives the same for a larger gradient as for a smaller epsilon."""
    return optax.stateless(
        lambda grads, _: jax.tree.map(lambda x, own: x * (1 / own.epsilon_scale), grads, groups)
    )


vars(adamw).update(stacked=True)
vars(muon).update(stacked=True, matrices_only=True, orthogonal=True)
