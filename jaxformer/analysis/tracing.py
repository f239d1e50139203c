"""A model's activations, by name."""

import operator
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from jaxformer.analysis.costs import stacks
from jaxformer.config.layers import layer_groups
from jaxformer.errors import InputError
from jaxformer.models import Model
from jaxformer.nn.recording import COLLECTION


def trace(
    model: Model, variables: Any, *inputs: Any, **keywords: Any
) -> tuple[Any, dict[str, jax.Array]]:
    """What `model.apply(variables, *inputs, **keywords)` returns, and the activations by name.

    STACK is "encoder" or "decoder", and N counts its layers from 0.

        STACK.N.attention.weights, STACK.N.cross_attention.weights: [batch, heads, query, key]
        STACK.embedding: what enters the first block, [batch, length, width] like all below
        STACK.N.input, STACK.N.output: the residual stream before and after a block
        STACK.N.attention.update, STACK.N.cross_attention.update, STACK.N.ffn.update
        STACK.output: the stream after the final norm, and 0 at padding

    Under `jit`, whatever the caller does not use is not kept.
    """
    if not isinstance(model, Model):
        raise InputError(
            "trace takes a LanguageModel, Classifier, Encoder or Seq2Seq and then its variables, "
            f"not {type(model).__name__}. After jaxformer.load, pass loaded.model."
        )
    if keywords.get("cache") is not None:
        raise InputError("A call with a cache cannot be traced. Pass the whole sequence instead.")
    output, state = model.apply(variables, *inputs, mutable=[COLLECTION], **keywords)

    return output, _by_name(model, state.get(COLLECTION, {}))


def _by_name(model: Model, recorded: Any) -> dict[str, Any]:
    layers = {(s.name, g.name): g.layers for s in stacks(model) for g in layer_groups(s.config)}
    activations = {}
    for path, value in flatten_dict(recorded).items():
        if isinstance(value, tuple) and len(value) == 1:  # As a variant's own `sow` leaves it.
            (value,) = value
        if path[:2] not in layers:
            activations[".".join(path)] = value
            continue
        name = path[2].replace("_update", ".update") if len(path) == 3 else ".".join(path[2:])
        for row, layer in enumerate(layers[path[:2]]):
            activations[f"{path[0]}.{layer}.{name}"] = jax.tree.map(operator.itemgetter(row), value)
    for stack in stacks(model):
        if f"{stack.name}.0.input" in activations:
            activations[f"{stack.name}.embedding"] = activations[f"{stack.name}.0.input"]
    return activations
