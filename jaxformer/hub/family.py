"""A family of Hugging Face models: how its settings and tensor names map to ours and back."""

import dataclasses
import json
from collections.abc import Callable, Container, Mapping
from typing import Any

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError

Json = dict[str, Any]

# Our name for each of transformers' activations. The first of several is the one exported.
PLAIN = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}
_GATED_FORM = {"silu": "swiglu", "gelu_tanh": "geglu"}
GATED = {theirs: _GATED_FORM[ours] for theirs, ours in PLAIN.items() if ours in _GATED_FORM}


@dataclasses.dataclass(frozen=True)
class Link:
    """Where one of our modules is in a checkpoint, when its name alone does not say.

    name: the module's name there; `{}` stands for the layer.
    transposed: whether its kernel is [outputs, inputs], as in PyTorch's `Linear`.
    part, parts: our module is one of several that lie side by side on the last axis.
    offset: unused rows before the first of ours.
    buffer: `name` is a whole tensor's, which holds our vector as one row.
    """

    name: str
    transposed: bool = True
    part: int = 0
    parts: int = 1
    offset: int = 0
    buffer: bool = False


Table = Mapping[str, str | Link]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`.

    architectures: the transformers classes that we read, each with our class for it. The first
        for each of our classes is the one exported.
    defaults: transformers' value for each key that a config.json may omit.
    aliases: other spellings of those keys.
    fixed: the keys that change the maths, each with the only value that we implement.
    read: config.json, and the tensors' names if known, to fields of `ModelConfig`.
    write: the config.json nearest to a `ModelConfig`, whether or not it is equivalent.
    table: the path of each of our modules, or of a single leaf, to its place in a checkpoint.
    prefix: what the names start with, except in a checkpoint saved without a head.
    shared: the name of a token table that serves both encoder and decoder.
    unused: a pattern for the names, without `prefix`, of tensors that no output depends on.
    any_heads: whether transformers accepts a number of heads that does not divide the width.
    """

    model_type: str
    title: str
    architectures: Mapping[str, type]
    defaults: Json
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fixed: Json = dataclasses.field(default_factory=dict)
    read: Callable[[Json, Container[str] | None], Json]
    write: Callable[[ModelConfig], Json]
    table: Callable[[ModelConfig], Table]
    prefix: str = ""
    shared: str | None = None
    unused: str = ""
    any_heads: bool = False


def unsupported(key: str, value: Any, supported: str) -> InputError:
    """The error for an option whose maths we do not implement."""
    return InputError(
        f"{key}={json.dumps(value)} changes what the model computes, and is not implemented. "
        f"Supported: {supported}."
    )


def read_activation(settings: Json, key: str, known: Mapping[str, str] = PLAIN) -> str:
    """Our `ffn` for the activation that `settings[key]` names."""
    if settings[key] not in known:
        raise unsupported(key, settings[key], ", ".join(known))
    return known[settings[key]]


def write_activation(config: ModelConfig, known: Mapping[str, str] = PLAIN) -> str:
    """transformers' name for the config's activation, or for another if it has none."""
    fallback = "silu" if known is GATED else "gelu"
    return next((theirs for theirs, ours in known.items() if ours == config.ffn), fallback)


def blocks(stack: str, layer: str, modules: Mapping[str, str]) -> dict[str, str | Link]:
    """Table rows for the modules of each block in our `stack`, whose name there is `layer`."""
    return {f"{stack}/blocks/{ours}": f"{layer}.{theirs}" for ours, theirs in modules.items()}
