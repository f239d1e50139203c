"""Llama: RoPE, pre-norm RMSNorm, a gated feed-forward layer, and shared keys and values."""

from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.hub.family import (
    GATED,
    Family,
    Json,
    Table,
    blocks,
    read_activation,
    unsupported,
    write_activation,
)
from jaxformer.models import LanguageModel

_LLAMA3 = {
    "original_max_position_embeddings": "original_max_len",
    "low_freq_factor": "low_frequency_factor",
    "high_freq_factor": "high_frequency_factor",
}


def read_shared(settings: Json) -> Json:
    """The fields that Qwen2 has in common with Llama."""
    return _read_rope(settings) | {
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
    """The keys that Qwen2 has in common with Llama."""
    return _write_rope(config) | {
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


def _read_rope(settings: Json) -> Json:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise unsupported(key, rope, "one set of RoPE parameters for all layers")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    fields = {"position": "rope", "rope_base": rope.get("rope_theta", settings["rope_theta"])}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return fields
    if kind not in ("linear", "llama3"):
        raise unsupported(f"{key}.rope_type", kind, "default, linear, llama3")
    context = "original_max_position_embeddings"
    rope = rope | {
        context: settings.get(context) or rope.get(context, settings["max_position_embeddings"])
    }
    needed = {"factor": "factor"} | (_LLAMA3 if kind == "llama3" else {})
    if missing := sorted(needed.keys() - rope.keys()):
        raise InputError(f"{key} lacks {', '.join(missing)}, which {kind} scaling needs.")
    scaling = {ours: rope[theirs] for theirs, ours in needed.items()}
    return fields | {"rope_scaling": {"kind": kind, **scaling}}


def _write_rope(config: ModelConfig) -> Json:
    """In the older of the two forms, which every version of transformers reads."""
    keys: Json = {"rope_theta": config.rope_base}
    if scaling := config.rope_scaling:
        more = _LLAMA3 if scaling.kind == "llama3" else {}
        keys["rope_scaling"] = {"rope_type": scaling.kind, "factor": scaling.factor} | {
            theirs: getattr(scaling, ours) for theirs, ours in more.items()
        }
    return keys


def read(settings: Json, stored: Container[str] | None) -> Json:
    return read_shared(settings) | {
        "bias": settings["attention_bias"],
        "ffn_bias": settings["mlp_bias"],
    }


def write(config: ModelConfig) -> Json:
    return write_shared(config) | {
        "attention_bias": config.bias or config.has_bias("qkv"),
        "mlp_bias": config.has_bias("ffn"),
    }


def table(config: ModelConfig) -> Table:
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
        **blocks("decoder", "model.layers.{}", layer),
        "decoder/final_norm": "model.norm",
        "head": "lm_head",
    }


FAMILY = Family(
    model_type="llama",
    title="Llama",
    architectures={"LlamaForCausalLM": LanguageModel, "LlamaModel": LanguageModel},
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
        "partial_rotary_factor": 1,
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
