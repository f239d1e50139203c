"""A study as Markdown and as LaTeX."""

import re
from collections.abc import Sequence

from jaxformer.reports import escaping, study_text
from jaxformer.reports.study_setup import setup
from jaxformer.reports.study_text import EffectRow, Results, Row

Columns = dict[str, list[str]]

_TEXT_COLUMNS = ("Variant", "Effect", "Against", "Verdict")
_FIGURES = {
    "differences": "Each variant's difference from its control",
    "scores": "Each seed's score",
    "validation-loss": "Validation loss",
    "training-loss": "Training loss",
}
# A text column with a longer cell than this wraps, so that the table fits a page.
_LONG_CELL = 22


def markdown(results: Results, figures: list[str]) -> str:
    """The whole report. `figures` names the SVG files that lie in figures/."""
    text = escaping.markdown
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", results["command"]))])
    parts = [
        f"# {text(results['name'])}",
        text(" ".join(_opening(results))),
        "\n".join(f"- **{label}:** {text(fact)}" for label, fact in setup(results).items()),
        f"To repeat it:\n\n{fence}bash\n{results['command']}\n{fence}",
    ]
    for columns in _tables(results):
        rule = [":--" if header in _TEXT_COLUMNS else "--:" for header in columns]
        body = [map(text, cells) for cells in zip(*columns.values(), strict=True)]
        parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in [columns, rule, *body]))
    parts += map(text, _notes(results))
    parts += [f"![{_FIGURES[name]}](figures/{name}.svg)" for name in figures]
    return "\n\n".join(parts) + "\n"


def latex_tables(results: Results) -> str:
    r"""One float for `\input`. It uses booktabs' rules if that is loaded, and needs no package."""
    facts = [f"{label}: {fact}." for label, fact in setup(results).items()]
    caption = " ".join([f"{results['name']}.", *_opening(results), *facts])
    lines = [
        f"% To repeat it: {results['command']}",
        r"\begin{table}[htbp]",
        *(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom")),
        rf"\caption[{{{escaping.latex(results['name'])}}}]{{{escaping.latex(caption)}}}",
        r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}",
    ]
    for columns in _tables(results):
        alignments = list(map(_alignment, columns, columns.values()))
        wraps = [alignment.startswith("p") for alignment in alignments]
        body = [
            " & ".join(map(_latex_cell, wraps, columns, cells)) + r" \tabularnewline"
            for cells in zip(*columns.values(), strict=True)
        ]
        lines += [
            rf"\begin{{tabular}}{{{''.join(alignments)}}}",
            r"\toprule",
            " & ".join(map(escaping.latex, columns)) + r" \\",
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}\par\medskip",
        ]
    lines += [r"\raggedright", *(escaping.latex(note) + r"\par" for note in _notes(results))]
    return "\n".join([*lines, r"\end{table}", ""])


def latex_document(results: Results, figures: list[str]) -> str:
    """A whole document around the table and the PDF files that lie in figures/."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
        latex_tables(results),
    ]
    for name in figures:
        lines += [
            r"\begin{figure}[htbp]",
            rf"\includegraphics[width=\linewidth]{{figures/{name}.pdf}}",
            rf"\caption{{{_FIGURES[name]}.}}",
            r"\end{figure}",
        ]
    return "\n".join([*lines, r"\end{document}", ""])


def _opening(results: Results) -> list[str]:
    return [f"Measured in {study_text.headline(results)}.", *study_text.cautions(results)]


def _notes(results: Results) -> list[str]:
    numbered = enumerate(study_text.footnotes(results), 1)
    return [*(f"[{number}] {remark}" for number, remark in numbered), *study_text.captions(results)]


def _tables(results: Results) -> list[Columns]:
    rows, effects = study_text.rows(results), study_text.effect_rows(results)
    variants = {"Variant": [row.name for row in rows]}
    if study_text.has_controls(results):
        variants["Against"] = [row.against for row in rows]
    variants["Parameters"] = [row.parameters for row in rows]
    if study_text.has_unequal_seeds(results):
        variants["Seeds"] = [row.seeds for row in rows]
    variants |= {"Mean": [row.mean for row in rows], "SD": [row.deviation for row in rows]}
    tables = [variants | _comparisons(rows)]
    if effects:
        tables.append({"Effect": [effect.name for effect in effects]} | _comparisons(effects))
    return tables


def _comparisons(rows: Sequence[Row | EffectRow]) -> Columns:
    verdicts = [", ".join(filter(None, [r.verdict, getattr(r, "warning", "")])) for r in rows]
    return {
        "Difference": [row.difference for row in rows],
        "95% interval": [row.interval for row in rows],
        "Holm p": [row.p_adjusted for row in rows],
        "Verdict": [f"{v} {row.marks}".strip() for v, row in zip(verdicts, rows, strict=True)],
    }


def _alignment(header: str, cells: list[str]) -> str:
    if header not in _TEXT_COLUMNS:
        return "r"
    share = 0.45 if header == "Effect" else 0.2
    return rf"p{{{share}\linewidth}}" if max(map(len, cells)) > _LONG_CELL else "l"


def _latex_cell(wraps: bool, header: str, cell: str) -> str:
    if header in _TEXT_COLUMNS:
        return r"\raggedright " * wraps + escaping.latex(cell)
    # Maths gives a true minus sign. A comma in braces takes no space after it.
    return "--" if cell == study_text.MISSING else "$" + re.sub(r",(?=\d)", "{,}", cell) + "$"
