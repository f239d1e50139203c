"""Reads the runs that a plan names, and makes results.json of those that have ended."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from etils import epath

from jaxformer.config.study import TUNING_SEED
from jaxformer.errors import InputError, suggest
from jaxformer.runs.metrics import read_rows
from jaxformer.studies import summary
from jaxformer.studies.budgets import missed_budget
from jaxformer.studies.looks import Look, looks_note
from jaxformer.studies.plan import Plan, PlannedVariant, as_json
from jaxformer.studies.statistics import Rules
from jaxformer.studies.stored_runs import read_result

logger = logging.getLogger(__name__)

# The whole range of each metric that moves in steps, of about one example's worth.
METRIC_RANGES = {"accuracy": 1, "macro_f1": 1, "bleu": 100, "chrf": 100}
Result = dict[str, Any]


def score(result: Result, split: str, metric: str) -> float | None:
    """A run's metric, or None if it diverged."""
    return result[split][metric] if result["status"] == "finished" else None


class StudyRuns:
    """The runs of a plan that have ended, as they are on disk now."""

    def __init__(self, root: epath.Path, plan: Plan) -> None:
        self._root, self._plan = root, plan
        self._results: dict[str, Result] = {}
        self._read(path for variant in plan.variants for path in variant.tuning_runs)
        self._read(path for variant in plan.variants for path in self.paths(variant).values())
        scored = (r[plan.split] for r in self._results.values() if r["status"] == "finished")
        examples = next((split["examples"] for split in scored), 1)
        resolution = METRIC_RANGES.get(plan.metric, 0) / examples
        self._rules = Rules(plan.higher_is_better, plan.margin, resolution, plan.max_seeds)

    def sweep(self, variant: PlannedVariant) -> dict[float, float | None]:
        """The validation score at each rate that has been tried."""
        tried = zip(self._plan.learning_rates, variant.tuning_runs, strict=True)
        return {
            rate: score(self._results[path], "valid", self._plan.metric)
            for rate, path in tried
            if path in self._results
        }

    def learning_rate(self, variant: PlannedVariant) -> float | None:
        """The rate of the variant's seeds. None until its sweep ends, or if every rate diverged."""
        if not self._plan.learning_rates:
            return variant.learning_rate
        sweep = self.sweep(variant)
        ended = len(sweep) == len(self._plan.learning_rates)
        return summary.best_rate(sweep, self._plan.higher_is_better) if ended else None

    def paths(self, variant: PlannedVariant) -> dict[int, str]:
        """Where the variant's run for each seed is or will be, once it has a learning rate."""
        if (rate := self.learning_rate(variant)) is None:
            return {}
        chosen = variant.runs[(self._plan.learning_rates or [rate]).index(rate)]
        return dict(zip(self._plan.seeds, chosen, strict=True))

    def wanted(self) -> dict[str, list[int]]:
        """The seeds that each variant must have, as far as the runs so far can tell."""
        plan = self._plan
        control = summary.controls({variant.name: variant.against for variant in plan.variants})
        families = summary.families(control, plan.grid, {v.name: v.changes for v in plan.variants})
        scores = {variant.name: self._scores(variant) for variant in plan.variants}
        return summary.seeds_wanted(scores, families, plan.seeds, self._rules)

    def missing(self) -> dict[str, list[int]]:
        """The wanted seeds that have no result yet."""
        wanted = self.wanted()
        scores = {variant.name: self._scores(variant) for variant in self._plan.variants}
        return {name: [s for s in wanted[name] if s not in scores[name]] for name in wanted}

    def unsettled(self) -> list[str]:
        """The variants that may yet need a seed that they lack, whatever the missing runs show."""
        lacking = [self._plan.seeds.index(seeds[0]) for seeds in self.missing().values() if seeds]
        # Comparisons advance together, so one that ended before the first gap has ended for good.
        gap = min(lacking, default=len(self._plan.seeds))
        return [name for name, seeds in self.wanted().items() if len(seeds) > gap]

    def left(self) -> dict[str, int]:
        """How many runs each variant has yet to train, those of its own sweep included."""
        missing, rates = self.missing(), len(self._plan.learning_rates)
        return {
            v.name: len(missing[v.name]) + (0 if v.rate_from else rates - len(self.sweep(v)))
            for v in self._plan.variants
        }

    def results(self, looks: list[Look], folder: str, baseline: str | None = None) -> Result:
        """The content of results.json, for `folder`. With `baseline`, all are set against that."""
        plan, wanted = self._plan, self.wanted()
        missing = sum(map(len, self.missing().values()))
        variants = [self._variant_runs(variant, wanted[variant.name]) for variant in plan.variants]
        variants = _with_budget_warnings(variants, plan.equal)
        notes = [*plan.notes, looks_note(looks, len(variants) - 1)]
        if baseline is not None:
            variants = _against(variants, baseline)
            notes.append(
                f"Every variant is set against {baseline} here, a choice made after the study "
                "began. The error rates do not allow for trying several baselines."
            )
        variants = _with_rate_warnings(variants)
        seeds = max(wanted.values(), key=len)
        replay = baseline is None and not missing
        return as_json(
            {
                "name": plan.name,
                "metric": plan.metric,
                "higher_is_better": plan.higher_is_better,
                "split": plan.split,
                "seeds": seeds,
                "max_seeds": plan.max_seeds,
                "tuning_seed": TUNING_SEED if plan.learning_rates else None,
                "margin": plan.margin,
                "equal": plan.equal,
                "tokens_per_parameter": plan.tokens_per_parameter,
                "missing_runs": missing,
                "folder": folder,
                "looks": [look.seeds for look in looks],
                **summary.summarise(variants, self._rules, seeds, grid=plan.grid, replay=replay),
                "size": plan.size,
                **{key: [] for key in ("sizes", "scaling", "predictions")},
                "references": plan.references,
                "notes": [note for note in notes if note],
                "base": plan.base,
                "command": plan.command,
                "environment": plan.environment,
            }
        )

    def any_ended(self) -> bool:
        """Whether there is anything to report."""
        return bool(self._results)

    def _read(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                if result := read_result(self._root / path):
                    self._results[path] = result
            except InputError as error:
                logger.warning("%s It is left out; `jaxformer ablate` trains it again.", error)

    def _scores(self, variant: PlannedVariant) -> dict[int, float | None]:
        plan, sweep = self._plan, self.sweep(variant)
        if sweep and len(sweep) == len(plan.learning_rates) and set(sweep.values()) == {None}:
            return dict.fromkeys(plan.seeds)  # Every rate diverged, so no seed is tried.
        return {
            seed: score(self._results[path], plan.split, plan.metric)
            for seed, path in self.paths(variant).items()
            if path in self._results
        }

    def _variant_runs(self, variant: PlannedVariant, seeds: list[int]) -> summary.VariantRuns:
        scores = self._scores(variant)
        paths = self.paths(variant)
        runs = [self._record(s, scores[s], paths.get(s)) for s in seeds if s in scores]
        ended = [self._results[run.path] for run in runs if run.path]
        return summary.VariantRuns(
            name=variant.name,
            changes=variant.changes,
            parameters=variant.parameters or next((r["parameters"] for r in ended), None),
            flops_per_token=variant.flops_per_token,
            kv_cache_bytes=variant.kv_cache_bytes,
            steps=variant.steps,
            learning_rate=self.learning_rate(variant) or variant.learning_rate,
            runs=runs,
            against=variant.against,
            sweep=self.sweep(variant),
            failed_checks=variant.failed_checks,
            warnings=[*variant.warnings, *_mixed_hardware(ended)],
            budget_changes=variant.budget_changes,
            epochs=variant.epochs,
            rate_from=variant.rate_from,
        )

    def _record(self, seed: int, value: float | None, path: str | None) -> summary.RunRecord:
        if path is None:
            return summary.RunRecord(seed, value, 0.0)
        result, rows = self._results[path], read_rows(self._root / path)

        def curve(key: str) -> summary.Curve:
            return [(row["step"], row[key]) for row in rows if row.get(key) is not None]

        valid = "valid_loss" if self._plan.base["train"]["eval_every"] else "valid_sample_loss"
        return summary.RunRecord(
            seed=seed,
            value=value,
            seconds=result["seconds"],
            path=path,
            tokens=result["tokens"],
            skipped_steps=result["skipped_steps"],
            curve=curve("loss"),
            valid_curve=curve(valid),
        )


def _against(variants: list[summary.VariantRuns], baseline: str) -> list[summary.VariantRuns]:
    names = [variant.name for variant in variants]
    if baseline not in names:
        raise InputError(f"The study has no variant {baseline!r}. {suggest(baseline, names)}")
    ordered = sorted(variants, key=lambda variant: variant.name != baseline)
    return [dataclasses.replace(variant, against=None) for variant in ordered]


def _with_budget_warnings(
    variants: list[summary.VariantRuns], equal: str
) -> list[summary.VariantRuns]:
    if equal not in ("tokens", "flops"):
        return variants

    def spent(variant: summary.VariantRuns) -> float | None:
        tokens = [run.tokens for run in variant.runs if run.value is not None]
        each = (variant.flops_per_token or 0) if equal == "flops" else 1
        return each * sum(tokens) / len(tokens) if tokens else None

    return [
        dataclasses.replace(
            v, warnings=v.warnings + missed_budget(equal, spent(v), spent(variants[0]))
        )
        for v in variants
    ]


def _with_rate_warnings(variants: list[summary.VariantRuns]) -> list[summary.VariantRuns]:
    """Two rates that score alike in a short run can be far apart in a long one."""
    control = summary.controls({variant.name: variant.against for variant in variants})
    named = {variant.name: variant for variant in variants}

    def warned(own: summary.VariantRuns) -> summary.VariantRuns:
        other = named.get(control.get(own.name) or "", own)
        if own.learning_rate == other.learning_rate or not (own.rate_from or other.rate_from):
            return own
        warning = (
            f"Its learning rate is {own.learning_rate:g} and its control's {other.learning_rate:g}"
            f", from the sweep at the size {own.rate_from or other.rate_from}. muP does not carry "
            "a rate to a longer training, so the rates may explain the difference. To find out, "
            "set sweep_each_size=true."
        )
        return dataclasses.replace(own, warnings=[*own.warnings, warning])

    return list(map(warned, variants))


def _mixed_hardware(results: list[Result]) -> list[str]:
    platforms = sorted({result["hardware"]["platform"] for result in results})
    if len(platforms) < 2:
        return []
    return [
        f"Its runs were trained on different hardware ({', '.join(platforms)}), where the "
        "automatic precision and micro-batches differ."
    ]
