"""Expands a family's table into the tensors that hold each of our parameters."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxformer.config import ModelConfig
from jaxformer.hub.family import Link, Table
from jaxformer.models import Model, param_shapes
from jaxformer.nn import SinusoidalPosition


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One of our parameters, of `shape`, and its tensors: one for each layer, or a single one."""

    path: str
    shape: tuple[int, ...]
    names: tuple[str, ...]
    link: Link

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of each tensor."""
        shape = list(self.views(np.broadcast_to(0, self.shape))[0].shape)
        shape[0] += self.link.offset
        shape[-1] *= self.link.parts
        return tuple(shape)

    @property
    def region(self) -> tuple[slice, ...]:
        """The part of each tensor that is ours."""
        shape, link = self.stored_shape, self.link
        region = [slice(0, size) for size in shape]
        region[0] = slice(link.offset, shape[0])
        if link.parts > 1:
            width = shape[-1] // link.parts
            region[-1] = slice(link.part * width, (link.part + 1) * width)
        return tuple(region)

    def views(self, value: np.ndarray) -> list[np.ndarray]:
        """For each tensor, the view of our array that is laid out as its region is."""
        layers = list(value) if "/blocks/" in self.path else [value]
        if self.link.buffer:
            return [layer[None] for layer in layers]
        flip = self.link.transposed and self.path.endswith("/kernel")
        return [layer.T if flip else layer for layer in layers]


def leaves(model: Model, table: Table) -> list[Leaf]:
    """Every parameter of `model`, with its place in a checkpoint."""
    found = []
    for path, array in flatten(param_shapes(model)).items():
        module, _, kind = path.rpartition("/")
        entry = table.get(path) or table[module]
        link = Link(entry) if isinstance(entry, str) else entry
        name = link.name + ("" if link.buffer else ".bias" if kind == "bias" else ".weight")
        layers = range(array.shape[0] if "/blocks/" in path else 1)
        found.append(Leaf(path, array.shape, tuple(map(name.format, layers)), link))
    return found


def flatten(params: Any) -> dict[str, Any]:
    """A tree's leaves by their paths, such as "decoder/blocks/ffn/up/kernel"."""
    return traverse_util.flatten_dict(params, sep="/")


def sinusoids(config: ModelConfig, length: int) -> np.ndarray:
    """What sinusoidal positions add to the embeddings, as a table [length, width]."""
    positions = jnp.arange(length)[None]
    table: Any = SinusoidalPosition(config).apply({}, jnp.zeros(()), positions, method="embed")
    return np.asarray(table[0])
