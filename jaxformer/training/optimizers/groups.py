"""Which optimizer trains each weight, and with what factors."""

import dataclasses
from typing import Any

import jax

from jaxformer.config import ModelConfig, OptimizerConfig
from jaxformer.config.registry import lookup
from jaxformer.nn import mup
from jaxformer.nn.roles import ROLES, check_role
from jaxformer.nn.weights import WeightSpec
from jaxformer.training.optimizers import built_in as built_in  # It fills the registry.

# Stands for the optimizer of a weight that moves by `balance_rate` against its gradient.
BY_SIGN = "sign steps"


@dataclasses.dataclass(frozen=True)
class ParamGroup:
    """How one weight is trained. `rate_scale` multiplies the learning rate.

    update_scale, epsilon_scale: muP's factors, which leave weight decay as it is.
    scaled_by: the setting that gave `rate_scale`.
    """

    optimizer: str
    decays: bool
    rate_scale: float
    update_scale: float = 1.0
    epsilon_scale: float = 1.0
    scaled_by: str | None = None


def declares(optimizer: str, attribute: str) -> bool:
    """Whether an optimizer's function is marked `stacked`, `matrices_only` or `orthogonal`."""
    return bool(getattr(lookup("optimizer", optimizer), attribute, False))


def rule_names(config: OptimizerConfig) -> tuple[str, str]:
    """The optimizer for the blocks' matrices, and the one for the other weights."""
    others = "adamw" if declares(config.name, "matrices_only") else config.name
    return config.matrices or config.name, others


def param_groups(config: OptimizerConfig, weights: Any, model: ModelConfig | None = None) -> Any:
    """A `ParamGroup` for each `WeightSpec` in the tree that `weight_specs` gives.

    model: the config of their model, for muP.
    """
    matrices, others = rule_names(config)

    def group(path: Any, weight: WeightSpec) -> ParamGroup:
        given = config.roles.get(path[-1].key, config.roles.get("*"))
        if given and not weight.declared:
            check_role(given)
            weight = dataclasses.replace(weight, role=given)
        role = ROLES[weight.role]
        if role.by_sign:
            return ParamGroup(BY_SIGN, False, 0.0)
        in_block = weight.stacked or path[0].key == "model"  # A user's whole model has no stack.
        name = matrices if role.muon and in_block and weight.is_matrix else others
        scales = (
            mup.factors(model, weight, declares(name, "orthogonal")) if model else mup.Factors()
        )
        return ParamGroup(
            name,
            role.decays and weight.is_matrix,
            getattr(config, role.rate_scale) if role.rate_scale else 1.0,
            scales.update,
            scales.epsilon if weight.stacked or config.mup_epsilon == "all" else 1.0,
            role.rate_scale,
        )

    return jax.tree.map_with_path(group, weights)
