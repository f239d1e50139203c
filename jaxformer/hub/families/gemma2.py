"""Gemma 2: norms around each branch, caps on scores and logits, and alternating windows."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import layers, llama
from jaxformer.hub.family import GATED, Json, Table, read_activation, score_scale

NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_output_norm": "post_feedforward_layernorm",
}


def read_shared(settings: Json) -> Json:
    """The fields that it has in common with Gemma 3."""
    # Checkpoints also have a hidden_act, which transformers ignores.
    return llama.read_shared(settings | {"hidden_act": "silu"}) | {
        "ffn": read_activation(settings, "hidden_activation", GATED),
        "norm_placement": "sandwich",
        "centered_gains": True,
        "scale_embeddings": True,
        "attention_scale": settings["query_pre_attn_scalar"] ** -0.5,
        "logit_softcap": settings["final_logit_softcapping"],
        "bias": settings["attention_bias"],
        "ffn_bias": False,
    }


def write_shared(config: ModelConfig) -> Json:
    """The keys that it has in common with Gemma 3."""
    keys = llama.write_shared(config) | llama.write_bias(config) | layers.write_windows(config)
    return {key: value for key, value in keys.items() if key != "hidden_act"} | {
        "hidden_activation": "silu" if config.ffn == "swiglu" else "gelu_pytorch_tanh",
        "query_pre_attn_scalar": max(1, round(score_scale(config) ** -2)),
        "final_logit_softcapping": config.logit_softcap,
        "sliding_window": keys["sliding_window"] or config.max_len,  # Needed even if unused.
    }


def read(settings: Json, stored: Container[str] | None) -> Json:
    fields = read_shared(settings) | {"attention_softcap": settings["attn_logit_softcapping"]}
    kinds = layers.read_types(settings, layers.SLIDING, lambda i: i % 2 == 0)
    return layers.with_layers(fields, layers.read_windows(kinds, settings["sliding_window"]))


def write(config: ModelConfig) -> Json:
    return write_shared(config) | {"attn_logit_softcapping": config.attention_softcap}


def table(config: ModelConfig) -> Table:
    return llama.table_with(NORMS)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="gemma2",
    title="Gemma 2",
    architectures=llama.architectures("Gemma2"),
    defaults=llama.FAMILY.defaults
    | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    },
    fixed={"is_causal": True, "use_bidirectional_attention": False},
    read=read,
    write=write,
    table=table,
)
