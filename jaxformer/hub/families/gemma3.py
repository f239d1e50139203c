"""Gemma 3's text model: Gemma 2 with query and key norms, and a RoPE for each kind of layer."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import gemma2, layers, llama, rope
from jaxformer.hub.families.layers import FULL, SLIDING
from jaxformer.hub.family import Json, Table, unsupported
from jaxformer.models import LanguageModel


def read(settings: Json, stored: Container[str] | None) -> Json:
    ropes = {kind: rope.read(_rope_of(settings, kind)) for kind in (FULL, SLIDING)}
    # A layer's scaling would be merged into the model's, so only the layers get any.
    fields = gemma2.read_shared(_rope_of(settings, FULL)) | {"qk_norm": True, "rope_scaling": None}
    own = {kind: {k: v for k, v in each.items() if v != fields[k]} for kind, each in ropes.items()}
    period = settings["sliding_window_pattern"]
    kinds = layers.read_types(settings, SLIDING, lambda i: (i + 1) % period)
    windows = layers.read_windows(kinds, settings["sliding_window"])
    return layers.with_layers(fields, windows, [own[kind] for kind in kinds])


def _rope_of(settings: Json, kind: str) -> Json:
    """The settings, as if RoPE were in every layer what it is in those of one kind."""
    both = settings.get("rope_parameters", {})
    if not isinstance(both, dict) or both.keys() - {FULL, SLIDING}:
        raise unsupported("rope_parameters", both, f"a set for {FULL} and one for {SLIDING}")
    own = settings | {"rope_parameters": both.get(kind)}
    if kind == FULL:
        return own
    return own | {"rope_theta": settings["rope_local_base_freq"], "rope_scaling": None}


def write(config: ModelConfig) -> Json:
    full = layers.first_layer(config, lambda layer: not layer.window)
    sliding = layers.first_layer(config, lambda layer: layer.window)
    keys = gemma2.write_shared(config)
    keys.pop("rope_scaling", None)
    keys |= rope.write(full) | {"rope_local_base_freq": sliding.rope_base}
    if sliding.rope_scaling:  # Only the newer form can say so.
        keys.pop("rope_scaling", None)
        keys["rope_parameters"] = {
            kind: rope.write_scaling(layer.rope_scaling) | {"rope_theta": layer.rope_base}
            for kind, layer in ((FULL, full), (SLIDING, sliding))
        }
    return keys


def table(config: ModelConfig) -> Table:
    return llama.table_with(gemma2.NORMS | llama.QK_NORMS)


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    model_type="gemma3_text",
    title="Gemma 3",
    architectures=dict.fromkeys(["Gemma3ForCausalLM", "Gemma3TextModel"], LanguageModel),
    defaults=gemma2.FAMILY.defaults
    | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
    },
    # transformers reads this cap and never applies it, so neither choice would be safe.
    fixed=gemma2.FAMILY.fixed | {"attn_logit_softcapping": None},
    read=read,
    write=write,
    table=table,
)
