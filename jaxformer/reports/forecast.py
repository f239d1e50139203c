"""A forecast as a table for the terminal and as a figure."""

import dataclasses
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from jaxformer.reports import study_text
from jaxformer.reports.study_terminal import split_table
from jaxformer.reports.study_text import MISSING, abbreviate

Rows = list[dict[str, Any]]

_UNITS = {"parameters": "parameters", "tokens": "tokens", "flops": "FLOPs"}


@dataclasses.dataclass(frozen=True)
class ForecastTable:
    """What `forecast` returned, for `rich.console.Console.print`."""

    rows: Rows
    metric: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows, metric = study_text.printable([self.rows, self.metric])
        first = next(row for row in rows if row["predicted"] is not None)
        # Numbers take as many decimals as a study with these differences would give them.
        own = [
            {
                "interval": r["difference_interval"],
                "mean": r["predicted"],
                "difference": r["difference"],
            }
            for r in rows
        ]
        scale = {"variants": own}
        columns = {
            "Variant": [row["name"] for row in rows],
            "Forecast": [study_text.score(scale, row["predicted"]) for row in rows],
            "95% interval": [study_text.interval(scale, row["interval"]) for row in rows],
            "Against": [row["against"] or MISSING for row in rows],
            "Diff.": [study_text.score(scale, row["difference"], "+") for row in rows],
            "95% interval of diff.": [
                study_text.interval(scale, r["difference_interval"], "+") for r in rows
            ],
            "Best size": [_best_size(row) for row in rows],
        }
        target = ", ".join(
            f"{abbreviate(first[k])} {unit}" for k, unit in _UNITS.items() if first[k]
        )
        yield Text.assemble((f"Forecast of {metric}", "bold"), f" with {target}\n")
        yield from split_table(study_text.known(columns), options.max_width)
        yield Text()
        for row in rows:
            if row["note"]:
                yield Text(f"{row['name']} has no forecast. {row['note']}")
        lines = (
            "Variants keep the order of the nearest trained size, unless their own laws forbid it."
        )
        if any(row["optimal"] for row in rows):
            lines += " The best size is the one that the law favours for the same FLOPs."
        yield Text(lines, "dim")


def _best_size(row: dict[str, Any]) -> str:
    if (best := row["optimal"]) is None:
        return MISSING
    if not best["at_edge"]:
        return f"{abbreviate(best['parameters'])} for {abbreviate(best['tokens'])} tokens"
    largest = best["parameters"] > row["isoflop"]["parameters"][1]
    return f"{'more' if largest else 'less'} than {abbreviate(best['parameters'])}"


def forecast_files(rows: Rows, metric: str) -> dict[str, bytes]:
    """The figure, by its file's name."""
    from jaxformer.reports import style
    from jaxformer.reports.ladder_figures import forecast_plot

    figure = forecast_plot(*study_text.printable([rows, metric]))
    return {
        "forecast.png": style.png_bytes(figure),
        "forecast.pdf": style.vector_bytes(figure, "pdf"),
    }
