"""Layers that differ: from a config.json's lists and rules to our pattern, and back."""

from collections.abc import Callable, Sequence

from jaxformer.config import ModelConfig
from jaxformer.config.files import merge
from jaxformer.config.layers import layer_configs
from jaxformer.errors import InputError
from jaxformer.hub.family import Json, unsupported

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def with_layers(fields: Json, *columns: Sequence[Json]) -> Json:
    """`fields` with the shortest pattern that gives each layer its dotted overrides.

    Each column has overrides for every layer.
    """
    layers = [{k: v for part in row for k, v in part.items()} for row in zip(*columns, strict=True)]
    first, period = next(
        (first, size - first)
        for size in range(1, len(layers) + 1)
        for first in range(size)
        if layers[first : len(layers) - size + first] == layers[size:]
    )
    if (first, period) == (0, 1):
        return merge(fields, layers[0])
    pattern = layers[first : first + period]
    return fields | {
        "first_layers": layers[:first],
        "layer_pattern": pattern if any(pattern) else [],
    }


def read_types(settings: Json, other: str, is_other: Callable[[int], object]) -> list[str]:
    """Whether each layer has full attention or the `other` kind.

    `layer_types` says, or else the family's rule `is_other` does, from the layer's index.
    """
    count = settings["num_hidden_layers"]
    kinds = settings.get("layer_types") or [other if is_other(i) else FULL for i in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise InputError(f"layer_types should list the kind of each of the {count} layers.")
    if unknown := [kind for kind in kinds if kind not in (FULL, other)]:
        raise unsupported("layer_types", unknown[:1], f"{FULL}, {other}")
    return kinds


def read_windows(kinds: Sequence[str], window: int | None) -> list[Json]:
    """Each layer's overrides."""
    if SLIDING in kinds and not window:
        raise InputError(f"layer_types has {SLIDING}, but no sliding_window is in use.")
    return [{"window": window} if kind == SLIDING else {} for kind in kinds]


def write_windows(config: ModelConfig) -> Json:
    """`layer_types`, and the one `sliding_window` that transformers allows."""
    return {
        "layer_types": [SLIDING if layer.window else FULL for layer in layer_configs(config)],
        "sliding_window": first_layer(config, lambda layer: layer.window).window,
    }


def first_layer(config: ModelConfig, wanted: Callable[[ModelConfig], object]) -> ModelConfig:
    """The config of the first layer that is `wanted`, or else of the first layer of all."""
    layers = layer_configs(config)
    return next(filter(wanted, layers), layers[0])
