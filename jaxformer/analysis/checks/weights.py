"""Weights on which a fault can show. A projection that starts at zero would hide everything."""

from typing import Any

import jax
import numpy as np

from jaxformer.errors import InputError
from jaxformer.models import Model, init_params, param_shapes


def random_params(model: Model, shapes: Any) -> Any:
    """Weights drawn with NumPy, which compiles nothing, and large enough that each one matters."""
    leaves, structure = jax.tree.flatten_with_path(shapes)
    rng = np.random.default_rng(0)
    # A variant's own kind of weight may have to be positive or ordered, so its initialiser runs.
    unknown = [i for i, (path, _) in enumerate(leaves) if _name(path) not in _KNOWN]

    def initialise(key: jax.Array) -> dict[int, jax.Array]:
        fresh = jax.tree.leaves(init_params(model, key))
        return {i: fresh[i] for i in unknown}

    own = jax.jit(initialise)(jax.random.key(0)) if unknown else {}
    drawn = [own[i] if i in own else _draw(model, rng, *leaf) for i, leaf in enumerate(leaves)]
    return without_zeros(model, jax.tree.unflatten(structure, drawn))


def without_zeros(model: Model, params: Any) -> Any:
    """`params`, with random values in place of each array that is all zero."""
    rng = np.random.default_rng(1)

    def wake(path: Any, leaf: Any) -> jax.Array:
        if np.asarray(leaf).any():
            return jax.device_put(leaf)
        # As large as a projection that does not start at zero.
        return jax.device_put((_draw(model, rng, path, leaf) / 3**0.5).astype(leaf.dtype))

    return jax.tree.map_with_path(wake, params)


def is_untrained(params: Any) -> bool:
    """Whether there are gains or biases, and they are all still uniform."""
    leaves = jax.tree.leaves_with_path(params)
    vectors = [np.asarray(leaf) for path, leaf in leaves if _name(path) in ("scale", "bias")]
    return bool(vectors) and all((vector == vector.flat[0]).all() for vector in vectors)


def params_of(model: Model, variables: Any) -> Any:
    """The parameters in `variables`, which must be those of `model`."""
    if not hasattr(variables, "keys") or "params" not in variables:
        raise InputError('`variables` must be {"params": ...}, as model.init returns it.')
    wanted, given = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (param_shapes(model), variables["params"])
    )
    for path, shape in wanted.items():
        if given.get(path) != shape:
            raise InputError(
                f"The variables are not this model's: {path} should have the shape {shape}, but "
                f"is {given.get(path, 'missing')}. Leave them out to check fresh weights."
            )
    return variables["params"]


_KNOWN = ("kernel", "table", "scale", "bias")


def _name(path: Any) -> str:
    return str(getattr(path[-1], "key", ""))


def _draw(model: Model, rng: np.random.Generator, path: Any, leaf: Any) -> np.ndarray:
    name, noise = _name(path), rng.standard_normal(leaf.shape, np.float32)
    if name == "kernel" and leaf.ndim > 1:
        return noise * leaf.shape[-2] ** -0.5
    if name == "table":
        return noise / 2
    return noise / 10 + (name == "scale" and not model.config.centered_gains)
