"""A study's results as a terminal table, a CSV file and a web page, from results.json alone."""

import csv
import io
import json

from rich.console import RenderableType

from jaxformer.reports import study_text
from jaxformer.reports.study_terminal import StudyTable
from jaxformer.reports.study_text import Results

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


def study_table(results: Results) -> RenderableType:
    """The table and its footnotes, for `rich.console.Console.print`."""
    return StudyTable(results)


def study_csv(results: Results) -> str:
    """One row for each variant, at full precision. What is unknown is left empty."""
    records = []
    for variant in results["variants"]:
        low, high = variant["interval"] or (None, None)
        records.append(
            {
                "name": variant["name"],
                "metric": results["metric"],
                "mean": variant["mean"],
                "difference": variant["difference"],
                "interval_low": low,
                "interval_high": high,
                **{key: variant[key] for key in _COPIED_COLUMNS},
                "failed_checks": " ".join(variant["failed_checks"]),
                "changes": " ".join(study_text.settings(variant["changes"])),
                "note": " ".join(study_text.remarks(results, variant)),
                **{
                    f"seed_{seed}": value
                    for seed, value in zip(results["seeds"], variant["values"], strict=True)
                },
            }
        )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(map(_inert, record.values()) for record in records)
    return text.getvalue()


def study_html(results: Results) -> str:
    """One page with its styles and figures inside it, which runs no script and fetches nothing."""
    import jinja2

    from jaxformer.reports import study_figures, style

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxformer.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    variants = results["variants"]
    compared = any(variant["difference"] is not None for variant in variants)
    logged = any(variant["curve"]["steps"] for variant in variants)
    return templates.get_template("study.html").render(
        results=results,
        headline=study_text.headline(results),
        rows=study_text.rows(results),
        footnotes=study_text.footnotes(results),
        captions=study_text.captions(results),
        score=lambda value: study_text.score(results, value),
        forest=style.data_uri(study_figures.forest_plot(results)) if compared else None,
        curves=style.data_uri(study_figures.loss_curves(results)) if logged else None,
        rates=sorted({trial["learning_rate"] for v in variants for trial in v["sweep"] or ()}),
        environment=json.dumps(results["environment"], indent=2, ensure_ascii=False),
    )


def _inert(cell: object) -> object:
    """Marks text that a spreadsheet would run as a formula. Numbers pass through as numbers."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
