"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of their biases."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import layers, llama, qwen2
from jaxformer.hub.family import Json, Table


def read_shared(settings: Json, partial_rope: bool = False) -> Json:
    """The fields that all of Qwen3's families have."""
    own = {"qk_norm": True, "bias": settings["attention_bias"], "ffn_bias": False}
    return llama.read_shared(settings, partial_rope) | own


def read(settings: Json, stored: Container[str] | None) -> Json:
    return layers.with_layers(read_shared(settings), qwen2.read_windows(settings))


def write(config: ModelConfig) -> Json:
    return qwen2.write(config) | llama.write_bias(config)


def table(config: ModelConfig) -> Table:
    return llama.table_with(llama.QK_NORMS)


FAMILY = dataclasses.replace(
    qwen2.FAMILY,
    model_type="qwen3",
    title="Qwen3",
    architectures=llama.architectures("Qwen3"),
    defaults=qwen2.FAMILY.defaults | {"head_dim": 128},
    read=read,
    write=write,
    table=table,
)
