"""RoPE's settings in a config.json, which many families share."""

import math

from jaxformer.config import ModelConfig, RopeScaling
from jaxformer.errors import InputError
from jaxformer.hub.family import Json, unsupported

_CONTEXT = "original_max_position_embeddings"
# For each kind of scaling, its keys with our names for them.
_KEYS = {
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        _CONTEXT: "original_max_len",
        "low_freq_factor": "low_frequency_factor",
        "high_freq_factor": "high_frequency_factor",
    },
    "yarn": {"factor": "factor", _CONTEXT: "original_max_len"},
}
_YARN_OPTIONS = ("beta_fast", "beta_slow", "attention_factor", "truncate")


def parameters(settings: Json) -> tuple[str, Json]:
    """The key that holds RoPE's parameters, of the two in use, and what it holds."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise unsupported(key, rope, "one set of RoPE parameters for all layers")
    return key, {name: value for name, value in rope.items() if value is not None}


def read(settings: Json, partial: bool = False) -> Json:
    """Our fields. `partial` says whether the family can rotate only a part of each head."""
    key, rope = parameters(settings)
    fraction = rope.get("partial_rotary_factor", settings.get("partial_rotary_factor", 1))
    if fraction != 1 and not partial:
        raise unsupported("partial_rotary_factor", fraction, "1")
    return {
        "position": "rope",
        "rope_base": rope.get("rope_theta", settings["rope_theta"]),
        "rope_fraction": fraction,
        "rope_scaling": _read_scaling(settings, key, rope),
    }


def _read_scaling(settings: Json, key: str, rope: Json) -> Json | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if not isinstance(kind, str) or kind not in _KEYS:
        raise unsupported(f"{key}.rope_type", kind, ", ".join(["default", *_KEYS]))
    context = settings.get(_CONTEXT) or rope.get(_CONTEXT, settings["max_position_embeddings"])
    rope = rope | {_CONTEXT: context}
    if missing := sorted(_KEYS[kind].keys() - rope.keys()):
        raise InputError(f"{key} lacks {', '.join(missing)}, which {kind} scaling needs.")
    for name in rope.keys() & {"factor", "mscale", "mscale_all_dim"}:
        if type(rope[name]) not in (int, float):
            raise InputError(f"{key}.{name} should be a number, not {rope[name]!r}.")
    scaling = {"kind": kind} | {ours: rope[theirs] for theirs, ours in _KEYS[kind].items()}
    if kind != "yarn":
        return scaling
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        own, shared = (yarn_gain(rope["factor"], rope[k]) for k in ("mscale", "mscale_all_dim"))
        scaling["attention_factor"] = own / shared
    return scaling | {name: rope[name] for name in _YARN_OPTIONS if name in rope}


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """By how much YaRN enlarges queries and keys (equation 21 of its paper)."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def names(kind: str) -> dict[str, str]:
    """All the keys of a kind of scaling, with our names for them."""
    return _KEYS[kind] | {name: name for name in _YARN_OPTIONS if kind == "yarn"}


def write(config: ModelConfig) -> Json:
    """In the older of the two forms, which every version of transformers reads."""
    scaling = {"rope_scaling": write_scaling(config.rope_scaling)} if config.rope_scaling else {}
    return {"rope_theta": config.rope_base, **scaling}


def write_scaling(scaling: RopeScaling | None) -> Json:
    """The keys of `rope_scaling`."""
    if scaling is None:
        return {"rope_type": "default"}
    values = {theirs: getattr(scaling, ours) for theirs, ours in names(scaling.kind).items()}
    return {"rope_type": scaling.kind} | {k: v for k, v in values.items() if v is not None}
