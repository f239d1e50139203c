"""Qwen2 and Qwen2.5: Llama with biases on q, k and v alone, and an optional window."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import llama
from jaxformer.hub.family import Json, unsupported
from jaxformer.models import LanguageModel


def read(settings: Json, stored: Container[str] | None) -> Json:
    window = _read_window(settings)
    return llama.read_shared(settings) | {"bias": False, "qkv_bias": True, "window": window}


def _read_window(settings: Json) -> int | None:
    window = settings["sliding_window"] if settings["use_sliding_window"] else None
    key = "layer_types" if settings.get("layer_types") else "max_window_layers"
    kinds = set(settings.get("layer_types") or ()) or {
        "sliding_attention" if window and layer >= settings[key] else "full_attention"
        for layer in range(settings["num_hidden_layers"])
    }
    if kinds == {"full_attention"}:
        return None
    if kinds != {"sliding_attention"} or not window:
        raise unsupported(key, settings[key], "a sliding_window in every layer or in none")
    return window


def write(config: ModelConfig) -> Json:
    return llama.write_shared(config) | {
        "use_sliding_window": config.window is not None,
        "sliding_window": config.window,
        "max_window_layers": 0 if config.window else config.layers,
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen2",
    title="Qwen2",
    architectures={"Qwen2ForCausalLM": LanguageModel, "Qwen2Model": LanguageModel},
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
    fixed={"partial_rotary_factor": 1, "is_causal": True, "dual_chunk_attention_config": None},
    read=read,
    write=write,
    any_heads=True,
)
