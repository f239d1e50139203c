"""One sitting of one run: everything around the compiled step."""

import collections
import contextlib
import dataclasses
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxformer.config import FORMAT_VERSION
from jaxformer.distributed import cpu, hosts
from jaxformer.distributed.mesh import distribute
from jaxformer.errors import InputError
from jaxformer.runs import files, results
from jaxformer.runs.checkpoints import Checkpoints, by_path, saved_steps
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.metrics import MetricsLog
from jaxformer.training import compilation, resume
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.optimizers import schedule
from jaxformer.training.prepared_run import PreparedRun
from jaxformer.training.progress import Display
from jaxformer.training.step import TrainState

logger = logging.getLogger(__name__)

_BATCHES_AHEAD = 2


@dataclasses.dataclass
class RunCounters:
    """The host's side of a run's state, which is saved with every checkpoint."""

    seconds: float = 0.0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    # Since the last row of the log:
    loss_sum: float = 0.0
    weight: float = 0.0


class Run:
    """Feeds the step, logs, saves and, at the end, evaluates. `result` is None until then.

    `alone` is False for a study's runs, which share the process and draw no figures of their own.
    """

    state: TrainState
    step: int
    _tally: RunCounters
    _saved: int

    def __init__(
        self,
        job: PreparedRun,
        program: CompiledStep,
        folder: RunFolder,
        display: Display,
        name: str,
        alone: bool,
    ) -> None:
        self.job, self.program, self.folder = job, program, folder
        self.name, self._display, self._alone = name, display, alone
        self._train = job.config.train
        self.result: dict[str, Any] | None = None

    def open(self, stack: contextlib.ExitStack) -> None:
        """Takes the folder, and starts or resumes. `stack` will release everything."""
        job, train, folder = self.job, self._train, self.folder
        with hosts.together():
            if not folder.holds_run():  # Before the lock, which would leave a file behind.
                folder.check_vacant()
            if hosts.is_primary():
                stack.enter_context(files.exclusive(folder.path))
            resume.check_same_run(folder, job)
            self.result = resume.finished_result(folder, job)
        if self.result is not None and not (self._alone and self._ends_damaged()):
            return
        self.result = None
        with hosts.together():
            if hosts.is_primary():
                resume.begin(folder, job)
        with hosts.together():
            if not folder.holds_run():
                raise InputError(
                    f"This host cannot see {folder.path}, which process 0 has made. "
                    "Give --out a bucket, or a disk that all the hosts share."
                )

        self._checkpoints = Checkpoints(
            folder.checkpoints, train.keep_checkpoints, self._alone, results.steps_to_average(train)
        )
        stack.callback(self._checkpoints.close)
        self._batches = job.task.corpus.splits["train"].train_batches(
            batch_size=train.batch_size,
            batch_tokens=train.batch_tokens,
            seed=job.config.seed,
            multiple=self.program.sharder.shards * (train.micro_batches or 1),
        )
        self.step, self._tally = 0, RunCounters()
        if resumes := bool(saved_steps(folder.checkpoints)):
            self._restore()
        stack.callback(self._display.remove, self.name)
        self._display.status(self.name, self.step, train.steps, "compiling")
        # A study's runs may step together, or already keep every core busy.
        forms = self._batches.shapes if self._alone else []
        with compilation.ahead(self.program, job.task, forms, train.steps - self.step):
            if not resumes:
                self._start()
            self._log = MetricsLog(folder.path, self.step) if hosts.is_primary() else None

        self._saved = self.step
        self._reader = stack.enter_context(ThreadPoolExecutor(1))
        self._ahead: collections.deque[Any] = collections.deque()
        self._unread: collections.deque[dict[str, jax.Array]] = collections.deque()
        self._shapes: set[tuple[Any, ...]] = set()
        self._clock = time.monotonic()
        self._last_row = (self._tally.seconds, self._tally.tokens, self.step)
        if self.step == train.steps:
            self._finish()

    def next_batch(self) -> Any:
        """The batch of the coming step, which a thread has already put on the devices."""
        sharder = self.program.sharder

        def read(step: int) -> Any:
            return sharder.put(self._batches.batch(step, sharder.rows))

        while len(self._ahead) <= _BATCHES_AHEAD:
            self._ahead.append(self._reader.submit(read, self.step + len(self._ahead)))
        batch = self._ahead.popleft().result()
        shapes = tuple(x.shape for x in batch.values())
        self._compiling_since = None if shapes in self._shapes else time.monotonic()
        self._shapes.add(shapes)
        return batch

    def advance(self, state: TrainState, metrics: dict[str, jax.Array], among: int = 1) -> None:
        """Takes the outcome of a step that may still be running, shared `among` that many runs."""
        train, self._among = self._train, among
        self.state, self.step = state, self.step + 1
        self._unread.append(metrics)
        if self._compiling_since is not None:  # Times and speeds leave compilation out.
            cpu.release_compiler_memory()
            self._clock += time.monotonic() - self._compiling_since
        last = self.step == train.steps
        evaluates = bool(train.eval_every) and self.step % (train.eval_every or 1) == 0
        saves = last or self.step % train.checkpoint_every == 0
        # Reading one step behind means that the devices always have the next one queued.
        self._read_metrics(leave=0 if evaluates or saves else 1)
        if self.result is None and saves:
            self.save()
        if self.result is None and last:
            self._finish()

    def save(self) -> None:
        """Writes a checkpoint of the present step, unless there is one or nothing to keep."""
        self._read_metrics(leave=0)
        if self.result is not None or self.step == self._saved:
            return
        with hosts.together():
            if self._log:
                self._log.flush()
        self._checkpoints.save(self.step, _items(self.state), dataclasses.asdict(self._tally))
        self._saved = self.step
        if not self._alone:  # A study compares times, and its runs wait for each other to save.
            self._clock = time.monotonic()

    def _ends_damaged(self) -> bool:
        """Whether a finished run has since lost its final weights, and must make them again."""
        if self.result is None or self.result["status"] != "finished":
            return False
        with contextlib.closing(Checkpoints(self.folder.checkpoints)) as stored:
            like = self.program.abstract_state.params
            return stored.sound_params(self.result["step"], like) is None

    def _restore(self) -> None:
        abstract = self.program.abstract_state
        self.step, trees, info = self._checkpoints.restore_newest(_items(abstract))
        rest = dataclasses.replace(abstract, params=None)
        leaves = [trees["optimizer"][path] for path in by_path(rest)]
        self.state = jax.tree.unflatten(jax.tree.structure(rest), leaves)
        self.state = dataclasses.replace(self.state, params=trees["params"])
        self._tally = RunCounters(**info)
        logger.info("Resuming %s from step %d.", self.name, self.step)

    def _start(self) -> None:
        config, initial = self.job.config, self.job.initial
        like = self.program.abstract_state.params
        given = distribute(initial, {name: like[name] for name in initial})
        self.state = self.program.start(config.seed, config.optimizer.learning_rate, given)

    def _read_metrics(self, leave: int) -> None:
        tally, train = self._tally, self._train
        while len(self._unread) > leave and self.result is None:
            metrics = jax.device_get(self._unread.popleft())
            step = self.step - len(self._unread)
            now = time.monotonic()
            tally.seconds, self._clock = tally.seconds + (now - self._clock) / self._among, now
            tally.tokens += int(metrics["tokens"])
            if metrics["skipped"]:
                tally.skipped += 1
                tally.skipped_in_a_row += 1
                if tally.skipped == 1:
                    logger.warning("%s: step %d was not finite, and was skipped.", self.name, step)
            else:
                tally.skipped_in_a_row = 0
                tally.loss_sum += float(metrics["loss"]) * float(metrics["weight"])
                tally.weight += float(metrics["weight"])
            evaluates = bool(train.eval_every) and step % (train.eval_every or 1) == 0
            diverged = tally.skipped_in_a_row >= min(train.max_skipped, max(train.steps - 1, 1))
            if step % train.log_every == 0 or step == train.steps or evaluates or diverged:
                self._write_row(step, float(metrics["gradient_norm"]), evaluates and not diverged)
            if diverged:
                self._conclude("diverged", step - tally.skipped_in_a_row + 1, {})

    def _write_row(self, step: int, gradient_norm: float, evaluates: bool) -> None:
        tally, config = self._tally, self.job.config
        seconds, tokens, before = self._last_row
        elapsed = max(tally.seconds - seconds, 1e-9)
        share = schedule(config.optimizer, config.train.steps, max(step - 1 - tally.skipped, 0))
        row = {
            "step": step,
            "loss": tally.loss_sum / tally.weight if tally.weight else math.nan,
            "learning_rate": config.optimizer.learning_rate * float(share),
            "gradient_norm": gradient_norm,
            "skipped": tally.skipped,
            "tokens_per_second": (tally.tokens - tokens) / elapsed,
        }
        left = elapsed / (step - before) * (config.train.steps - step)
        self._display.update(
            self.name, step, config.train.steps, row["loss"], row["tokens_per_second"], left
        )
        if evaluates:
            total, weight = self.job.task.total_loss(
                self.state.params, "valid", self.program.sharder
            )
            row["valid_loss"] = total / weight if weight else math.nan
            self._clock = time.monotonic()
        tally.loss_sum = tally.weight = 0.0
        self._last_row = (tally.seconds, tally.tokens, step)
        if self._log:
            self._log.add(row)

    def _finish(self) -> None:
        train, task, params = self._train, self.job.task, self.state.params
        self._display.status(self.name, self.step, train.steps, "evaluating")
        if train.average_checkpoints > 1:
            like = self.program.abstract_state.params
            params = results.average_weights(self.folder, self._checkpoints, train, like)
        splits: list[str] = [name for name in ("valid", "test") if name in task.corpus.splits]
        scores = {name: task.evaluate(params, name, self.program.sharder) for name in splits}
        if all(math.isfinite(score["loss"] or 0) for score in scores.values()):
            self._conclude("finished", self.step, scores)
        else:
            self._conclude("diverged", self.step, {})

    def _conclude(self, status: str, step: int, scores: dict[str, Any]) -> None:
        self._checkpoints.wait()
        self.result = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "step": step,
            "parameters": self.program.parameters,
            "valid": scores.get("valid"),
            "test": scores.get("test"),
            "tokens": self._tally.tokens,
            "seconds": self._tally.seconds,
            "skipped_steps": self._tally.skipped,
            "replanned": self.folder.manifest().replanned,
            "data_hashes": self.job.task.corpus.hashes,
            "data_notes": self.job.task.corpus.notes,
        } | results.environment(self.program.mesh)
        with hosts.together():
            if self._log:
                self._log.flush()
                if self._alone:
                    results.write_figures(self.folder, self.job.task, self._log.rows, self.result)
                files.write_json(self.folder.path / "result.json", self.result)


def _items(state: TrainState) -> dict[str, Any]:
    return {"params": state.params, "optimizer": by_path(dataclasses.replace(state, params=None))}
