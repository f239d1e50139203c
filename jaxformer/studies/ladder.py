"""The runs of all of a study's sizes, and results.json for them together."""

from typing import Any

import numpy as np
from etils import epath

from jaxformer.studies import scaling
from jaxformer.studies.looks import Look, with_look
from jaxformer.studies.plan import Plan, as_json
from jaxformer.studies.results import METRIC_RANGES, Result, StudyRuns
from jaxformer.studies.statistics import Rules

_OF_A_SIZE = ("base", "seeds", "missing_runs", "variants", "effects", "references", "notes")


class LadderRuns:
    """One `StudyRuns` for each size, smallest first. A study without `sizes` has only one."""

    def __init__(self, root: epath.Path, plans: list[Plan]) -> None:
        self._plans = plans
        self.sizes = [StudyRuns(root, plan) for plan in plans]

    def missing(self) -> int:
        """How many wanted runs have no result yet."""
        return sum(len(seeds) for runs in self.sizes for seeds in runs.missing().values())

    def any_ended(self) -> bool:
        """Whether there is anything to report."""
        return any(runs.any_ended() for runs in self.sizes)

    def looks(self, earlier: list[Look]) -> list[Look]:
        """The folder's looks, with this one if the study has ended."""
        if self.missing():
            return earlier
        seeds = max((own for runs in self.sizes for own in runs.wanted().values()), key=len)
        return with_look(earlier, Look(seeds, self._plans[0].max_seeds))

    def results(self, looks: list[Look], folder: str, baseline: str | None = None) -> Result:
        """The content of results.json. Its top level is the largest size that has ended."""
        each = [runs.results(looks, folder, baseline) for runs in self.sizes]
        if self._plans[0].size is None:
            return each[0]
        sizes = [
            {"name": plan.size, "changes": plan.size_changes} | {k: own[k] for k in _OF_A_SIZE}
            for plan, own in zip(self._plans, each, strict=True)
        ]
        ended = [i for i, size in enumerate(sizes) if not size["missing_runs"]]
        top = max(ended, default=0)
        whole = {"size": sizes[top]["name"], "sizes": sizes, "missing_runs": self.missing()}
        return as_json(each[top] | whole | across_sizes(each[top], [sizes[i] for i in ended]))


def across_sizes(results: Result, sizes: list[dict[str, Any]]) -> dict[str, Any]:
    """The `scaling` and `predictions` of results.json, from the sizes that have ended."""
    if len(sizes) < 2:
        return {"scaling": [], "predictions": []}
    rows = results["variants"]

    def as_loss(score: Any) -> Any:
        """An error rate stands in for a score that rises. Applied twice, this changes nothing."""
        return METRIC_RANGES[results["metric"]] - score if results["higher_is_better"] else score

    series = {row["name"]: _series(sizes, i, as_loss) for i, row in enumerate(rows)}
    rules = Rules(False, results["margin"], max_seeds=results["max_seeds"])
    found = scaling.scaling([(series[r["name"]], series[r["against"]]) for r in rows[1:]], rules)
    for gain in (*found, *(gain["time"] for gain in found)):
        named = zip(sizes, gain["sizes"], strict=True)
        gain["sizes"] = [{"name": size["name"]} | own for size, own in named]

    predictions = []
    for name, own in series.items() if len(sizes) >= scaling.FEWEST_TO_PREDICT else ():
        scores = dict.fromkeys(("predicted", "actual", "miss"))
        if losses := scaling.predict_largest(own):
            predicted, actual = map(as_loss, losses)
            scores = {"predicted": predicted, "actual": actual, "miss": predicted - actual}
        predictions.append({"name": name, "size": sizes[-1]["name"]} | scores)
    return {
        "scaling": [
            {"name": row["name"], "against": row["against"]} | gain
            for row, gain in zip(rows[1:], found, strict=True)
        ],
        "predictions": predictions,
    }


def _series(sizes: list[dict[str, Any]], index: int, as_loss: Any) -> scaling.Series:
    seeds = max((size["seeds"] for size in sizes), key=len)
    found = np.full((3, len(sizes), len(seeds)), np.nan)
    for at, size in enumerate(sizes):
        row = size["variants"][index]
        if row["mean"] is not None:
            found[:, at, [seeds.index(seed) for seed in row["seeds"]]] = [
                as_loss(np.array(row["values"])),
                np.multiply(row["each_run"]["tokens"], row["flops_per_token"]),
                row["each_run"]["seconds"],
            ]
    return scaling.Series(*found)
