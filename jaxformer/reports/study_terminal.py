"""A study's table for the terminal, laid out to fit whatever width it is printed at."""

import dataclasses

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from jaxformer.reports import study_text
from jaxformer.reports.study_text import Results, Row

# Cells are Text, never str, so that a name like "[bold]" or ":cat:" is not read as markup.
Columns = dict[str, list[Text]]

_VERDICT_STYLES = {
    "better": "green",
    "worse": "red",
    "equivalent": "cyan",
    "inconclusive": "yellow",
    "diverged": "magenta",
}
_GAP = 2
_NARROWEST_NAME = 12


@dataclasses.dataclass(frozen=True)
class StudyTable:
    """One table if it fits, else scores above costs, else a list for each variant."""

    results: Results

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        results, width = self.results, options.max_width
        rows = study_text.rows(results)
        names = {"Variant": [Text(row.name) for row in rows]}
        scores, costs = _scores(rows), _costs(results, rows)
        yield Text.assemble((results["name"], "bold"), f": {study_text.headline(results)}\n")

        room = width - max(_width(scores), _width(costs)) - _GAP
        if _width(names | scores | costs) <= width:
            yield _table(names | scores | costs)
        elif room >= min(_width(names), _NARROWEST_NAME):
            yield _table(names | scores)
            yield Text()
            yield _table(names | costs)
        else:
            for index, row in enumerate(rows):
                yield Text(row.name, "bold")
                for header, cells in (scores | costs).items():
                    yield Text.assemble(f"  {header}: ", Text(" ").join(cells[index].split()))

        yield Text()
        for number, remark in enumerate(study_text.footnotes(results), 1):
            yield Text(f"[{number}] {remark}")
        for line in study_text.captions(results):
            yield Text(line, "dim")


def _scores(rows: list[Row]) -> Columns:
    return {
        "Mean": [Text(row.mean) for row in rows],
        "Diff.": [Text(row.difference) for row in rows],
        "95% interval": [Text(row.interval) for row in rows],
        "Holm p": [Text(row.p_adjusted) for row in rows],
        "Verdict": [_verdict(row) for row in rows],
    }


def _costs(results: Results, rows: list[Row]) -> Columns:
    costs = {
        "Parameters": [Text(row.parameters) for row in rows],
        "FLOPs/token": [Text(row.flops) for row in rows],
    }
    if len({row.cache for row in rows}) > 1:
        costs["KV/token"] = [Text(row.cache) for row in rows]
    if len({row.rate for row in rows}) > 1 or any(v["sweep"] for v in results["variants"]):
        costs["Rate"] = [Text(row.rate) for row in rows]
    return costs | {"Time/run": [Text(row.time) for row in rows]}


def _verdict(row: Row) -> Text:
    style = "" if row.warning else _VERDICT_STYLES.get(row.verdict, "")
    return Text.assemble(
        (row.verdict, style),
        f" {row.marks}".rstrip(),
        (f"\n{row.warning.upper()}".rstrip(), "bold red"),
    )


def _width(columns: Columns) -> int:
    widths = [
        max(len(header), *(line.cell_len for cell in cells for line in cell.split()))
        for header, cells in columns.items()
    ]
    return sum(widths) + _GAP * (len(widths) - 1)


def _table(columns: Columns) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in columns:
        table.add_column(
            header,
            justify="left" if header in ("Variant", "Verdict") else "right",
            # Only a name may take a second line, and it is folded there, not cut.
            no_wrap=header != "Variant",
            overflow="fold",
        )
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*cells)
    return table
