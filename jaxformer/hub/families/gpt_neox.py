"""GPT-NeoX and Pythia: attention beside the feed-forward layer, and RoPE on part of each head."""

from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import llama, rope
from jaxformer.hub.family import (
    Family,
    Json,
    Link,
    Table,
    blocks,
    fused,
    read_activation,
    write_activation,
)


def read(settings: Json, stored: Container[str] | None) -> Json:
    own = {
        "rope_theta": settings["rotary_emb_base"],
        "partial_rotary_factor": settings["rotary_pct"],
    }
    return rope.read(settings | own, partial=True) | {
        "vocab_size": settings["vocab_size"],
        "max_len": settings["max_position_embeddings"],
        "width": settings["hidden_size"],
        "layers": settings["num_hidden_layers"],
        "heads": settings["num_attention_heads"],
        "parallel": settings["use_parallel_residual"],
        "norm_eps": settings["layer_norm_eps"],
        "ffn": read_activation(settings, "hidden_act"),
        "ffn_width": settings["intermediate_size"],
        "head_bias": False,
        "tie_embeddings": settings["tie_word_embeddings"],
        "dropout": settings["hidden_dropout"],
        "attention_dropout": settings["attention_dropout"],
        "init_std": settings["initializer_range"],
    }


def write(config: ModelConfig) -> Json:
    keys = rope.write(config)
    keys["rotary_emb_base"] = keys.pop("rope_theta")
    return keys | {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_len,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "rotary_pct": config.rope_fraction,
        "use_parallel_residual": config.parallel,
        "layer_norm_eps": config.norm_eps,
        "hidden_act": write_activation(config),
        "intermediate_size": config.resolved_ffn_width,
        # A head's bias is folded into its kernel, which then differs from the token table.
        "tie_word_embeddings": config.tie_embeddings and not config.has_bias("head"),
        "hidden_dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "initializer_range": config.init_std or 0.02,
    }


def table(config: ModelConfig) -> Table:
    qkv = Link("attention.query_key_value", groups=config.heads)
    layer: Table = {
        "attention_norm": "input_layernorm",
        **fused(qkv, {"attention/query": 1, "attention/key": 1, "attention/value": 1}),
        "attention/out": "attention.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn/up": "mlp.dense_h_to_4h",
        "ffn/down": "mlp.dense_4h_to_h",
    }
    return {
        "embedding": "gpt_neox.embed_in",
        **blocks("decoder", "gpt_neox.layers.{}", layer),
        "decoder/final_norm": "gpt_neox.final_layer_norm",
        "head": Link("embed_out", otherwise=Link("lm_head")),
    }


FAMILY = Family(
    model_type="gpt_neox",
    title="GPT-NeoX",
    architectures=llama.architectures("GPTNeoX"),
    defaults={
        "vocab_size": 50432,
        "max_position_embeddings": 2048,
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "rotary_emb_base": 10_000.0,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
        "intermediate_size": 24576,
        "tie_word_embeddings": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
    },
    # Our switch for the bias of attention's output is also the one for LayerNorm's.
    fixed={"is_causal": True, "attention_bias": True},
    read=read,
    write=write,
    table=table,
    prefix="gpt_neox.",
    unused=r"layers\.\d+\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
)
