"""muP's coordinate check: after a few steps, no activation's size depends on the width."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxformer.analysis.checks.families import Subject
from jaxformer.analysis.checks.learning import loss_and_activations, random_batch
from jaxformer.analysis.checks.report import Finding, failed, not_checked, passed
from jaxformer.config import ModelConfig, RuntimeConfig, from_dict, to_dict
from jaxformer.config.files import flatten, merge
from jaxformer.config.layers import layer_kinds, one_of_each_kind
from jaxformer.errors import InputError
from jaxformer.models import Model, count_params, init_params, param_shapes, weight_specs
from jaxformer.nn import mup

# A stray root of the width gives a slope of 0.5, and a matrix that muP misses gives more.
LIMIT = 0.3
# At a lower rate the initial logits, which rightly shrink with the width, would still dominate. At
# a higher one attention turns chaotic, and its size depends more on the seed than on the width.
_RATE = 2e-3
_STEPS, _SEEDS, _ROWS, _LENGTH, _VOCABULARY = 10, 3, 8, 16, 64
_NARROWEST, _MULTIPLES, _MOST_PARAMETERS = 64, (1, 3, 8), 150_000_000
# What grows in proportion to the width. The size of a head stays as it is.
_HEADS = ("heads", "kv_heads", "decoder_heads", "gated_delta.key_heads", "gated_delta.value_heads")
_FEATURES = ("ffn_width", "decoder_ffn_width", "moe.shared_width", "latent.rank")
_GROWING = ("width", *_HEADS, *_FEATURES, "latent.query_rank")
_MEASURED = re.compile(r"logits|\w+\.\d+\.(input|output|\w+\.update)")


def coordinate_check(model: Model) -> dict[str, Any]:
    """Trains shallow copies of the model at three widths, for 10 steps of Adam on 3 seeds.

    Returns their `widths`, each activation's mean absolute `sizes` at those, and the `slopes` of
    size against width on log axes. Under muP the slopes are near 0.
    """
    runtime = RuntimeConfig(precision="float32", kernel="reference", scan=True)
    models = [model.clone(config=config, runtime=runtime) for config in _widths(model.config)]
    if (size := count_params(param_shapes(models[-1]))) > _MOST_PARAMETERS:
        raise InputError(
            f"At 8 times its narrowest width this design has {size:,} parameters, and the limit is "
            f"{_MOST_PARAMETERS:,}. Check it with smaller heads."
        )
    length = min(_LENGTH, model.config.max_len)
    subject = Subject(models[0], None, _ROWS, length)
    batch = random_batch(subject)
    found = [[_sizes_after_training(each, *batch, s) for s in range(_SEEDS)] for each in models]
    widths = [each.config.width for each in models]
    sizes = {
        name: [float(np.mean([seed[name] for seed in each])) for each in found]
        for name in found[0][0]
    }
    with np.errstate(divide="ignore", invalid="ignore"):
        logs, centred = np.log(list(sizes.values())), np.log(widths) - np.log(widths).mean()
        slopes = dict(zip(sizes, (logs @ centred / (centred @ centred)).tolist(), strict=True))
    return {"widths": widths, "sizes": sizes, "slopes": slopes}


def coordinates(model: Model) -> Finding:
    """Names the activation that depends most on the width."""
    try:
        found = coordinate_check(model)
    except InputError as error:
        return not_checked("coordinates", str(error))
    slopes = {name: slope for name, slope in found["slopes"].items() if any(found["sizes"][name])}
    name = max(slopes, key=lambda name: np.nan_to_num(abs(slopes[name]), nan=np.inf))
    sizes, widths = found["sizes"][name], found["widths"]
    evidence = (
        f"From width {widths[0]} to {widths[-1]}, after {_STEPS} steps of Adam, the size of {name} "
        f"changes most: from {sizes[0]:.2g} to {sizes[-1]:.2g}, a slope of {slopes[name]:+.2f} on "
        f"log axes (the limit is ±{LIMIT})."
    )
    return (passed if abs(slopes[name]) <= LIMIT else failed)("coordinates", evidence)


def _widths(config: ModelConfig) -> list[ModelConfig]:
    """The design at whole multiples of the narrowest width that keeps its heads as they are."""
    config = one_of_each_kind(config)
    kinds = [flatten(to_dict(kind)) for kind in (config, *layer_kinds(config))]
    parts = math.gcd(config.width, *(kind[key] or 0 for kind in kinds for key in _HEADS))
    first = math.ceil(_NARROWEST / (config.width // parts))
    fixed = {
        "vocab_size": min(config.vocab_size, _VOCABULARY),
        "decoder_vocab_size": config.decoder_vocab_size and _VOCABULARY,
        "base_width": config.base_width and config.width // parts * first,
    }
    values = to_dict(config) | fixed
    return [from_dict(ModelConfig, _grown(values, first * n / parts)) for n in _MULTIPLES]


def _grown(values: Mapping[str, Any], ratio: float) -> dict[str, Any]:
    flat = {key.removeprefix("model."): value for key, value in flatten(values).items()}
    flat |= {key: max(round(flat[key] * ratio), 1) for key in _GROWING if flat.get(key)}
    if "layer_pattern" in flat:
        flat["layer_pattern"] = [_grown(layer, ratio) for layer in flat["layer_pattern"]]
    return merge({}, flat)


@functools.partial(jax.jit, static_argnums=0)
def _sizes_after_training(
    model: Model, inputs: Any, labels: jax.Array, seed: int
) -> dict[str, jax.Array]:
    factors = jax.tree.map(lambda weight: mup.factors(model.config, weight), weight_specs(model))
    adam = optax.scale_by_adam()

    def step(carry: Any, _: None) -> Any:
        params, state = carry
        grads, seen = jax.grad(loss_and_activations, 1, has_aux=True)(model, params, inputs, labels)
        updates, state = adam.update(
            jax.tree.map(lambda g, f: g / f.epsilon, grads, factors), state
        )
        params = jax.tree.map(lambda p, u, f: p - _RATE * f.update * u, params, updates, factors)
        sizes = {name: jnp.abs(x).mean() for name, x in seen.items() if _MEASURED.fullmatch(name)}
        return (params, state), sizes

    params = init_params(model, jax.random.key(seed))
    _, sizes = jax.lax.scan(step, (params, adam.init(params)), length=_STEPS + 1)
    return {name: each[-1] for name, each in sizes.items()}
