"""The training loop, in the order in which it runs: open a run, step it, and evaluate it."""

import collections
import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxformer.config import FORMAT_VERSION
from jaxformer.distributed import cpu, hosts
from jaxformer.errors import RunError
from jaxformer.runs import files, results
from jaxformer.runs.checkpoints import Checkpoints, saved_steps
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.frozen import keep_frozen
from jaxformer.runs.lease import Lease
from jaxformer.runs.metrics import MetricsLog
from jaxformer.runs.samples import write_samples
from jaxformer.training import resume
from jaxformer.training.branch import Trunk
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.diagnostics.monitor import Monitor
from jaxformer.training.key import Trace
from jaxformer.training.loop import compilation
from jaxformer.training.loop.hooks import Hook, Saving, Validation, restore
from jaxformer.training.loop.meter import Meter, RunCounters
from jaxformer.training.loop.prefetch import Prefetcher
from jaxformer.training.loop.progress import ProgressBar
from jaxformer.training.loop.trackers import Trackers
from jaxformer.training.optimizers import evaluation_weights
from jaxformer.training.prepared_run import PreparedRun
from jaxformer.training.step import TrainState

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Trainer:
    """One run while it trains. `result` is None until it has finished or diverged."""

    run: PreparedRun
    compiled: CompiledStep
    folder: RunFolder
    checkpoints: Checkpoints
    log: MetricsLog | None  # Only one of several hosts has the log and the lease.
    lease: Lease | None
    bar: ProgressBar
    batches: Prefetcher
    meter: Meter
    hooks: list[Hook]
    state: TrainState
    step: int
    trackers: Trackers
    monitor: Monitor
    splits: tuple[str, ...] = ("valid", "test")
    result: dict[str, Any] | None = None
    _unread: collections.deque[Any] = dataclasses.field(default_factory=collections.deque)

    @classmethod
    def open(
        cls,
        run: PreparedRun,
        compiled: CompiledStep,
        trace: Trace,
        folder: RunFolder,
        lease: Lease | None,
        bar: ProgressBar,
        stack: contextlib.ExitStack,
        *,
        save_in_background: bool = False,
        shared: Trunk | None = None,
        forks: Sequence[int] = (),
        study: str | None = None,
    ) -> Self:
        """Starts or resumes a run in a folder whose lease is taken.

        Call it under the mesh. `stack` will release everything.
        shared: where its own first steps are stored already. forks: steps that others will share.
        """
        config, train, like = run.config, run.config.train, compiled.abstract_state
        _confirm(lease)
        with hosts.together():
            results.check_can_average(folder, train)
        resume.begin(folder, run, trace)
        kept = [*results.steps_to_average(train), *forks]
        checkpoints = Checkpoints(
            folder.checkpoints, train.keep_checkpoints, save_in_background, kept
        )
        stack.callback(checkpoints.close)
        stack.callback(bar.remove)

        def start() -> TrainState:
            given = compiled.place(run.initial)
            return compiled.start(config.seed, config.optimizer.learning_rate, given)

        begun = bool(saved_steps(folder.checkpoints))
        trunk = None if begun else run.trunk or shared
        if begun or trunk:
            source = Checkpoints(trunk.folder.checkpoints) if trunk else checkpoints
            step, state, counters = restore(source, like, trunk.step if trunk else None)
            state = compiled.with_numbers(state, config.optimizer.learning_rate)
            frozen = keep_frozen(folder, like.frozen, lambda: start().frozen)
            logger.info("%s %s from step %d.", "Branching" if trunk else "Resuming", bar.name, step)
            bar.status(step, "compiling")
        else:
            bar.status(0, "compiling")
            step, state, counters = 0, start(), RunCounters()
            frozen = keep_frozen(folder, like.frozen, lambda: state.frozen)
        state = dataclasses.replace(state, frozen=frozen)

        earlier = trunk.folder.path if trunk else None
        log = MetricsLog(folder.path, step, earlier) if hosts.is_primary() else None
        batches = Prefetcher(run.train_batches(compiled.sharder.shards), compiled.sharder, step)
        stack.callback(batches.close)
        hooks: list[Hook] = [Saving(checkpoints, log, train, step, forks)]
        if train.eval_every:
            hooks.append(Validation(run.task, compiled.sharder, train.eval_every))
        meter = Meter(config, counters, step)
        trackers = Trackers(config, folder, log, bar.name, study)
        parts = run, compiled, folder, checkpoints, log, lease, bar, batches, meter, hooks
        monitor = Monitor(run, compiled, folder, checkpoints, log, lease, meter, bar.name, step)
        trainer = cls(*parts, state, step, trackers, monitor)
        stack.callback(lambda: trackers.close(trainer.result))
        return trainer

    def advance(self, state: TrainState, metrics: dict[str, jax.Array], runs: int = 1) -> None:
        """Takes the outcome of a step that may still be running, shared by that many `runs`."""
        self.state, self.step = state, self.step + 1
        self._unread.append((self.step, metrics, runs))
        # Reading one step behind means that the devices always have the next one queued. A hook
        # needs the state of its own step, so it cannot wait.
        self._read_steps(leave=0 if any(hook.is_due(self.step) for hook in self.hooks) else 1)

    def save(self) -> None:
        """Stores the present step, so that an interrupted run loses nothing."""
        self._read_steps(leave=0)
        _confirm(self.lease)
        for hook in self.hooks if self.result is None else ():
            hook.store(self.step, self.state, self.meter)

    def finish(self) -> None:
        """Scores the trained model on its held-out splits, and writes result.json."""
        train, task = self.run.config.train, self.run.task
        params = evaluation_weights(self.state.opt_state, self.state.params)
        self.bar.status(self.step, "evaluating")
        _confirm(self.lease)
        if train.average_checkpoints > 1:
            like = self.compiled.abstract_state.params
            params = results.average_weights(self.folder, self.checkpoints, train, like)
        params = self.compiled.tuning.join(params, self.state.frozen)
        splits = [name for name in self.splits if name in task.corpus.splits]
        scores = {name: task.evaluate(params, name, self.compiled.sharder) for name in splits}
        if all(math.isfinite(score["loss"] or 0) for score in scores.values()):
            self._verify_weights()
            sets = {n: own.evaluate(params, self.compiled.sharder) for n, own in task.sets.items()}
            self._conclude("finished", self.step, scores | sets)
        else:
            self._conclude("diverged", self.step, {})

    def lost_lease(self) -> bool:
        """Whether another process has taken the run over, so that this one may write no more."""
        return self.lease is not None and not self.lease.held()

    def _verify_weights(self) -> None:
        """Reads the stored model back, so that a run that cannot be loaded never succeeds."""
        like = self.compiled.abstract_state.params
        self.checkpoints.verify(self.step, like)
        if self.run.config.train.average_checkpoints > 1:
            Checkpoints(self.folder.average).verify(self.step, like)
        if (frozen := self.compiled.abstract_state.frozen) is not None:
            Checkpoints(self.folder.frozen).verify(0, frozen)

    def _read_steps(self, leave: int) -> None:
        """Waits for all but the latest `leave` steps, logs them, and runs their hooks."""
        train, meter = self.run.config.train, self.meter
        while len(self._unread) > leave and self.result is None:
            step, metrics, runs = self._unread.popleft()
            meter.add(metrics := jax.tree.map(np.asarray, metrics), runs)
            reading = self.monitor.reading(step)
            if meter.counters.skipped == meter.counters.skipped_in_a_row == 1:
                logger.warning("%s: step %d was not finite, and was skipped.", self.bar.name, step)
            if meter.diverged:
                self._write_row(step, reading)
                self._conclude("diverged", step - meter.counters.skipped_in_a_row + 1, {})
                return
            due = [hook for hook in self.hooks if hook.is_due(step)]
            with meter.paused():
                measured = self._measure(due) if due else {}
            if measured or reading or step % train.log_every == 0 or step == train.steps:
                self._write_row(step, measured | reading)
            self.monitor.after(step, metrics, reading, self.state)
            if due:
                with meter.paused():
                    _confirm(self.lease)
            for hook in due:
                hook.store(step, self.state, meter)

    def _measure(self, hooks: list[Hook]) -> dict[str, Any]:
        state = dataclasses.replace(self.state, params=self.compiled.whole(self.state))
        return {name: value for hook in hooks for name, value in hook.measure(state).items()}

    def _write_row(self, step: int, measured: dict[str, Any]) -> None:
        row, seconds_left = self.meter.row(step)
        self.bar.update(step, row["loss"], row["tokens_per_second"], seconds_left)
        if self.log and not self.lost_lease():
            self.log.add(row | measured)
            self.trackers.send(self.log.rows[-1])

    def _conclude(self, status: str, step: int, scores: dict[str, Any]) -> None:
        self.checkpoints.wait()
        _confirm(self.lease)
        if status == "diverged":
            self.monitor.diverged(step, self.state)
        counters, corpus = self.meter.counters, self.run.task.corpus
        sets = {name: own for name, own in self.run.task.sets.items() if name in scores}
        self.result = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "step": step,
            "parameters": self.compiled.parameters,
            "trained_parameters": self.compiled.trained_parameters,
            "valid": scores.get("valid"),
            "test": scores.get("test"),
            "sets": {name: scores[name] for name in sets},
            "set_hashes": {name: own.hash for name, own in sets.items()},
            "tokens": counters.tokens,
            **self.run.train_batches().by_source(step),
            "seconds": counters.seconds,
            "skipped_steps": counters.skipped,
            **self.monitor.summary(),
            "replanned": self.folder.manifest().replanned,
            "trunk": self.folder.manifest().trunk,
            "data_hashes": corpus.hashes,
            "data_notes": corpus.notes,
        } | results.environment(self.compiled.mesh)
        with hosts.together():
            if self.log:
                self.log.flush()
                if scores:
                    write_samples(self.folder.path, {n: s.samples for n, s in scores.items()})
                files.write_json(self.folder.path / "result.json", self.result)


def fit(trainers: Sequence[Trainer], stop: threading.Event) -> None:
    """Trains runs of one compiled step until each has a result, or raises once `stop` is set.

    Several runs that are at the same step take it together, under `vmap`.
    """
    met: set[Any] = set()
    for trainer in trainers:
        trainer.meter.start_clock()
        trainer.monitor.stop = stop
    while going := [trainer for trainer in trainers if trainer.result is None]:
        behind = min(going, key=lambda trainer: trainer.step)
        if behind.step == behind.run.config.train.steps:
            behind.finish()
        elif _told_to_stop(stop, behind):
            for trainer in going:
                trainer.save()
                trainer.checkpoints.wait()
            raise RunError(
                f"Interrupted. {behind.bar.name} is saved at step {behind.step}; "
                "run the same command again to resume."
            )
        elif len(going) == len(trainers) and all(t.step == behind.step for t in going):
            _step(going, met, stop)
        else:
            _step([behind], met, stop)


def _step(trainers: Sequence[Trainer], met: set[Any], stop: threading.Event) -> None:
    """One step of each, unless `stop` comes while it compiles. `met` holds the compiled shapes."""
    compiled = trainers[0].compiled
    states, batches = [t.state for t in trainers], [next(t.batches) for t in trainers]
    alone = len(trainers) == 1
    step = compiled.step if alone else compiled.step_together
    inputs = (states[0], batches[0]) if alone else (states, batches)
    shapes = tuple(x.shape for batch in batches for x in batch.values())
    if shapes not in met:
        # Compiled apart from its first call, so that times leave out the one and not the other.
        met.add(shapes)
        start = time.monotonic()
        ready = compilation.finishes(step.lower(*inputs), stop)
        cpu.release_compiler_memory()
        for trainer in trainers:
            trainer.meter.leave_out(time.monotonic() - start)
        if not ready:
            return
    for trainer, batch in zip(trainers, batches, strict=True):
        trainer.monitor.before(trainer.step + 1, trainer.state, batch)
    outcomes = [step(*inputs)] if alone else step(*inputs)
    for trainer, (state, metrics) in zip(trainers, outcomes, strict=True):
        trainer.advance(state, metrics, len(trainers))


def _told_to_stop(stop: threading.Event, trainer: Trainer) -> bool:
    # One host's signal must stop them all at the same step. Asking makes them wait, so ask seldom.
    if hosts.count() > 1 and trainer.step % trainer.run.config.train.log_every:
        return False
    return hosts.anywhere(stop.is_set() or trainer.lost_lease())


def _confirm(lease: Lease | None) -> None:
    """Raises on every host if the run is no longer this job's to write."""
    with hosts.together():
        if lease:
            lease.confirm()
