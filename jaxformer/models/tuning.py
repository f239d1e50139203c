"""Divides a model's weights into those that train, adapters among them, and those that are frozen.

An adapter's matrices lie beside the weight that they adapt, as `kernel_lora_a` and `kernel_lora_b`.
"""

import dataclasses
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxformer.config import RunConfig
from jaxformer.config.tuning import matches
from jaxformer.errors import InputError, suggest
from jaxformer.nn.matmul import Adapted
from jaxformer.nn.roles import Normal
from jaxformer.nn.weights import WeightSpec

Path = tuple[str, ...]

_ADAPTABLE = ("hidden", "output")
# Gains, biases and routers are small, and rounding a router would change its choices.
_ROUNDED = (*_ADAPTABLE, "table", "head")


class Tuning:
    """What `lora` and `train.freeze` make of a tree of `WeightSpec`.

    Attributes:
        trained, frozen: Trees of `WeightSpec`. `frozen` is None if every weight trains.
        held: The model's own tree, with the dtype that each weight has during training.
        adapted: The paths of the weights that have an adapter.
    """

    def __init__(self, config: RunConfig, weights: Any, heads: Collection[str] = ()) -> None:
        """heads: the top-level parts that train in full beside the adapters."""
        specs: dict[Path, WeightSpec] = flatten_dict(weights)
        self._lora = lora = config.lora
        fixed = _matching(config.train.freeze, specs, "train.freeze")
        whole, self.adapted = set(specs) - fixed, list[Path]()
        if lora.rank:
            named = _matching(lora.also_train, specs, "lora.also_train")
            whole = {path for path in whole if path in named or path[0] in heads}
            self.adapted = sorted(_targets(lora.targets, specs) - fixed - whole)
            if not self.adapted:
                raise InputError(
                    "lora.rank is set, but train.freeze and lora.also_train leave no matrix to "
                    "adapt. Narrow them, or set lora.rank=null."
                )
        elif not whole:
            raise InputError("train.freeze names every weight, so nothing would train. Narrow it.")

        def held(spec: WeightSpec) -> WeightSpec:
            rounded = spec.is_matrix and spec.declared and spec.role in _ROUNDED
            dtype = jnp.dtype(config.train.frozen_dtype) if rounded else spec.dtype
            return dataclasses.replace(spec, dtype=dtype)

        frozen = {path: held(spec) for path, spec in specs.items() if path not in whole}
        trained = {path: spec for path, spec in specs.items() if path in whole}
        for path in self.adapted:
            trained |= zip(_factors(path), _adapter(specs[path], lora.rank or 0), strict=True)
        self.trained = unflatten_dict(trained) if frozen else weights
        self.frozen = unflatten_dict(frozen) if frozen else None
        self.held = unflatten_dict(specs | frozen) if frozen else weights

    def split(self, params: Any, key: jax.Array) -> tuple[Any, Any]:
        """(trained, frozen) from a model's parameters, with new adapters that change nothing."""
        if self.frozen is None:
            return params, None
        own, specs = flatten_dict(params), flatten_dict(self.trained)
        frozen = {path: own[path].astype(s.dtype) for path, s in flatten_dict(self.frozen).items()}
        for path in self.adapted:
            a, b = _factors(path)
            # By its path, so that an adapter starts the same whichever others there are.
            draw = jax.random.fold_in(key, jnp.uint32(zlib.crc32("/".join(path).encode())))
            own[a] = _first_factor(specs[a].shape)(draw, specs[a].shape)
            own[b] = jnp.zeros(specs[b].shape, jnp.float32)
        return unflatten_dict({path: own[path] for path in specs}), unflatten_dict(frozen)

    def join(self, trained: Any, frozen: Any) -> Any:
        """Parameters that the model takes. Nothing is computed or copied, so shapes will do."""
        if self.frozen is None:
            return trained
        params = flatten_dict(frozen) | flatten_dict(trained)
        for path in self.adapted:
            a, b = map(params.pop, _factors(path))
            params[path] = Adapted(params[path], a, b, self._lora.scale)
        return unflatten_dict(params)


def merge_adapters(params: Any) -> Any:
    """Joined parameters as plain float32 arrays, with each adapter added to its weight."""

    def plain(leaf: Any) -> jax.Array:
        return _merged(leaf) if isinstance(leaf, Adapted) else leaf.astype(jnp.float32)

    return jax.tree.map(plain, params, is_leaf=lambda leaf: isinstance(leaf, Adapted))


_merged = jax.jit(Adapted.merged)


def _matching(patterns: Sequence[str], specs: Collection[Path], key: str) -> set[Path]:
    found = set()
    for pattern in patterns:
        if not (own := {path for path in specs if matches(pattern, path)}):
            parts = {"/".join(path[i:j]) for path in specs for i, j in _spans(len(path))}
            hint = suggest(pattern, parts)
            raise InputError(
                f"{key} has {pattern!r}, which names no weight that it applies to. "
                f"{hint + ' ' if hint.startswith('Did') else ''}"
                "`jaxformer describe --weights` lists the paths."
            )
        found |= own
    return found


def _spans(parts: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(parts) for j in range(i + 1, parts + 1)]


def _targets(patterns: Sequence[str], specs: dict[Path, WeightSpec]) -> set[Path]:
    """A plain Flax layer reads its kernel itself, so it cannot take an adapter."""
    able = {p: s for p, s in specs.items() if s.is_matrix and s.declared and s.role in _ADAPTABLE}
    if patterns:
        return _matching(patterns, able, "lora.targets")
    # Not the routed experts, whose matrices have one more axis.
    return {path for path, spec in able.items() if spec.stacked and len(spec.shape) == 3}


def _factors(path: Path) -> tuple[Path, Path]:
    return (*path[:-1], f"{path[-1]}_lora_a"), (*path[:-1], f"{path[-1]}_lora_b")


def _first_factor(shape: tuple[int, ...]) -> Normal:
    return Normal((3 * shape[-2]) ** -0.5)  # The standard deviation that PEFT gives it.


def _adapter(spec: WeightSpec, rank: int) -> tuple[WeightSpec, WeightSpec]:
    """[..., inputs, rank] and [..., rank, features], sharded as those axes of the weight are."""
    shape, axes = spec.shape, spec.axes
    a = dataclasses.replace(spec, shape=(*shape[:-1], rank), axes=(*axes[:-1], None))
    b = dataclasses.replace(
        spec, shape=(*shape[:-2], rank, shape[-1]), axes=(*axes[:-2], None, axes[-1]), init="zeros"
    )
    return dataclasses.replace(a, init=f"normal({_first_factor(shape).std:.3g})"), b
