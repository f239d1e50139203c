"""Mistral: Llama without biases, and with a window in every layer or in none."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import layers, llama
from jaxformer.hub.family import Json


def read(settings: Json, stored: Container[str] | None) -> Json:
    return llama.read_shared(settings) | {"bias": False, "window": settings["sliding_window"]}


def write(config: ModelConfig) -> Json:
    window = layers.write_windows(config)["sliding_window"]
    return llama.write_shared(config) | {"sliding_window": window}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="mistral",
    title="Mistral",
    architectures=llama.architectures("Mistral"),
    defaults=llama.FAMILY.defaults
    | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "sliding_window": 4096,
    },
    # With layer_types, transformers loads the checkpoint as another family, Ministral.
    fixed={"is_causal": True, "layer_types": None},
    read=read,
    write=write,
    any_heads=True,
)
