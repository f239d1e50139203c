"""Llama: RoPE, pre-norm RMSNorm, a gated feed-forward layer, and shared keys and values."""

from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import rope
from jaxformer.hub.family import (
    GATED,
    Family,
    Json,
    Table,
    blocks,
    read_activation,
    write_activation,
)
from jaxformer.models import LanguageModel

QK_NORMS = {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"}


def read_shared(settings: Json, partial_rope: bool = False) -> Json:
    """The fields that Llama has in common with the families that descend from it."""
    return rope.read(settings, partial_rope) | {
        "vocab_size": settings["vocab_size"],
        "max_len": settings["max_position_embeddings"],
        "width": settings["hidden_size"],
        "layers": settings["num_hidden_layers"],
        "heads": settings["num_attention_heads"],
        "kv_heads": settings["num_key_value_heads"],
        "head_dim": settings["head_dim"],
        "norm": "rmsnorm",
        "norm_eps": settings["rms_norm_eps"],
        "ffn": read_activation(settings, "hidden_act", GATED),
        "ffn_width": settings["intermediate_size"],
        "head_bias": False,
        "tie_embeddings": settings["tie_word_embeddings"],
        "attention_dropout": settings["attention_dropout"],
        "init_std": settings["initializer_range"],
    }


def write_shared(config: ModelConfig) -> Json:
    """The keys that Llama has in common with the families that descend from it."""
    return rope.write(config) | {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_len,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.resolved_kv_heads,
        "head_dim": config.resolved_head_dim + config.resolved_head_dim % 2,  # RoPE needs pairs.
        "rms_norm_eps": config.norm_eps,
        "hidden_act": write_activation(config, GATED),
        "intermediate_size": config.resolved_ffn_width,
        "tie_word_embeddings": config.tie_embeddings,
        "attention_dropout": config.attention_dropout,
        "initializer_range": config.init_std or 0.02,
    }


def read(settings: Json, stored: Container[str] | None) -> Json:
    return read_shared(settings) | {
        "bias": settings["attention_bias"],
        "ffn_bias": settings["mlp_bias"],
    }


def write(config: ModelConfig) -> Json:
    return write_shared(config) | write_bias(config) | {"mlp_bias": config.has_bias("ffn")}


def table(config: ModelConfig) -> Table:
    return table_with({})


def table_with(rows: Table) -> Table:
    """Llama's table, with `rows` added to its block or replacing those there."""
    layer = {
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/out": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn/gate": "mlp.gate_proj",
        "ffn/up": "mlp.up_proj",
        "ffn/down": "mlp.down_proj",
    }
    return {
        "embedding": "model.embed_tokens",
        **blocks("decoder", "model.layers.{}", {**layer, **rows}),
        "decoder/final_norm": "model.norm",
        "head": "lm_head",
    }


def write_bias(config: ModelConfig) -> Json:
    """The one switch for biases on all four of attention's projections."""
    return {"attention_bias": config.bias or config.has_bias("qkv")}


def architectures(name: str) -> dict[str, type]:
    """The two classes of a family of language models, with a head and without."""
    return {f"{name}ForCausalLM": LanguageModel, f"{name}Model": LanguageModel}


FAMILY = Family(
    model_type="llama",
    title="Llama",
    architectures=architectures("Llama"),
    defaults={
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": 10_000.0,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "intermediate_size": 11008,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
    },
    fixed={
        "rope_interleaved": False,
        "is_causal": True,
        "sliding_window": None,
    },
    read=read,
    write=write,
    table=table,
    prefix="model.",
    unused=r"(.*\.)?rotary_emb\.inv_freq",  # transformers too computes them from the config.
)
