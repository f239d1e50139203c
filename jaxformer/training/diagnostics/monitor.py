"""Decides when a run's layers are read: at an interval, and in a replay of any trouble.

The log holds each reading as `QUANTITY/LAYER`, where a layer is named as in `decoder.3`,
`embedding` or `head`. A reading comes from a program of its own, which repeats that step and
discards the result. So the run's weights, its key and its attention kernel stay as they are.

weight_norm, gradient_norm, update_norm: the L2 norm of the layer's weights that train, of their
    gradient before clipping, and of what the optimizer adds to them. With LoRA these are the
    adapters.
activation_rms: the root mean square of a token's stream after the layer, averaged over real tokens.
attention_logit: the largest score that the softmax sees, after any cap, bias and mask. It is found
    in blocks, so memory is linear in the length.

A layer that runs several times gives its largest value. A plug-in has an `attention_logit` if it
calls `dot_product_attention` or `attend` outside any `vmap` or `scan` of its own. A whole model has
norms for each of its modules, and counts as one layer for the other two.

At its first spike and at a divergence, a run replays the steps since an earlier checkpoint on a
second state, and reads up to 40 of them. It then warns, adds the incident to `incidents` in
`result.json`, and with `auto` is read from then on, every twentieth of its length or more often.

A replay needs a checkpoint or the start within 1,000 steps, and room for the second state. It
counts only if it ends as the run did, which a GPU's rounding may prevent. Otherwise `replayed` is
false, and the explanation rests on the regular readings and on one of the present weights.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxformer.data.batches import TrainBatches
from jaxformer.distributed import cpu, hosts
from jaxformer.runs import files
from jaxformer.runs.checkpoints import Checkpoints, saved_steps
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.lease import Lease
from jaxformer.runs.metrics import MetricsLog, Row
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.diagnostics import incidents
from jaxformer.training.diagnostics.probe import as_row
from jaxformer.training.loop import compilation
from jaxformer.training.loop.hooks import restore
from jaxformer.training.loop.meter import Meter
from jaxformer.training.loop.prefetch import Prefetcher
from jaxformer.training.prepared_run import PreparedRun
from jaxformer.training.step import TrainState

logger = logging.getLogger(__name__)

# `auto` may spend 1% of the time on readings, which take up to two steps each, and 2% on compiling.
_AUTO_EVERY, _COMPILING_SHARE = 200, 0.02
# The step may have come from a cache, so the probe is taken to need this long at least.
_CPU_COMPILE_SECONDS, _ACCELERATOR_COMPILE_SECONDS = 10, 60
_MOST_REPLAYED = 1000
# By how much a matrix multiplies the size of its input. It starts below 1.
_LARGE_GAIN = 5
# Over this many targets, the loss of an untrained model hardly depends on the batch.
_STEADY_TARGETS = 256
# Spikes this close to an earlier one are part of it. A replay also tries to start this early.
_APART = 100

_HEADLINES = {
    "loss_spike": "The loss spiked",
    "gradient_spike": "The gradient norm spiked",
    "large_logits": f"An attention logit was above {incidents.LARGE_LOGIT:,.0f}",
    "diverged": "The run diverged",
}


@dataclasses.dataclass
class Monitor:
    """One run's diagnostics. All its hosts make the same calls, and none changes its state."""

    run: PreparedRun
    compiled: CompiledStep
    folder: RunFolder
    checkpoints: Checkpoints
    log: MetricsLog | None
    lease: Lease | None
    meter: Meter
    name: str
    start: int
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self._on = self.run.config.train.diagnostics_every is not None
        self._opened, self._start_up = time.monotonic(), 0.0
        self._is_long: bool | None = None
        self._met: set[Any] = set()
        self._unlogged: dict[int, Row] = {}
        # Readings beyond the step that the run goes on from are of work that was lost.
        stored = files.read_json(self.folder.path / "diagnostics.json") if self.log else None
        self._extra = [row for row in stored or () if row["step"] <= self.start]

    @functools.cached_property
    def _batches(self) -> TrainBatches:
        return self.run.train_batches(self.compiled.sharder.shards)

    def before(self, step: int, state: TrainState, batch: Any) -> None:
        """Reads the step that is about to consume `state`, if it is due."""
        self._start_up = self._start_up or time.monotonic() - self._opened
        if self._on and (self._is_due(step) or self._ends_oddly(step, state)):
            with self._off_the_clock(state):
                self._unlogged[step] = self._read(state, batch)

    def reading(self, step: int) -> Row:
        """What that step's row of the log gains."""
        return self._unlogged.pop(step, {})

    def after(self, step: int, metrics: dict[str, Any], reading: Row, live: TrainState) -> None:
        """Looks for trouble in a step that has been logged. `live` may be one step further."""
        counters, earlier = self.meter.counters, self.meter.counters.incidents
        if not self._on or metrics["skipped"] or not metrics["weight"]:
            return
        now = [float(metrics["loss"]), float(metrics["gradient_norm"])]
        counters.first_step = counters.first_step or now
        counters.recent_steps = [*counters.recent_steps[1 - incidents.WINDOW :], now]
        chance = not self.run.config.init_from and metrics["weight"] >= _STEADY_TARGETS
        kind = incidents.spike(counters.first_step, counters.recent_steps, chance)
        spikes = [each["step"] for each in earlier if each["kind"].endswith("_spike")]
        if kind and not (spikes and step < spikes[-1] + _APART):
            began = step - incidents.SPIKE_STEPS + 1
            self._explain(kind, began, live, None if spikes else (step, now))
        elif reading and all((e["largest_logit"] or 0) <= incidents.LARGE_LOGIT for e in earlier):
            top = incidents.largest_logit([reading | {"step": step}])
            if top and top["value"] > incidents.LARGE_LOGIT:
                self._explain("large_logits", step, None, None)

    def diverged(self, step: int, live: TrainState) -> None:
        """Explains a run that was skipped from `step` on, or whose final scores are not finite."""
        counters = self.meter.counters
        if self._on:
            skipped = counters.skipped_in_a_row or not counters.recent_steps
            seen = [math.nan, math.nan] if skipped else counters.recent_steps[-1]
            self._explain("diverged", step, live, (step, seen))

    def summary(self) -> dict[str, Any]:
        """The entries of result.json. It also draws the figure."""
        self._store()
        top = hosts.exchange(incidents.largest_logit(self._readings()))[0]
        return {"incidents": self.meter.counters.incidents, "largest_attention_logit": top}

    def _is_due(self, step: int) -> bool:
        train, counters = self.run.config.train, self.meter.counters
        if isinstance(train.diagnostics_every, int):
            return step % train.diagnostics_every == 0
        # After an incident the probe is paid for, and the rest of the run is worth a closer look.
        every = min(_AUTO_EVERY, train.steps / 20) if counters.incidents else _AUTO_EVERY
        # Only at steps that the log has anyway, so that its other numbers stay as they are.
        if step % (train.log_every * math.ceil(every / train.log_every)):
            return step == train.steps and bool(counters.incidents or self._is_long)
        if self._is_long is None:
            least = _CPU_COMPILE_SECONDS if self.compiled.on_cpu else _ACCELERATOR_COMPILE_SECONDS
            compiling = max(self._start_up, least) * len(self._batches.shapes)
            left = counters.seconds / step * (train.steps - step)
            self._is_long = not hosts.anywhere(compiling > _COMPILING_SHARE * left)
        return self._is_long or bool(counters.incidents)

    def _ends_oddly(self, step: int, state: TrainState) -> bool:
        """Whether the last step finds weights far beyond their scale, which compiles nothing.

        At too high a learning rate, logits can grow without any spike.
        """
        config = self.run.config
        if (
            step < config.train.steps
            or config.train.diagnostics_every != "auto"
            or config.init_from
        ):
            return False
        specs = jax.tree.leaves(self.compiled.tuning.trained)
        gains = (
            np.asarray(x.addressable_data(0)).std(dtype=float) * x.shape[-2] ** 0.5
            for x, spec in zip(jax.tree.leaves(state.params), specs, strict=True)
            if spec.role == "hidden" and spec.is_matrix
        )
        with self._off_the_clock(state):
            return hosts.anywhere(any(gain > _LARGE_GAIN for gain in gains))

    @contextlib.contextmanager
    def _off_the_clock(self, live: TrainState | None) -> Iterator[None]:
        jax.block_until_ready(live)  # A step that is still running counts.
        with self.meter.paused():
            yield

    def _read(self, state: TrainState, batch: Any) -> Row:
        """Empty if the run is told to stop while the probe compiles, or if the probe fails."""
        probe, shapes = self.compiled.probe, tuple(x.shape for x in batch.values())
        try:
            if shapes not in self._met:
                if not compilation.finishes(probe.lower(state, batch), self.stop):
                    return {}
                cpu.release_compiler_memory()
                self._met.add(shapes)
            return as_row(probe(state, batch), self.compiled.model)
        except Exception as error:  # Such as too little memory, which must not cost the run.
            logger.warning("%s: diagnostics failed, and are now off. %r", self.name, error)
            self._on = False
            return {}

    def _explain(self, kind: str, step: int, live: TrainState | None, until: Any) -> None:
        """until: the last step to replay, with the loss and the gradient norm that it had."""
        with self._off_the_clock(live):
            self.checkpoints.wait()
            live = None if hosts.anywhere(self.stop.is_set()) else live
            rows = self._replay(live, *until) if live and until else []
            replayed = bool(rows)
            if live and self._on and not replayed:
                done, sharder = int(live.step), self.compiled.sharder
                reading = self._read(live, sharder.put(self._batches.batch(done, sharder.rows)))
                rows = [{"step": done + 1} | reading] if reading else []
            self._extra = _merged(self._extra, files.finite(rows))
            # A divergence shows only after more steps, whose readings add nothing to a replay's.
            known = [row for row in self._readings() if not replayed or row["step"] <= until[0]]
            found = hosts.exchange(files.finite(incidents.explanation(known, step)))[0]
            if until and not replayed:
                found["message"] += " The steps before it could not be replayed."
            found = {"kind": kind, "step": step, "replayed": replayed} | found
            self.meter.counters.incidents.append(found)
            if self.log:
                words = self.name, _HEADLINES[kind], step, found["message"]
                logger.warning("%s: %s at step %d. %s", *words)
            if kind != "diverged":  # Its summary comes next.
                self._store()

    def _replay(self, live: TrainState, last: int, seen: list[float]) -> list[Row]:
        """Readings of a second state, trained up to `last`. Empty unless it ends as the run did."""
        rows, compiled = [], self.compiled
        try:
            if not (start := self._rewind(live, last)):
                return []
            done, state = start
            logger.info(
                "%s: replaying steps %d to %d, to read each layer.", self.name, done + 1, last
            )
            wanted = {*np.linspace(done + 1, last, 24, dtype=int), *range(last - 15, last)}
            with contextlib.closing(Prefetcher(self._batches, compiled.sharder, done)) as batches:
                for step in range(done + 1, last + 1):
                    batch = next(batches)
                    reading = self._read(state, batch) if step in wanted else {}
                    if not self._on or hosts.anywhere(self.stop.is_set()):
                        return []
                    state, metrics = compiled.step(state, batch)
                    now = [float(metrics[name]) for name in ("loss", "gradient_norm")]
                    rows += [{"step": step, "loss": now[0]} | reading] if reading else []
        except Exception as error:
            logger.warning("%s: the replay failed. %r", self.name, error)
            return []
        # An accelerator does not repeat its rounding, and a resume may have changed the schedule.
        now = [math.nan, math.nan] if metrics["skipped"] else now
        return rows if np.isclose(now, seen, rtol=[0.05, 0.5], equal_nan=True).all() else []

    def _rewind(self, live: TrainState, last: int) -> tuple[int, TrainState] | None:
        """A step before `last` and its state, if one is near enough and there is room for it."""
        run, compiled, trunk = self.run, self.compiled, self.run.trunk
        sources = dict.fromkeys(saved_steps(self.folder.checkpoints), self.folder)
        sources = ({trunk.step: trunk.folder} if trunk else {0: self.folder}) | sources
        near = hosts.exchange([step for step in sources if 0 < last - step <= _MOST_REPLAYED])[0]
        if not near or hosts.anywhere(not _has_room(live)):
            return None
        step = max((step for step in near if step <= last - _APART), default=min(near))
        rate = run.config.optimizer.learning_rate
        if not step:
            return 0, compiled.start(run.config.seed, rate, compiled.place(run.initial))
        state = restore(Checkpoints(sources[step].checkpoints), compiled.abstract_state, step)[1]
        state = dataclasses.replace(state, frozen=jax.tree.map(jnp.copy, live.frozen))
        return step, compiled.with_numbers(state, rate)

    def _readings(self) -> list[Row]:
        """All that were logged or replayed, in order. They are whole only where the log is."""
        rows = self.log.rows if self.log else []
        logged = [row for row in rows if any(key.startswith("weight_norm/") for key in row)]
        return _merged(logged, self._extra)

    def _store(self) -> None:
        """Writes the figure, and the readings that the log lacks."""
        with hosts.together():
            if (
                self.log
                and (readings := self._readings())
                and (not self.lease or self.lease.held())
            ):
                from jaxformer.reports.run_figures import layer_readings
                from jaxformer.reports.style import png_bytes

                rows, found = _merged(self.log.rows, readings), self.meter.counters.incidents
                figure = layer_readings(rows, list(incidents.series(readings)), found)
                files.write(self.folder.path / "diagnostics.png", png_bytes(figure, dpi=110))
                if found:
                    files.write_json(self.folder.path / "diagnostics.json", self._extra)


def _merged(old: list[Row], new: list[Row]) -> list[Row]:
    return sorted({row["step"]: row for row in old + new}.values(), key=lambda row: row["step"])


def _has_room(state: TrainState) -> bool:
    """Whether a second state fits beside the most memory that training has used, twice over."""
    shards = [shard for leaf in jax.tree.leaves(state) for shard in leaf.addressable_shards]
    size, devices = sum(shard.data.nbytes for shard in shards), {shard.device for shard in shards}
    if stats := shards[0].device.memory_stats():
        return 2 * size / len(devices) < stats["bytes_limit"] - stats["peak_bytes_in_use"]
    return 2 * size < psutil.virtual_memory().available
