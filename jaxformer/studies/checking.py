"""From prepared variants to their outline: each is keyed by what it computes, and probed."""

import dataclasses
import logging
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from jax.sharding import Mesh

from jaxformer.analysis.costs import kv_cache_bytes
from jaxformer.config import RunConfig, Settings, to_dict
from jaxformer.config.files import flatten
from jaxformer.config.study import LEARNING_RATE, Study, place_of
from jaxformer.data.cache import digest
from jaxformer.planning.fairness import unasked_differences
from jaxformer.planning.leaks import find_leak
from jaxformer.runs import files
from jaxformer.runs.folder import chosen, identity
from jaxformer.studies.expansion import Choice, Expanded
from jaxformer.studies.outline import Setup, Size, Variant, slug, where
from jaxformer.studies.programs import Program, release_programs
from jaxformer.studies.progress import StudyProgress
from jaxformer.studies.scores import unequal_overlap
from jaxformer.training.key import Trace, trace_run
from jaxformer.training.loop import compilation

logger = logging.getLogger(__name__)

# A single run may change these when it resumes, but a table must not mix them.
_FIXED_IN_A_STUDY = ("train.steps", "train.micro_batches", "decoding.", "runtime.precision")
# The traces of this many programs are kept for the workers, which saves tracing them again.
_MOST_TRACED = 12


@dataclasses.dataclass
class Checker:
    """Outlines one size after another. By the key of each setup, it keeps its program and trace.

    compiling: if it is a list, each sound variant's step begins to compile, and is added to it.
    """

    study: Study
    metric: str
    progress: StudyProgress
    compiling: list[Future[Any]] | None = None
    programs: dict[str, Program] = dataclasses.field(default_factory=dict)
    traces: dict[str, Trace] = dataclasses.field(default_factory=dict)
    _leaks: dict[str, str | None] = dataclasses.field(default_factory=dict)
    _keys: dict[str, str] = dataclasses.field(default_factory=dict)
    _begun: set[tuple[str, Mesh]] = dataclasses.field(default_factory=set)

    def identity(self, config: RunConfig, hashes: dict[str, str]) -> str:
        """A hash of the settings and data that decide a run's row, but for its seed and rate."""
        return _identity(config, hashes, self.study.varied_keys)

    def outline(self, size: Expanded, smallest: Expanded, beyond: str | None = None) -> Size:
        """The size as plain data."""
        variants = []
        for done, name in enumerate(size.variants):
            self.progress.checking(done, len(size.variants))
            variants.append(self._variant(size, name, smallest, carries=beyond is None))
        self.progress.checking(len(variants), len(variants))
        task = size.baseline.run.task
        references = task.references(self.study.config.split).items()
        scores = {name: own[self.metric] for name, own in references if self.metric in own}
        notes = [note for _, own in size.programs() for note in own.run.task.corpus.notes]
        notes = [*dict.fromkeys(notes), *_repeated_data(size)]
        base = to_dict(size.base.config)
        return Size(size.name, size.changes, base, variants, files.finite(scores), notes, beyond)

    def _variant(self, size: Expanded, name: str, smallest: Expanded, carries: bool) -> Variant:
        choices, study = size.variants[name], self.study
        run, control = choices[0].program.run, size.study.control_of(name)
        setups = [self._setup(name, choice) for choice in choices]
        invalid = next(filter(None, (self._leaks[setup.key] for setup in setups)), None)
        other = size.variants[control][0].program if control else None
        if other and not invalid:
            invalid = unequal_overlap(run.task, other.run.task, self.metric, study.config.split)
        if invalid:
            logger.warning("%s: %s It is not trained.", place_of(size.name, name), invalid)
        else:
            self._compile_ahead(choices[0].program, self.traces[setups[0].key])
        warnings, unsound, rates = [], [], study.rates_of(name)
        if control and other and not invalid:
            warnings = unasked_differences(*choices[0].program.peek(), *other.peek(), control)
            if bool(rates) != bool(study.rates_of(control)):
                fixed, tuned = (control, name) if rates else (name, control)
                warnings.append(
                    f"{fixed} sets its own learning rate, while that of {tuned} was tuned. To "
                    f"tune both, set tune.{LEARNING_RATE}=auto."
                )
            for held_out in run.task.sets:
                if why := unequal_overlap(run.task, other.run.task, f"{held_out}.", "valid"):
                    unsound.append(held_out)
                    warnings.append(f"It gets no verdict on {held_out}. {why}")
            for warning in warnings:
                logger.warning("%s: %s", place_of(size.name, name), warning)
        carries = carries and size is not smallest and not study.config.sweep_each_size
        carries = carries and _rate_carries(smallest.variants[name][0].program, choices[0].program)
        return Variant(
            name=name,
            changes=size.study.variants[name],
            against=size.study.against.get(name),
            setups=setups,
            learning_rate=run.config.optimizer.learning_rate,
            rates=rates,
            rate_from=smallest.name if carries and rates else None,
            invalid=invalid,
            bound=run.config.model.objective
            if run.task.is_bound(where(self.metric, "")[1])
            else None,
            warnings=warnings,
            invalid_sets=unsound,
        )

    def _compile_ahead(self, program: Program, trace: Trace) -> None:
        """Checks are Python's work and take one core, so the others would stand idle."""
        if self.compiling is None or not program.traced:
            return
        run, compiled = program.traced
        if (trace.lowered, compiled.mesh) not in self._begun:  # Else JAX's cache will have it.
            self._begun.add((trace.lowered, compiled.mesh))
            self.compiling += compilation.start(compiled, run, run.config.train.steps)

    def _setup(self, name: str, choice: Choice) -> Setup:
        program, budget = choice.program, choice.program.budget
        run, compiled = program.peek()
        trace = trace_run(run, compiled)
        mark = digest([self.identity(run.config, run.hashes), trace.program, trace.tokens])[:16]
        key = self._keys.setdefault(mark, f"{slug(name)}/{mark}")  # Twins share their runs.
        if key not in self.programs:
            self.programs[key], self.traces[key] = program, trace
            self._leaks[key] = find_leak(run, compiled)
        if len(self.programs) > _MOST_TRACED or self.programs[key] is not program:
            program.traced = None
            release_programs()
        settings = flatten(to_dict(run.config))
        del settings["seed"]
        return Setup(
            key=key,
            values=choice.values,
            settings=settings,
            budget_changes=choice.budget_changes,
            kv_cache_bytes=kv_cache_bytes(run.task.model),
            **{n: getattr(budget, n) for n in ("steps", "parameters", "tokens", "epochs")},
            flops_per_token=budget.flops_per_token,
        )


def _identity(config: RunConfig, hashes: dict[str, str], varied: Collection[str]) -> str:
    also: Settings = {
        key: value
        for key, value in chosen(config).items()
        if key.startswith(_FIXED_IN_A_STUDY)
        or (key in varied and key.startswith(("runtime.", "mesh.", "train.")))
    }
    return digest(identity(config, hashes) | also | {"seed": None, LEARNING_RATE: None})


def _rate_carries(small: Program, large: Program) -> bool:
    """Whether muP and CompleteP cover every way in which the model has grown."""
    before, after = small.run.config.model, large.run.config.model
    if (before.base_width, before.base_layers) != (after.base_width, after.base_layers):
        return False
    covered = (after.base_width or after.width == before.width) and (
        after.base_layers or after.layers == before.layers
    )
    return bool(covered and (after.base_width or after.base_layers))


def _repeated_data(size: Expanded) -> list[str]:
    epochs, name = max((own.budget.epochs, name) for name, own in size.programs())
    if epochs <= 1.005:
        return []
    where = "" if size.name is None else f" at the size {size.name}"
    return [
        f"Runs{where} repeat their training data, for up to {epochs:,.3g} epochs "
        f"({name}). A verdict may then reflect overfitting, and not hold for fresh data."
    ]
