"""A family of Hugging Face models: how its settings and tensor names map to ours and back."""

import dataclasses
import json
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.models import MaskedLM, Model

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

    name: the module's name there. `{}` stands for the layer, and `{expert}` for the expert where
        each has a tensor of its own.
    whole: `name` is the tensor's own, with no ".weight" or ".bias" to follow.
    transposed: whether its matrix is [outputs, inputs], as in PyTorch's `Linear`.
    sizes, part: several modules share the tensor. Their outputs lie side by side, in proportion
        to `sizes`, and ours is number `part`.
    groups: how many times they take turns, such as once for each head.
    offset: unused rows before the first of ours.
    unit_axis: where the tensor has an axis of length 1 that ours lacks.
    otherwise: where to look in a checkpoint that lacks `name`. Exports never use it.
    """

    name: str
    whole: bool = False
    transposed: bool = True
    sizes: tuple[int, ...] = (1,)
    part: int = 0
    groups: int = 1
    offset: int = 0
    unit_axis: int | None = None
    otherwise: "Link | None" = None


Table = Mapping[str, str | Link]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`.

    architectures: the transformers classes that we read, each with our class for it. The first
        for each of our classes is the one exported.
    masked_lms: those of them that are read as a `MaskedLM` on request. The first is exported.
    defaults: transformers' value for each key that a config.json may omit.
    aliases: other spellings of those keys.
    fixed: the keys that change the maths, each with the only value that we implement.
    read: config.json, and the tensors' names if known, to fields of `ModelConfig`.
    write: the config.json nearest to a `ModelConfig`, whether or not it is equivalent.
    table: the path of each of our modules, or of a single leaf, to its place in a checkpoint.
        It is asked once for each kind of layer, with that layer's config.
    more_rows: rows of the table that depend on the model's class or on config.json.
    with_ids: a written config.json and the special ids, to the config.json that has both.
    prefix: what the names start with, except in a checkpoint saved without a head.
    shared: the name of a token table that serves both encoder and decoder.
    unused: a pattern for the names, without `prefix`, of tensors that no output depends on,
        or a function from config.json to one.
    ported: classes in an `auto_map` whose code transformers has taken in, so it is not needed.
    any_heads: whether transformers accepts a number of heads that does not divide the width.
    """

    model_type: str
    title: str
    architectures: Mapping[str, type]
    masked_lms: tuple[str, ...] = ()
    defaults: Json
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fixed: Json = dataclasses.field(default_factory=dict)
    read: Callable[[Json, Container[str] | None], Json]
    write: Callable[[ModelConfig], Json]
    table: Callable[[ModelConfig], Table]
    more_rows: Callable[[Model, Json], Table] = lambda model, settings: {}
    with_ids: Callable[[Json, Json], Json] = operator.or_
    prefix: str = ""
    shared: str | None = None
    unused: str | Callable[[Json], str] = ""
    ported: tuple[str, ...] = ()
    any_heads: bool = False

    def exported_as(self, kind: type) -> str | None:
        """The transformers class for one of ours, if the family has one."""
        names = [name for name, ours in self.architectures.items() if ours is kind]
        return next(iter(self.masked_lms if kind is MaskedLM else names), None)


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


def read_masked_head(settings: Json) -> Json:
    """The fields of `ModelConfig` that a masked language model's head decides."""
    return {"pooler": False, "tie_embeddings": bool(settings.get("tie_word_embeddings", True))}


def score_scale(config: ModelConfig) -> float:
    """What attention's scores are multiplied by."""
    return config.attention_scale or config.resolved_head_dim ** (-0.5 * config.scale_attention)


def as_link(row: str | Link) -> Link:
    """A row of a table in its full form."""
    return Link(row) if isinstance(row, str) else row


def blocks(stack: str, layer: str, modules: Table) -> dict[str, str | Link]:
    """Table rows for the modules of each block in our `stack`, whose name there is `layer`."""

    def within(link: Link) -> Link:
        otherwise = link.otherwise and within(link.otherwise)
        return dataclasses.replace(link, name=f"{layer}.{link.name}", otherwise=otherwise)

    return {f"{stack}/blocks/{ours}": within(as_link(row)) for ours, row in modules.items()}


def fused(link: Link, sizes: Mapping[str, int]) -> dict[str, Link]:
    """Table rows for modules of ours that share one tensor, given in order with their sizes."""
    return {
        ours: dataclasses.replace(link, sizes=tuple(sizes.values()), part=part)
        for part, ours in enumerate(sizes)
    }
