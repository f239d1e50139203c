"""What a trainer does between steps. Validation and saving are built-in hooks."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxformer.config import TrainConfig
from jaxformer.distributed import hosts
from jaxformer.distributed.mesh import BatchSharder
from jaxformer.runs.checkpoints import Checkpoints, by_path
from jaxformer.runs.metrics import MetricsLog
from jaxformer.tasks import Task
from jaxformer.training.loop.meter import Meter, RunCounters
from jaxformer.training.optimizers import evaluation_weights
from jaxformer.training.step import TrainState


class Hook:
    """After a step at which it is due, `measure` runs, the log gets its row, and `store` runs."""

    def is_due(self, step: int) -> bool:
        """Whether to run after `step`, counted from 1."""
        return False

    def measure(self, state: TrainState) -> dict[str, Any]:
        """Metrics for the step's row of the log, under any keys. `state.params` is all weights."""
        return {}

    def store(self, step: int, state: TrainState, meter: Meter) -> None:
        """Keeps whatever must outlast the process. It also runs when a run is interrupted."""


@dataclasses.dataclass
class Validation(Hook):
    """Logs the loss over the whole validation split, once in `every` steps."""

    task: Task
    sharder: BatchSharder
    every: int

    def is_due(self, step: int) -> bool:
        return step % self.every == 0

    def measure(self, state: TrainState) -> dict[str, Any]:
        total, weight = self.task.total_loss(state.params, "valid", self.sharder)
        return {"valid_loss": total / weight if weight else math.nan}


@dataclasses.dataclass
class SampledValidation(Hook):
    """Logs the loss on the first two validation batches about eight times, which costs little."""

    task: Task
    sharder: BatchSharder
    train: TrainConfig

    def is_due(self, step: int) -> bool:
        # Only at steps that the log has anyway, so that its training losses stay as they are.
        every = self.train.log_every * math.ceil(self.train.steps / 8 / self.train.log_every)
        return "valid" in self.task.corpus.splits and (
            step % every == 0 or step == self.train.steps
        )

    def measure(self, state: TrainState) -> dict[str, Any]:
        total, weight = self.task.total_loss(state.params, "valid", self.sharder, batches=2)
        return {"valid_sample_loss": total / weight if weight else math.nan}


@dataclasses.dataclass
class Saving(Hook):
    """Writes a checkpoint at regular steps, at `forks` and at the last. `saved` is the latest."""

    checkpoints: Checkpoints
    log: MetricsLog | None
    train: TrainConfig
    saved: int
    forks: Sequence[int] = ()

    def is_due(self, step: int) -> bool:
        return step in (self.train.steps, *self.forks) or step % self.train.checkpoint_every == 0

    def store(self, step: int, state: TrainState, meter: Meter) -> None:
        if step == self.saved:
            return
        # A study compares training times, and its runs wait for each other to save.
        with contextlib.nullcontext() if self.checkpoints.background else meter.paused():
            with hosts.together():
                if self.log:
                    self.log.flush()
            self.checkpoints.save(step, _items(state), dataclasses.asdict(meter.counters))
        self.saved = step


def restore(
    checkpoints: Checkpoints, like: TrainState, step: int | None = None
) -> tuple[int, TrainState, RunCounters]:
    """The step, state and counters that `Saving` wrote last, or at `step`.

    `like` has the state's shapes. The state lacks the frozen weights and the optimizer's numbers.
    """
    step, trees, info = checkpoints.restore_newest(_items(like), step)
    rest = _rest(like)
    leaves = [trees["optimizer"][path] for path in by_path(rest)]
    state = jax.tree.unflatten(jax.tree.structure(rest), leaves)
    if like.opt_state.average is None:
        return step, state.replace(params=trees["params"]), RunCounters(**info)
    opt_state = state.opt_state._replace(average=trees["params"])
    return step, state.replace(opt_state=opt_state), RunCounters(**info)


def _items(state: TrainState) -> dict[str, Any]:
    """`params` is the model to use. Weights that only training needs go with the optimizer."""
    params = evaluation_weights(state.opt_state, state.params)
    return {"params": params, "optimizer": by_path(_rest(state))}


def _rest(state: TrainState) -> TrainState:
    params = None if state.opt_state.average is None else state.params
    opt_state = state.opt_state._replace(average=None, numbers=None)
    return dataclasses.replace(state, params=params, opt_state=opt_state, frozen=None)
