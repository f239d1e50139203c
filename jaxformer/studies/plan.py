"""plan.json: all that a report needs besides the runs, so that it needs no plug-in and no data."""

import dataclasses
import json
from typing import Any

from jaxformer.config import FORMAT_VERSION, Settings
from jaxformer.config.variants import Grid


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    """The values under the format's version, exactly as they read back from strict JSON."""
    # Scores are finite by now; an infinite setting in `changes` becomes the text "Infinity".
    text = json.dumps({"format_version": FORMAT_VERSION} | values, default=float)
    return json.loads(text, parse_constant=str)


@dataclasses.dataclass(frozen=True)
class PlannedVariant:
    """A variant, and where its runs are or will be, as paths within the study's folder.

    tuning_runs: one for each of the plan's learning rates.
    runs: [rate][seed], of which the sweep chooses one list. Without a sweep there is only one.
    rate_from: the size whose sweep it uses, if that is not its own.
    """

    name: str
    changes: Settings
    against: str | None
    steps: int
    learning_rate: float
    parameters: int | None = None
    flops_per_token: float | None = None
    kv_cache_bytes: int | None = None
    failed_checks: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    runs: list[list[str]] = dataclasses.field(default_factory=list)
    tuning_runs: list[str] = dataclasses.field(default_factory=list)
    budget_changes: Settings = dataclasses.field(default_factory=dict)
    epochs: float | None = None
    rate_from: str | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """A study at one size, as it last started. `seeds` are all that it may spend."""

    name: str
    metric: str
    higher_is_better: bool
    split: str
    seeds: list[int]
    max_seeds: int | None
    margin: float | None
    learning_rates: list[float]
    grid: Grid
    base: Settings
    command: str
    references: dict[str, float | None]
    notes: list[str]
    environment: dict[str, Any]
    variants: list[PlannedVariant]
    equal: str = "steps"
    tokens_per_parameter: float | None = None
    size: str | None = None
    size_changes: Settings = dataclasses.field(default_factory=dict)


def plans_to_json(plans: list[Plan]) -> dict[str, Any]:
    """A study's plans, one for each size, as plain data."""
    return as_json({"sizes": list(map(dataclasses.asdict, plans))})


def plans_from_json(values: dict[str, Any]) -> list[Plan]:
    """The plans that `plans_to_json` gave."""
    return [
        Plan(**own | {"variants": [PlannedVariant(**variant) for variant in own["variants"]]})
        for own in values["sizes"]
    ]
