"""A study as CSV files at full precision. What is unknown is left empty."""

import csv
import io
from collections.abc import Callable
from typing import Any

from jaxformer.config.files import flatten
from jaxformer.config.variants import as_text
from jaxformer.reports import breakdown_text, ladder_text, study_text
from jaxformer.reports.study_text import Results

Records = list[dict[str, Any]]

_COPIED_COLUMNS = (
    "p_value",
    "p_adjusted",
    "p_equivalence",
    "p_equivalence_adjusted",
    "verdict",
    "seeds_needed",
    "parameters",
    "flops_per_token",
    "kv_cache_bytes",
    "seconds",
    "learning_rate",
    "rate_at_edge",
)
# After the seeds' columns, so that the earlier columns keep their positions.
_LAST_COLUMNS = ("against", "standard_deviation", "steps", "skipped_steps", "train_flops", "tokens")


def variants_csv(results: Results) -> str:
    """One row for each variant at each size."""
    seeds = max((size["seeds"] for size in ladder_text.sizes(results)), key=len)
    return _csv(_at_each_size(results, lambda size: _variants(size | {"seeds": seeds})))


def runs_csv(results: Results) -> str:
    """`run_records` as a file."""
    return _csv(run_records(results))


def run_records(results: Results) -> Records:
    """One row for each run behind a verdict, and a column for each key that a variant changes."""
    rows = [row for size in ladder_text.sizes(results) for row in size["variants"]]
    keys = list(dict.fromkeys(key for row in rows for key in row["changes"]))
    every = results | {"sizes": results["sizes"] + results["rungs"]}
    return _at_each_size(every, lambda size: _runs(size, keys))


def scaling_csv(results: Results) -> str:
    """One row for each multiplier. Those with no size are the overall ones."""
    return _csv(
        [
            {"name": row["name"], "against": row["against"], "cost": cost}
            | {"size": None if own is gain else own["name"], "multiplier": own["multiplier"]}
            | _ends("interval", own)
            | {"extrapolated": own["extrapolated"], "trend": own.get("trend")}
            | {key: own[key] for key in ("more_than", "less_than")}
            for row in results["scaling"]
            for cost, gain in (("flops", row), ("seconds", row["time"]))
            for own in (*gain["sizes"], gain)
        ]
    )


def breakdown_csv(results: Results) -> str:
    """One row for each group of tokens and each passage of each variant. Empty without any."""

    def records(size: Results) -> Records:
        return [
            {"name": row["name"], "against": row["against"], "part": part}
            | {key: own.get(key) for key in ("label", "share", "difference")}
            | _ends("interval", own)
            | {"contribution": own.get("contribution")}
            for row in size["variants"]
            for part in (*breakdown_text.GROUPS, "passages")
            for own in (row["breakdown"] or {}).get(part, ())
        ]

    return _csv(_at_each_size(results, records))


def _ends(key: str, row: dict[str, Any]) -> dict[str, float | None]:
    return dict(zip((f"{key}_low", f"{key}_high"), row[key] or (None, None), strict=True))


def _at_each_size(results: Results, records: Callable[[Results], Records]) -> Records:
    return [
        record | ({"size": size["size"]} if results["sizes"] else {})
        for size in ladder_text.sizes(results)
        for record in records(size)
    ]


def _variants(results: Results) -> Records:
    records = []
    for variant in results["variants"]:
        values = dict(zip(variant["seeds"], variant["values"], strict=True))
        records.append(
            {
                "name": variant["name"],
                "metric": results["metric"],
                "mean": variant["mean"],
                "difference": variant["difference"],
                **_ends("interval", variant),
                **{key: variant[key] for key in _COPIED_COLUMNS},
                "failed_checks": " ".join(variant["failed_checks"]),
                "changes": " ".join(study_text.settings(variant["changes"])),
                "note": " ".join(study_text.remarks(results, variant)),
                **{f"seed_{s}": values.get(s) for s in results["seeds"] if isinstance(s, int)},
                **{key: variant[key] for key in _LAST_COLUMNS},
                **_ends("seed_interval", variant),
                "tuned": " ".join(study_text.settings(variant["tuned"])) or "nothing",
                "differs": "; ".join(study_text.differs(variant)),
                "signal_to_noise": results["scores"][results["metric"]]["signal_to_noise"],
                **_named_columns(results, variant),
            }
        )
    return records


def _named_columns(results: Results, variant: dict[str, Any]) -> dict[str, Any]:
    """SET.METRIC.KEY for each further score, and source.NAME.KEY for each source of a mixture."""
    groups = {
        name: {key: own[key] for key in ("mean", "difference", "verdict")}
        | _ends("interval", own)
        | {"signal_to_noise": results["scores"][name]["signal_to_noise"]}
        for name, own in variant["scores"].items()
    }
    groups |= {f"source.{name}": own for name, own in variant["sources"].items()}
    return {f"{name}.{key}": value for name, own in groups.items() for key, value in own.items()}


def _runs(results: Results, keys: list[str]) -> Records:
    base = flatten(results["base"])
    factors = {key: base.get(key) for key in keys}
    records = []
    for variant in results["variants"]:
        levels = {key: _level(value) for key, value in (factors | variant["changes"]).items()}
        for index, value in enumerate(variant["values"]):
            if variant["runs"][index] or not results["split"]:
                records.append(
                    {
                        "variant": variant["name"],
                        **levels,
                        "seed": variant["seeds"][index],
                        results["metric"]: value,
                        "status": "diverged" if value is None else "finished",
                        **{key: variant[key] for key in ("learning_rate", "parameters", "steps")},
                        **{key: each[index] for key, each in variant["each_run"].items()},
                        "folder": variant["runs"][index],
                        "against": variant["against"],
                        "max_seeds": results["max_seeds"],
                    }
                )
    return records


def _level(value: Any) -> Any:
    """A factor's value. Null is spelled out, since an empty cell would read as missing data."""
    return value if type(value) in (int, float) else as_text(value)


def _csv(records: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = list(dict.fromkeys(key for record in records for key in record))
    for row in [header] * bool(records) + [list(map(record.get, header)) for record in records]:
        writer.writerow(map(_inert, study_text.printable(row)))
    return text.getvalue()


def _inert(cell: object) -> object:
    """Marks text that a spreadsheet would run as a formula. Numbers pass through as numbers."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
