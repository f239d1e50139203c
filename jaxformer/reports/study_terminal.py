"""A study's table for the terminal, laid out to fit whatever width it is printed at."""

import dataclasses
from collections.abc import Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from jaxformer.reports import study_text
from jaxformer.reports.study_setup import setup
from jaxformer.reports.study_text import EffectRow, Results, Row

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
        rows, effects = study_text.rows(results), study_text.effect_rows(results)
        yield Text.assemble((results["name"], "bold"), f": {study_text.headline(results)}")
        for label, fact in setup(results).items():
            yield Text(f"{label}: {fact}", "dim")
        yield Text(" ".join(study_text.cautions(results)) + "\n")

        scores = {"Mean": [Text(row.mean) for row in rows]} | _comparisons(rows)
        if study_text.has_controls(results):
            scores = {"Against": [Text(row.against) for row in rows]} | scores
        names = {"Variant": [Text(row.name) for row in rows]}
        yield from _fitted(names, [scores, _costs(results, rows)], width)
        if effects:
            yield Text()
            names = {"Effect": [Text(effect.name) for effect in effects]}
            yield from _fitted(names, [_comparisons(effects)], width)

        yield Text()
        for number, remark in enumerate(study_text.footnotes(results), 1):
            yield Text(f"[{number}] {remark}")
        for line in study_text.captions(results):
            yield Text(line, "dim")


def _fitted(names: Columns, parts: list[Columns], width: int) -> RenderResult:
    whole = {header: cells for part in parts for header, cells in part.items()}
    room = width - max(map(_width, parts)) - _GAP
    if _width(names | whole) <= width:
        yield _table(names | whole)
    elif room >= min(_width(names), _NARROWEST_NAME):
        for index, part in enumerate(parts):
            if index:
                yield Text()
            yield _table(names | part)
    else:
        for index, name in enumerate(next(iter(names.values()))):
            yield Text(name.plain, "bold")
            for header, cells in whole.items():
                yield Text.assemble(f"  {header}: ", Text(" ").join(cells[index].split()))


def _comparisons(rows: Sequence[Row | EffectRow]) -> Columns:
    return {
        "Diff.": [Text(row.difference) for row in rows],
        "95% interval": [Text(row.interval) for row in rows],
        "Holm p": [Text(row.p_adjusted) for row in rows],
        "Verdict": [_verdict(row) for row in rows],
    }


def _costs(results: Results, rows: list[Row]) -> Columns:
    costs = {"SD": [Text(row.deviation) for row in rows]}
    if study_text.has_unequal_seeds(results):
        costs["Seeds"] = [Text(row.seeds) for row in rows]
    costs |= {
        "Parameters": [Text(row.parameters) for row in rows],
        "FLOPs/token": [Text(row.flops) for row in rows],
    }
    if len({row.cache for row in rows}) > 1:
        costs["KV/token"] = [Text(row.cache) for row in rows]
    if len({row.rate for row in rows}) > 1 or any(v["sweep"] for v in results["variants"]):
        costs["Rate"] = [Text(row.rate) for row in rows]
    return costs | {"Time/run": [Text(row.time) for row in rows]}


def _verdict(row: Row | EffectRow) -> Text:
    warning = getattr(row, "warning", "")
    style = "" if warning else _VERDICT_STYLES.get(row.verdict, "")
    return Text.assemble(
        (row.verdict, style),
        f" {row.marks}".rstrip(),
        (f"\n{warning.upper()}".rstrip(), "bold red"),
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
            justify="left" if header in ("Variant", "Effect", "Against", "Verdict") else "right",
            # Only a name may take a second line, and it is folded there, not cut.
            no_wrap=header not in ("Variant", "Effect"),
            overflow="fold",
        )
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*cells)
    return table
