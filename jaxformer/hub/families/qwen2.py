"""Qwen2 and Qwen2.5: Llama with biases on q, k and v alone, and a window in any layers."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import layers, llama
from jaxformer.hub.family import Json


def read(settings: Json, stored: Container[str] | None) -> Json:
    fields = llama.read_shared(settings) | {"bias": False, "qkv_bias": True}
    return layers.with_layers(fields, read_windows(settings))


def read_windows(settings: Json) -> list[Json]:
    """Each layer's overrides. Without layer_types, the first max_window_layers see everything."""
    window = settings["sliding_window"] if settings["use_sliding_window"] else None
    kinds = layers.read_types(
        settings, layers.SLIDING, lambda i: window and i >= settings["max_window_layers"]
    )
    return layers.read_windows(kinds, window)


def write(config: ModelConfig) -> Json:
    keys = layers.write_windows(config)
    kinds = keys["layer_types"]
    full = kinds.index(layers.SLIDING) if keys["sliding_window"] else config.layers
    if layers.FULL not in kinds[full:]:
        del keys["layer_types"]  # The older key says it all.
    keys |= {"use_sliding_window": keys["sliding_window"] is not None, "max_window_layers": full}
    return llama.write_shared(config) | keys


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen2",
    title="Qwen2",
    architectures=llama.architectures("Qwen2"),
    defaults=llama.FAMILY.defaults
    | {
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "intermediate_size": 22016,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    fixed={"is_causal": True, "dual_chunk_attention_config": None},
    read=read,
    write=write,
    any_heads=True,
)
