"""A model's activations, read and replaced by name."""

import fnmatch
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from jaxformer.config.layers import layer_groups
from jaxformer.errors import InputError, suggest
from jaxformer.nn.recording import COLLECTION, Edit, Recorder, activation_name, recording


def trace(
    model: nn.Module,
    variables: Any,
    *inputs: Any,
    edit: Mapping[str, Edit] | None = None,
    keep: str | Iterable[str] | None = None,
    **keywords: Any,
) -> tuple[Any, dict[str, jax.Array]]:
    """What `model.apply(variables, *inputs, **keywords)` returns, and the activations by name.

    edit: for a name, a function whose result replaces that activation as the model runs.
    keep: the names to return, in which * matches anything. By default, all.

    STACK is "encoder" or "decoder", or a stack's path in your own module. N counts layers from 0.

        STACK.embedding: what enters the first block, [batch, length, width]
        STACK.N.input, STACK.N.output: the residual stream before and after a block
        STACK.N.attention.update, STACK.N.ffn.update: what a sub-layer adds to it
        STACK.output: the stream after the final norm, and 0 at padding
        STACK.N.attention.queries, .keys, .values, .heads: [batch, heads, length, head_dim]
        STACK.N.attention.weights: [batch, heads, query, key]
        STACK.N.ffn.hidden: [batch, length, ffn_width]

    `cross_attention` has the names that `attention` has.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            "trace takes a Flax module, such as a LanguageModel, and then its variables, "
            f"not {type(model).__name__}. After jaxformer.load, pass loaded.model."
        )
    if keywords.get("cache") is not None:
        raise InputError("A call with a cache cannot be traced. Pass the whole sequence instead.")
    edit = {} if edit is None else edit
    if not isinstance(edit, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in edit.items()
    ):
        raise InputError(
            "`edit` maps names to functions. To put an array in an activation's place, write "
            "edit={name: lambda activation: array}."
        )
    patterns = None if keep is None else [keep] if isinstance(keep, str) else list(map(str, keep))
    with recording(recorder := Recorder(edit, patterns)):
        output, state = model.apply(variables, *inputs, mutable=[COLLECTION], **keywords)

    found = {name: rest for name, *rest in _named(recorder, state.get(COLLECTION, {}))}
    for name in edit:
        if name not in found:
            raise _unknown(name, found)
        if name not in recorder.edited:
            raise InputError(
                f"{name} can be read but not edited, since its module only sows it. There, write "
                "x = jaxformer.nn.record(self, name, x)."
            )
    kept = found if patterns is None else _matching(patterns, found)
    return output, {name: _row(*found[name]) for name in kept}


def _named(recorder: Recorder, recorded: Any) -> Iterator[tuple[str, Any, int | None]]:
    """Each activation's name, what was recorded, and its row if that is stacked by layer."""
    groups = {
        (*path, group.name): group.layers
        for path, config in recorder.stacks.items()
        for group in layer_groups(config)
    }
    for path, value in flatten_dict(recorded).items():
        if isinstance(value, tuple) and len(value) == 1:  # As a variant's own `sow` leaves it.
            (value,) = value
        group = next((path[:n] for n in range(len(path)) if path[:n] in groups), None)
        if group is None:
            yield activation_name(path), value, None
            continue
        for row, layer in enumerate(groups[group]):
            yield activation_name((*group[:-1], str(layer), *path[len(group) :])), value, row


def _row(value: Any, row: int | None) -> Any:
    return value if row is None else jax.tree.map(operator.itemgetter(row), value)


def _matching(patterns: list[str], names: Collection[str]) -> list[str]:
    kept = []
    for pattern in patterns:
        matches = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise _unknown(pattern, names)
        kept += matches
    return kept


def _unknown(name: str, names: Collection[str]) -> InputError:
    hint = suggest(name, names) if names else "It records none."
    if len(hint) > 200:
        hint = "Trace it without `edit` and `keep` to list them."
    return InputError(f"This model has no activation called {name!r}. {hint}")
