"""A named optimizer, built in or registered, applied to its share of the weights."""

import contextlib
import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxformer.config import OptimizerConfig
from jaxformer.config.layers import is_group
from jaxformer.config.registry import lookup, registered
from jaxformer.errors import InputError
from jaxformer.nn.weights import WeightSpec
from jaxformer.training.optimizers import schedule_free
from jaxformer.training.optimizers.groups import ParamGroup, declares
from jaxformer.training.optimizers.numbers import Numbers

Path = tuple[str, ...]
Flat = dict[Path, Any]


class Rule:
    """One optimizer and the weights that it trains, as flat dicts by path.

    The model stores the layers of a stack on a leading axis, which would mislead any optimizer
    that looks at shapes or norms. So it gets a tree with each layer apart, as in `blocks/0/ffn`,
    unless it declares that it takes them `stacked`.
    """

    def __init__(
        self,
        name: str,
        config: OptimizerConfig,
        weights: dict[Path, WeightSpec],
        groups: dict[Path, ParamGroup],
    ) -> None:
        self.name, self._function, self.as_is = (
            name,
            lookup("optimizer", name),
            config.as_is == name,
        )
        apart = not (self.as_is or declares(name, "stacked"))
        self._weights = weights
        self._layers = {p: _layer_paths(p, w) for p, w in weights.items() if apart and w.stacked}
        self._groups = {
            own: groups[path] for path in weights for own in self._layers.get(path, [path])
        }
        offered: dict[str, Any] = {"config": dataclasses.replace(config, weight_decay=0.0)}
        offered |= {"groups": unflatten_dict(self._groups)}
        if not self.as_is and "weight_decay" not in getattr(self._function, "keywords", ()):
            offered |= {"weight_decay": 0.0}
        # A user's optimizer may branch on its settings, so only the built-in ones get arrays.
        self._numbers = None if registered("optimizer", name) else Numbers.of(config, 1)
        named = inspect.signature(self._function).parameters
        self._keywords = {key: value for key, value in offered.items() if key in named}
        self._keywords |= {k: v for k, v in config.options.items() if takes(name, k)}

    def init(self, params: Flat, learning_rate: jax.Array) -> Any:
        """The optimizer's own state."""
        return self._at(learning_rate).init(self._apart(params))

    def update(
        self, grads: Flat, state: Any, params: Flat, learning_rate: jax.Array, numbers: Numbers
    ) -> tuple[Flat, Any]:
        """The updates, with each weight's factors and the decoupled weight decay applied."""
        tree = self._apart(params)
        own, after = self._at(learning_rate, numbers).update(self._apart(grads), state, tree)
        own, values = flatten_dict(own), flatten_dict(tree)

        def adjust(path: Path, step: jax.Array) -> jax.Array:
            group = self._groups[path]
            step = step * group.update_scale
            if group.decays:
                step -= learning_rate * numbers.weight_decay * values[path]
            scale = getattr(numbers, group.scaled_by) if group.scaled_by else group.rate_scale
            return step * scale

        updates = {path: adjust(path, step) for path, step in own.items()}
        if not self.as_is:
            corrected, after = schedule_free.adjusted(own, state, after, adjust)
            updates |= corrected
        return self._stacked(updates), after

    def evaluation_weights(self, state: Any, params: Flat) -> Flat:
        """For a schedule-free optimizer the weights to score, and for any other nothing."""
        if self.as_is or not schedule_free.states_in(state):
            return {}
        values = flatten_dict(self._apart(params))
        return self._stacked(values | schedule_free.evaluation_weights(state, values))

    def decays_by_itself(self) -> bool:
        """Whether it shrinks weights that have no gradient, as tried on very small ones."""
        shapes = {
            path: (*w.shape[: w.stacked], *(min(size, 4) for size in w.shape[w.stacked :]))
            for path, w in self._weights.items()
        }

        def step(value: float | None) -> list[jax.Array]:
            params = self._apart({p: jnp.full(shape, value or 1.0) for p, shape in shapes.items()})
            rule, zeros = self._at(jnp.float32(1)), optax.tree.zeros_like(params)
            return jax.tree.leaves(rule.update(zeros, rule.init(params), value and params)[0])

        def larger_weights_shrink_more() -> jax.Array:
            pairs = zip(step(1.0), step(2.0), strict=True)
            # A rule such as LAMB's normalises the decay, but still multiplies by the weight's norm.
            return jnp.array([(small - large > 1e-5).all() for small, large in pairs]).any()

        with contextlib.suppress(Exception):
            jax.eval_shape(lambda: step(None))
            return False  # It does not read the weights, so nothing need be compiled.
        with contextlib.suppress(Exception):  # It may insist on the real shapes.
            return bool(jax.jit(larger_weights_shrink_more)())
        return False

    def _at(
        self, learning_rate: jax.Array, numbers: Numbers | None = None
    ) -> optax.GradientTransformation:
        own = {"numbers": numbers or self._numbers} if self._numbers else {}
        try:
            built = self._function(learning_rate, **self._keywords | own)
            return optax.GradientTransformation(built.init, built.update)
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"The optimizer {self.name!r} must be a function from a learning rate, which is "
                f"an array, and optimizer.options to an Optax transformation, but: {error}"
            ) from error

    def _apart(self, values: Flat) -> Any:
        flat = {path: values[path] for path in self._weights if path not in self._layers}
        for path, layers in self._layers.items():
            flat |= zip(layers, jnp.unstack(values[path]), strict=True)
        return unflatten_dict(flat)

    def _stacked(self, values: Flat) -> Flat:
        flat = {path: values[path] for path in self._weights if path not in self._layers}
        return flat | {p: jnp.stack([values[k] for k in own]) for p, own in self._layers.items()}


def takes(optimizer: str, keyword: str) -> bool:
    """Whether an optimizer's function accepts a keyword."""
    named = inspect.signature(lookup("optimizer", optimizer)).parameters
    return keyword in named or any(p.kind is p.VAR_KEYWORD for p in named.values())


def with_each_layer(weights: Any) -> Any:
    """A tree of `WeightSpec` with each layer's added, so that state of either kind is sharded."""
    flat = flatten_dict(weights)
    for path, weight in list(flat.items()):
        if weight.stacked:
            layer = dataclasses.replace(
                weight, shape=weight.shape[1:], axes=weight.axes[1:], stacked=False
            )
            flat |= dict.fromkeys(_layer_paths(path, weight), layer)
    return unflatten_dict(flat)


def _layer_paths(path: Path, weight: WeightSpec) -> list[Path]:
    at = next((i + 1 for i, part in enumerate(path[:-1]) if is_group(part)), 0)
    return [(*path[:at], str(layer), *path[at:]) for layer in range(weight.shape[0])]
