"""Logical axis names, and the one table that maps them to the axes of a device mesh."""

import contextvars
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import AxisType, PartitionSpec

Axes = Sequence[str | None]

MESH_AXES = ("data", "fsdp", "tensor")

# A logical axis that is not listed here is replicated.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),  # The model's width, in a weight. Activations keep theirs whole.
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

_labelling = contextvars.ContextVar("labelling", default=False)


def partition_spec(axes: Axes, shape: Sequence[int], mesh: Mapping[str, int]) -> PartitionSpec:
    """Where an array's dimensions go on a mesh of these sizes.

    A dimension that its devices do not divide, such as a vocabulary of 65, is replicated.
    """
    spec: list[Any] = []
    free = {name for name, size in mesh.items() if size > 1}
    for axis, size in zip(axes, shape, strict=True):
        names = tuple(name for name in RULES.get(axis or "", ()) if name in free)
        divides = names and size % math.prod(mesh[name] for name in names) == 0
        spec.append(names if divides else None)
        free -= set(spec[-1] or ())
    return PartitionSpec(*spec)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Asks the compiler to lay `x` out by its logical axes. Does nothing outside our mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names != MESH_AXES or mesh.size == 1 or set(mesh.axis_types) != {AxisType.Auto}:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, x.shape, mesh.shape))


def platform() -> str:
    """What the code being traced will run on: "cpu", "gpu" or "tpu".

    The mesh in force decides, so that a laptop can compile for a TPU slice.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is not None and "tpu" in device.device_kind.lower():
        return "tpu"
    if device is not None and device.device_kind.lower() == "cpu":
        return "cpu"
    return jax.default_backend()


def parameter(
    module: nn.Module, name: str, init: Callable[..., Any], shape: Sequence[int], axes: Axes
) -> jax.Array:
    """`module.param` for a float32 weight that has a logical name for each of its dimensions."""
    if _labelling.get():
        init = nn.with_partitioning(init, tuple(axes))
    value = module.param(name, init, tuple(shape), "float32", unbox=False)
    return unbox(value)


def unbox(tree: Any) -> Any:
    """Plain arrays in place of Flax's axis-labelled boxes."""
    return jax.tree.map(lambda x: x.value if _is_box(x) else x, tree, is_leaf=_is_box)


def stack_labels(stacked: Any) -> Any:
    """Accounts for the leading axis of layers in the labels, or drops them when not wanted."""
    if not _labelling.get():
        return unbox(stacked)
    return nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: "layers"})


def logical_axes(init: Callable[[], Any]) -> Any:
    """The tree that `init()` would return, with each array's logical axes as a `PartitionSpec`."""
    token = _labelling.set(True)
    try:
        shapes = jax.eval_shape(lambda: init())  # A new function, so that no trace is reused.
    finally:
        _labelling.reset(token)
    return jax.tree.map(
        lambda x: PartitionSpec(*(x.names if _is_box(x) else [None] * x.ndim)),
        shapes,
        is_leaf=_is_box,
    )


def _is_box(value: Any) -> bool:
    return isinstance(value, nn.Partitioned)
