"""OLMo 2: Llama with norms on each branch's output, and on all queries and all keys at once."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import llama
from jaxformer.hub.family import Json, Table


def read(settings: Json, stored: Container[str] | None) -> Json:
    return llama.read_shared(settings) | {
        "norm_placement": "output",
        "qk_norm": True,
        "qk_norm_span": "all",
        "bias": settings["attention_bias"],
        "ffn_bias": False,
    }


def write(config: ModelConfig) -> Json:
    return llama.write_shared(config) | llama.write_bias(config)


def table(config: ModelConfig) -> Table:
    norms = {
        "attention_output_norm": "post_attention_layernorm",
        "ffn_output_norm": "post_feedforward_layernorm",
    }
    return llama.table_with(llama.QK_NORMS | norms)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="olmo2",
    title="OLMo 2",
    architectures=llama.architectures("Olmo2"),
    defaults=llama.FAMILY.defaults | {"vocab_size": 50304, "rms_norm_eps": 1e-5},
    read=read,
    write=write,
    table=table,
    any_heads=True,
)
