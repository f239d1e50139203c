"""`jaxformer inspect`: attention, the residual stream and the logit lens, on one text."""

import logging
from typing import Annotated

import typer

from jaxformer.cli import common
from jaxformer.errors import InputError
from jaxformer.paths import as_path

logger = logging.getLogger(__name__)


def command(
    model: common.Model,
    text: Annotated[str, typer.Option(help="What the model reads; at most 512 tokens.")],
    overrides: common.Overrides = None,
    target: Annotated[
        str | None, typer.Option(help="A translator's output. By default, its own translation.")
    ] = None,
    token: Annotated[int, typer.Option(help="The token to follow, from 0; -1 is the last.")] = -1,
    layer: Annotated[int, typer.Option(help="The layer to show first, from 0.")] = 0,
    head: Annotated[int, typer.Option(help="The head to show first, from 0.")] = 0,
    out: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Where to write the page.")
    ] = None,
    plugins: common.Plugins = None,
    as_json: common.Json = False,
) -> None:
    """Draw a model's attention, residual stream and logit lens on one offline page."""
    page = None if out is None else as_path(out)
    if page and (page.is_dir() or page.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"--out must be an HTML file, such as inspect.html, not {out}.")
    common.start(plugins)
    from jaxformer.api import load
    from jaxformer.api.inspection import check_texts, inspect
    from jaxformer.reports.inspection_text import summary

    check_texts(text, target)
    loaded = load(model, overrides or ())
    found = inspect(loaded, text, target=target, token=token, layer=layer, head=head, name=model)
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_bytes(found.html().encode())
    if as_json:
        common.print_json(found.to_dict())
    else:
        common.console().print(summary(found))
    logger.info(f"Wrote {out}" if out else "Add --out FILE.html for the page with every head.")
