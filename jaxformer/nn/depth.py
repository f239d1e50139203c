"""Runs the layers of a stack one after another, with their repeating part as one compiled loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxformer.config.layers import LayerGroup

# (layers, carry, weights, index, key) to (carry, what the layer recorded). `layers` are the values
# that `index` can take, which share one config.
LayerFunction = Callable[[range, Any, Any, jax.Array, Any], tuple[Any, Any]]


class Repeat(NamedTuple):
    """From layer `start` on, the next `period` layers come `times` times in a row."""

    start: int = 0
    period: int = 0
    times: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.period * self.times


def find_repeat(configs: Sequence[Any]) -> Repeat:
    """The loop that leaves the fewest layers to compile."""
    numbers = {config: number for number, config in enumerate(dict.fromkeys(configs))}
    kinds, count = [numbers[config] for config in configs], len(configs)
    best, compiled = Repeat(0, count, 1), count
    for period in range(1, count // 2 + 1):
        for start in range(compiled - period):
            stop = start + period
            while kinds[stop : stop + period] == kinds[start : start + period]:
                stop += period
            if count - (stop - start) + period < compiled:
                best = Repeat(start, period, (stop - start) // period)
                compiled = count - (stop - start) + period
    return best


def run_layers(
    layer: LayerFunction,
    carry: Any,
    configs: Sequence[Any],
    groups: Sequence[LayerGroup],
    weights: Mapping[str, Any],
    keys: jax.Array | None,
    repeat: Repeat,
    widen: Callable[[Callable[[Any], Any], Any], Any],
) -> tuple[Any, dict[str, Any]]:
    """The last carry, and for each group what its layers recorded, stacked in their order.

    widen(period, carry): the carry with room for all that one period of the loop adds to it.
    """
    place = {i: (group.name, row) for group in groups for row, i in enumerate(group.layers)}
    apart = {} if repeat.times else {name: unstack(tree) for name, tree in weights.items()}
    recorded: dict[str, list[Any]] = {group.name: [] for group in groups}

    def unrolled(carry: Any, layers: range) -> Any:
        for i in layers:
            name, row = place[i]
            own = apart[name][row] if apart else _take(weights[name], row)
            carry, seen = layer(range(i, i + 1), carry, own, jnp.int32(i), _take(keys, i))
            recorded[name].append(_take(seen, None))
        return carry

    def inputs_of(first: int) -> Any:
        """For every layer at this place in the period: its weights, its index and its key."""
        layers = range(first, repeat.stop, repeat.period)
        name, row = place[first]
        rows = slice(row, place[layers[-1]][1] + 1, place[layers[:2][-1]][1] - row or 1)
        steps = slice(first, repeat.stop, repeat.period)
        return _take(weights[name], rows), jnp.asarray(list(layers), jnp.int32), _take(keys, steps)

    firsts = range(repeat.start, repeat.start + repeat.period)

    def period(carry: Any, inputs: Any) -> tuple[Any, list[Any]]:
        each = []
        for first, own in zip(firsts, inputs, strict=True):
            carry, seen = layer(range(first, repeat.stop, repeat.period), carry, *own)
            each.append(seen)
        return carry, each

    carry = unrolled(carry, range(repeat.start))
    if repeat.times:
        inputs = [inputs_of(first) for first in firsts]
        carry = widen(lambda carry: period(carry, _take(inputs, 0))[0], carry)
        carry, each = jax.lax.scan(period, carry, inputs)
        for name, parts in recorded.items():
            if own := [seen for i, seen in zip(firsts, each, strict=True) if place[i][0] == name]:
                parts.append(jax.tree.map(_interleave, *own))
    carry = unrolled(carry, range(repeat.stop, len(configs)))
    return carry, {
        name: jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
        for name, parts in recorded.items()
    }


def unstack(weights: Any) -> tuple[Any, ...]:
    """Each layer's weights, from stacked ones. Weights that are already apart pass through."""
    if not isinstance(weights, Mapping):
        return tuple(weights)
    leaves, structure = jax.tree.flatten(weights)
    return tuple(
        jax.tree.unflatten(structure, layer)
        for layer in zip(*map(jnp.unstack, leaves), strict=True)
    )


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[index], tree)


def _interleave(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])
