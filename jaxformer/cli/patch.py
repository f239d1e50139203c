"""`jaxformer patch`: activation patching between two prompts."""

import logging
from typing import Annotated

import typer

from jaxformer.cli import common
from jaxformer.errors import InputError
from jaxformer.paths import as_path

logger = logging.getLogger(__name__)


def command(
    model: common.Model,
    clean: Annotated[str, typer.Option(help="The prompt that the activations come from.")],
    corrupt: Annotated[str, typer.Option(help="The prompt that is patched; as many tokens long.")],
    answer: Annotated[str, typer.Option(help="The clean prompt's next token, with its space.")],
    wrong: Annotated[str, typer.Option(help="The token whose logit is subtracted.")],
    overrides: common.Overrides = None,
    activation: Annotated[
        str, typer.Option(help="What to patch. `input` sweeps the residual stream by position.")
    ] = "attention.heads",
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="The heat map, as PNG, PDF or SVG.")
    ] = None,
    plugins: common.Plugins = None,
    as_json: common.Json = False,
) -> None:
    """Find the heads, or the layers and positions, that tell two prompts apart."""
    file = None if out is None else as_path(out)
    kind = file.suffix.lower()[1:] if file else ""
    if file and (file.is_dir() or kind not in ("png", "pdf", "svg")):
        raise InputError(f"--out must be a PNG, PDF or SVG file, such as heads.png, not {out}.")
    common.start(plugins)
    from jaxformer.api import load
    from jaxformer.api.patching import check_texts, patch
    from jaxformer.reports import style
    from jaxformer.reports.inspection_text import visible

    check_texts(clean, corrupt, answer, wrong)
    loaded = load(model, overrides or ())
    found = patch(loaded, clean, corrupt, answer=answer, wrong=wrong, activation=activation)
    if file:
        figure = found.figure()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            style.png_bytes(figure) if kind == "png" else style.vector_bytes(figure, kind)
        )
    if as_json:
        common.print_json(found.to_dict())
    else:
        by_head = found.columns == "heads"
        print(f"Logit difference: {found.clean:.3f} clean, {found.corrupt:.3f} corrupt")
        print(f"layer  {'head' if by_head else 'position':>8}  restored")
        for layer, column, effect in found.strongest(12):
            token = "" if by_head else f"  {visible(found.tokens[column])}"
            print(f"{layer:5}  {column:8}  {effect:+8.3f}{token}")
    logger.info(f"Wrote {out}" if out else "Add --out FILE.png for the heat map.")
