"""The compiled side of a run. Runs that differ only in seed or learning rate share it.

Those that differ in the optimizer's other `Numbers` lower to the same programs, which JAX's
compilation cache then compiles once.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxformer.config import RunConfig
from jaxformer.distributed import cpu
from jaxformer.distributed.mesh import (
    BatchSharder,
    check_batch_divides,
    check_model_divides,
    distribute,
    shard_like_params,
    shard_weights,
    shardings,
)
from jaxformer.models import Model, count_params, init_params
from jaxformer.nn.axes import RULES
from jaxformer.nn.runtime import resolve
from jaxformer.tasks import TASKS
from jaxformer.tasks.losses import Criterion
from jaxformer.training.diagnostics.probe import probe
from jaxformer.training.optimizers import build_optimizer, evaluation_weights
from jaxformer.training.optimizers.numbers import Numbers
from jaxformer.training.optimizers.rules import with_each_layer
from jaxformer.training.step import TrainState, pure_step


class CompiledStep:
    """A config's initialisation and train step on a mesh. Call them under `jax.set_mesh(mesh)`.

    step(state, batch): the one compiled step, with its state donated.
    step_together(states, batches): the same for several runs at once, under `vmap`.
    probe(state, batch): what that step would find in each layer. It leaves the state alone.
    weights: a `WeightSpec` for each parameter. tuning: which of them train.
    abstract_state: the shape and sharding of every array in the state.
    """

    def __init__(self, config: RunConfig, model: Model, mesh: Mesh) -> None:
        self._task = TASKS[config.task]
        self._task.check(config)
        check_model_divides(model.config, mesh)
        check_batch_divides(config, mesh)
        self.config, self.model, self.mesh = config, model, mesh
        self.on_cpu = mesh.abstract_mesh.abstract_device.platform == "cpu"
        self.tuning = tuning = self._task.tuning(config, model)
        self.weights = tuning.held
        self.optimizer = build_optimizer(
            config.optimizer, config.train.steps, tuning.trained, model.config, config.train.ema
        )
        self.numbers = Numbers.of(config.optimizer, config.train.steps, config.train.ema)
        params = shard_weights(tuning.trained, mesh)
        self.parameters = count_params(shard_weights(self.weights, mesh))
        self.trained_parameters = count_params(params)
        state = jax.eval_shape(lambda p: TrainState.create(p, self.optimizer), params)
        like = shard_weights(with_each_layer(tuning.trained), mesh)
        self.abstract_state = shard_like_params(state, like, mesh).replace(
            frozen=shard_weights(tuning.frozen, mesh)
        )

        placement = shardings(self.abstract_state)
        metrics = NamedSharding(mesh, PartitionSpec())
        self.step = jax.jit(
            self._step,
            donate_argnums=0,
            out_shardings=(placement, metrics),
            compiler_options=cpu.step_compiler_options(self.parameters) if self.on_cpu else None,
        )
        self.step_together = jax.jit(self._step_together, donate_argnums=0)
        self.probe = jax.jit(self._probe, out_shardings=metrics)
        # Made inside the compiled function, the state is never whole on any one device.
        self._start = jax.jit(
            self.fresh_state,
            donate_argnums=3,
            out_shardings=placement,
            compiler_options=cpu.init_compiler_options(self.parameters) if self.on_cpu else None,
        )

    @functools.cached_property
    def sharder(self) -> BatchSharder:
        """Takes batches to the mesh."""
        return BatchSharder(self.mesh)

    def start(self, seed: int, learning_rate: float, given: dict[str, Any]) -> TrainState:
        """The state before the first step. `given` replaces some top-level groups of parameters."""
        return self._start(np.uint32(seed), np.float32(learning_rate), self.numbers, given)

    def lower_start(self) -> jax.stages.Lowered:
        """The program of `start`, with no weights given."""
        return self._start.lower(np.uint32(0), np.float32(0), self.numbers, {})

    def with_numbers(self, state: TrainState, learning_rate: float) -> TrainState:
        """A restored state, with that learning rate and the numbers that no checkpoint holds."""
        like = self.abstract_state.opt_state
        rate, numbers = distribute(
            (np.float32(learning_rate), self.numbers), (like.peak_rate, like.numbers)
        )
        opt_state = state.opt_state._replace(peak_rate=rate, numbers=numbers)
        return dataclasses.replace(state, opt_state=opt_state)

    def place(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Some top-level groups of parameters, taken from the host to the mesh for `start`."""
        like = shard_weights({name: self.weights[name] for name in weights}, self.mesh)
        # Rounded on the host, since the devices may have no room for frozen weights in float32.
        return distribute(jax.tree.map(lambda x, to: np.asarray(x, to.dtype), weights, like), like)

    def whole(self, state: TrainState) -> Any:
        """The parameters to score: the evaluation weights of those that train, and the frozen."""
        return self.tuning.join(evaluation_weights(state.opt_state, state.params), state.frozen)

    def abstract_batch(self, shapes: dict[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        """Batch shapes with their sharding, for compiling without data."""
        sharding = NamedSharding(self.mesh, PartitionSpec(RULES["batch"]))
        return {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            for name, x in shapes.items()
        }

    def micro_batches(self, rows: int, length: int) -> int:
        """Over how many micro-batches the step accumulates the gradient of such a batch."""
        automatic = cpu.micro_batches(rows, rows * length) if self.on_cpu else 1
        return self.config.train.micro_batches or automatic

    def fresh_state(
        self, seed: jax.Array, learning_rate: jax.Array, numbers: Numbers, given: dict[str, Any]
    ) -> TrainState:
        """`start`, not yet compiled."""
        # The step folds in its own number, which is never this one.
        key = jax.random.fold_in(jax.random.key(seed), np.uint32(2**32 - 1))
        params, frozen = self.tuning.split(init_params(self.model, key) | given, key)
        state = TrainState.create(params, self.optimizer, seed)
        opt_state = state.opt_state._replace(peak_rate=learning_rate, numbers=numbers)
        return state.replace(opt_state=opt_state, frozen=frozen)

    def _step(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, jax.Array]]:
        loss = functools.partial(self._loss, state.frozen)
        parts = self.micro_batches(*batch["inputs"].shape)
        # This also reaches the optimizer, and any gradient that a plug-in defines itself.
        with resolve(self.config.runtime).products():
            after, metrics = pure_step(loss, self.optimizer, None, parts)(state, batch)
        return after, metrics | {"tokens": self._task.count_tokens(batch)}

    def _probe(self, state: TrainState, batch: Any) -> Any:
        loss = functools.partial(self._loss, state.frozen)
        parts = self.micro_batches(*batch["inputs"].shape)
        with resolve(self.config.runtime).products():
            return probe(loss, self.optimizer, parts, self.tuning.trained, state, batch)

    def _loss(self, frozen: Any, params: Any, batch: Any, key: jax.Array) -> Any:
        whole, criterion = self.tuning.join(params, frozen), Criterion.of(self.config.train)
        return self._task.loss(self.model, whole, batch, key, criterion)

    def _step_together(self, states: list[TrainState], batches: list[Any]) -> list[Any]:
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *zip(states, batches, strict=True))
        results = jax.vmap(self._step)(*stacked)
        return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(states))]
