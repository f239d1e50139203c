"""Rewrites weights for a neighbouring architecture, where the outputs stay exactly the same."""

import math
from typing import Any

import numpy as np

from jaxformer.config import to_dict
from jaxformer.hub.layout import flatten, sinusoids
from jaxformer.models import (
    Classifier,
    Encoder,
    LanguageModel,
    Model,
    Seq2Seq,
    param_axes,
    param_shapes,
)

Params = dict[str, np.ndarray]

# Fields that never change a trained model's outputs, or only under a switch that is compared.
_NO_EFFECT = ("dropout", "attention_dropout", "init_std", "zero_init", "options")
_OF_POSITION = {
    "rope_base": "rope",
    "rope_scaling": "rope",
    "sinusoid_layout": "sinusoidal",
    "relative_buckets": "relative",
    "relative_max_distance": "relative",
}
_OF_CLASS: dict[str, Any] = {
    "pooling": Classifier | Encoder,
    "pooler": Classifier,
    "token_types": Classifier | Encoder,
    "head_bias": LanguageModel | Seq2Seq | Classifier,
    "logit_scale": LanguageModel | Seq2Seq | Classifier,
    "tie_embeddings": LanguageModel | Seq2Seq,
    "decoder_layers": Seq2Seq,
    "decoder_heads": Seq2Seq,
    "decoder_ffn_width": Seq2Seq,
    "decoder_vocab_size": Seq2Seq,
}


def differences(model: Model, target: Model) -> dict[str, tuple[Any, Any]]:
    """Each setting that affects the outputs and differs, with its two values."""
    ours, theirs = _switches(model), _switches(target)
    return {
        key: (ours[key], theirs[key]) for key in ours if theirs.get(key, ours[key]) != ours[key]
    }


def can_rewrite(model: Model, key: str, old: Any, new: Any) -> bool:
    """Whether `rewrite` makes up for changing that setting."""
    if key == "head_bias" and old:
        return isinstance(model, LanguageModel) and model.config.norm == "layernorm"
    if key in ("bias", "qkv_bias", "ffn_bias", "head_bias", "token_types"):
        return not old
    if key == "position":
        return old in ("sinusoidal", "none") and new == "learned"
    if key == "tie_embeddings":
        return old
    return key in (
        "kv_heads",
        "scale_attention",
        "scale_embeddings",
        "logit_scale",
        "sinusoid_layout",
    )


def rewrite(params: Params, model: Model, target: Model) -> Params:
    """The parameters, by path, with which `target` computes what `model` does with `params`."""
    params, old, new = dict(params), model.config, target.config
    shapes = {path: leaf.shape for path, leaf in flatten(param_shapes(target)).items()}
    if "head/kernel" in shapes and "head/kernel" not in params:
        params["head/kernel"] = params.get("target_embedding/table", params["embedding/table"]).T
    for path, shape in shapes.items():
        if path.endswith("position/table") and old.position == "sinusoidal":
            params[path] = sinusoids(old, old.max_len)
        elif path not in params:  # A bias, or positions or token types that the model lacks.
            params[path] = np.zeros(shape, np.float32)

    _fit_attention(params, model, shapes, new.scale_attention)
    gain = math.sqrt(old.width) ** (old.scale_embeddings - new.scale_embeddings)
    _scale(params, gain, "embedding/table", "target_embedding/table")
    # A tied head has just grown with its table.
    gain = old.logit_scale / new.logit_scale / (1 if "head/kernel" in params else gain)
    if "head/kernel" in params:
        _scale(params, gain, "head/kernel")
    elif new.has_final_norm:
        _scale(params, gain, "decoder/final_norm/scale", "decoder/final_norm/bias")
    elif gain != 1 and not isinstance(model, Encoder):
        last = np.append(np.ones(new.for_decoder().layers - 1), gain)
        _scale(params, last[:, None], *(f"decoder/blocks/ffn_norm/{x}" for x in ("scale", "bias")))
    if "head/bias" in params and "head/bias" not in shapes:
        _fold_head_bias(params)
    if new.position == "sinusoidal" and old.sinusoid_layout != new.sinusoid_layout:
        _sines_first(params, target)
    return params


def _switches(model: Model) -> dict[str, Any]:
    """The fields that decide the outputs, with derived values spelled out."""
    config, decoder = model.config, model.config.for_decoder()
    values = to_dict(config) | {
        "kv_heads": (config.resolved_kv_heads, decoder.resolved_kv_heads),
        "head_dim": config.resolved_head_dim,
        "ffn_width": config.resolved_ffn_width,
        "final_norm": config.has_final_norm,
        "qkv_bias": config.has_bias("qkv"),
        "ffn_bias": config.has_bias("ffn"),
        "head_bias": config.has_bias("head"),
        "decoder_layers": decoder.layers,
        "decoder_heads": decoder.heads,
        "decoder_ffn_width": decoder.resolved_ffn_width,
    }
    if isinstance(model, Seq2Seq) and decoder.resolved_head_dim != config.resolved_head_dim:
        values["head_dim"] = [config.resolved_head_dim, decoder.resolved_head_dim]
    if isinstance(model, Encoder) and not config.pooler:
        del values["pooling"]
    if config.rope_scaling and config.rope_scaling.kind == "linear":
        values["rope_scaling"] = config.rope_scaling.factor
    return {
        key: value
        for key, value in values.items()
        if key not in _NO_EFFECT
        and _OF_POSITION.get(key, config.position) == config.position
        and isinstance(model, _OF_CLASS.get(key, object))
    }


def _scale(params: Params, gain: Any, *paths: str) -> None:
    if np.any(gain != 1):
        params |= {path: params[path] * np.float32(gain) for path in paths if path in params}


def _fit_attention(
    params: Params, model: Model, shapes: dict[str, tuple[int, ...]], scaled: bool
) -> None:
    """Moves the scores' scale into the queries, and gives each head its own keys and values."""
    for path, value in list(params.items()):
        decodes = isinstance(model, Seq2Seq) and path.startswith("decoder/")
        config = model.config.for_decoder() if decodes else model.config
        size = config.resolved_head_dim
        if "attention/query/" in path:
            _scale(params, math.sqrt(size) ** (scaled - config.scale_attention), path)
        elif "attention/" in path and value.shape != shapes[path]:
            heads = value.reshape(*value.shape[:-1], -1, size)
            copies = shapes[path][-1] // value.shape[-1]
            params[path] = np.repeat(heads, copies, axis=-2).reshape(shapes[path])


def _fold_head_bias(params: Params) -> None:
    """Removes the head's bias, by way of the one direction that LayerNorm leaves unused.

    Normalised features z sum to 0. With the norm's gain and bias set to 1 the head reads z + 1,
    so each column's mean is invisible to z and can carry that logit's constant.
    """
    scale, shift = (f"decoder/final_norm/{name}" for name in ("scale", "bias"))
    kernel = params["head/kernel"].astype(np.float64)
    constant = params[shift] @ kernel + params.pop("head/bias")
    kernel *= params[scale][:, None]
    kernel += constant / len(kernel) - kernel.mean(axis=0)
    params["head/kernel"] = kernel.astype(np.float32)
    params[scale] = params[shift] = np.ones_like(params[scale])


def _sines_first(params: Params, model: Model) -> None:
    """Renumbers the features of the residual stream: the even ones, then the odd ones."""
    order = np.argsort(np.arange(model.config.width) % 2, kind="stable")
    for path, axes in flatten(param_axes(model)).items():
        if "_norm/" in path or "embed" in axes:
            axis = -1 if "_norm/" in path else tuple(axes).index("embed")
            params[path] = params[path].take(order, axis)
