"""`jaxformer report`."""

import sys
from typing import Annotated

import typer

from jaxformer.cli.common import Json, console, print_json, printable, start


def command(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A study's folder.")],
    baseline: Annotated[
        str | None, typer.Option(metavar="NAME", help="Set every variant against this one.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to write. [default: in FOLDER]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw a study's reports again from its stored runs, with LaTeX, PDF and SVG."""
    start(None)
    from jaxformer.reports.study import study_table
    from jaxformer.studies.redraw import redraw

    results, written = redraw(folder, baseline, out)
    if as_json:
        print_json(results)
    else:
        console().print(study_table(results))
    print(f"Report: {printable(str(written / 'report.html'))}", file=sys.stderr)
