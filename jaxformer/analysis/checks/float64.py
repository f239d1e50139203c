"""Runs someone else's JAX function in float64, whatever dtypes its code names.

This tells a faint leak from rounding. Both can be the same size in bfloat16, but only the leak
keeps its size when the precision rises.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# Primitives that only call their inner program, as far as values go.
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}


def in_float64(traced: ClosedJaxpr, redraw: bool = False) -> Callable[..., np.ndarray]:
    """The traced function, which has one result, with every float widened. It runs on the CPU.

    `redraw` shifts each mask from `jax.random.bernoulli` by one place, as another key would.
    """
    compiled = jax.jit(functools.partial(_evaluate, redraw, traced.jaxpr))

    def run(*arguments: np.ndarray) -> np.ndarray:
        inputs = jax.device_put((traced.consts, arguments), jax.devices("cpu")[0])
        with jax.enable_x64(True):
            return np.asarray(compiled(*inputs)[0])

    return run


def _evaluate(
    redraw: bool, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]
) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        dtype = _wide(atom.aval.dtype)
        if isinstance(atom, Literal):
            return np.asarray(atom.val).astype(dtype)
        return jnp.asarray(values[atom], dtype) if dtype == np.float64 else values[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, [read(atom) for atom in equation.invars]
        if primitive.name in _CALLS:
            inner = next(filter(_is_program, equation.params.values()))
            results = _call(redraw, inner, *inputs)
            if redraw and "bernoulli" in equation.params.get("name", ""):
                results = [jnp.roll(mask, 1) for mask in results]
        elif primitive.name == "reduce_precision":
            results = inputs
        elif primitive.name == "bitcast_convert_type":
            results = primitive.bind(
                inputs[0].astype(equation.invars[0].aval.dtype), **equation.params
            )
        else:
            results = primitive.bind(
                *inputs, **{k: _widen(redraw, v) for k, v in equation.params.items()}
            )
        results = results if isinstance(results, list | tuple) else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _call(redraw: bool, program: Any, *arguments: Any) -> list[Any]:
    return _evaluate(
        redraw, getattr(program, "jaxpr", program), getattr(program, "consts", []), arguments
    )


def _widen(redraw: bool, setting: Any) -> Any:
    """A primitive's setting, where it is a dtype or a program such as the body of a scan."""
    if _is_program(setting):
        inputs = [atom.aval for atom in getattr(setting, "jaxpr", setting).invars]
        shapes = [jax.ShapeDtypeStruct(aval.shape, _wide(aval.dtype)) for aval in inputs]
        traced = jax.make_jaxpr(functools.partial(_call, redraw, setting))(*shapes)
        return traced if isinstance(setting, ClosedJaxpr) else traced.jaxpr
    if type(setting) is tuple:
        return tuple(_widen(redraw, part) for part in setting)
    return _wide(setting) if isinstance(setting, np.dtype) else setting


def _wide(dtype: Any) -> Any:
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _is_program(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)
