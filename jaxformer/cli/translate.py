"""`jaxformer translate`: one translation for each line of standard input."""

from typing import Annotated, Any

import typer

from jaxformer.cli import common, lines
from jaxformer.errors import InputError


def command(
    model: common.Model,
    overrides: common.Overrides = None,
    prefix: Annotated[
        str | None, typer.Option(help="Text to put before each line.", show_default="the run's")
    ] = None,
    beam_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="The number of beams; 1 is greedy.", show_default="the run's, or 4"
        ),
    ] = None,
    length_penalty: Annotated[
        float | None,
        typer.Option(help="Higher favours longer outputs.", show_default="the run's, or 1"),
    ] = None,
    n_best: Annotated[int, typer.Option(min=1, help="Hypotheses to list with --json.")] = 1,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest output.", show_default="twice the source, plus 10"),
    ] = None,
    min_new_tokens: lines.MinNewTokens = None,
    no_repeat_ngram: lines.NoRepeatNgram = None,
    repetition_penalty: lines.RepetitionPenalty = None,
    batch_size: lines.BatchSize = 64,
    encoding: lines.Encoding = None,
    generation_config: lines.GenerationConfig = None,
    as_json: lines.JsonLines = False,
    plugins: common.Plugins = None,
) -> None:
    """Translate each line of standard input."""
    if n_best > 1 and not as_json:
        raise InputError("--n-best needs --json, since plain output has one line per input.")
    common.start(plugins)
    from jaxformer.api import load

    loaded = load(model, overrides or ())

    def answer(texts: list[str], first_line: int) -> list[Any]:
        found = loaded.translate(
            texts,
            prefix=prefix,
            beam_size=beam_size,
            length_penalty=length_penalty,
            n_best=n_best,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            no_repeat_ngram=no_repeat_ngram,
            repetition_penalty=repetition_penalty,
            batch_size=batch_size,
            first_line=first_line,
            generation_config=generation_config,
        )
        if not as_json:
            return [best.text for best, *_ in found]
        return [
            {"source": text, "translation": own[0].text, "hypotheses": [h._asdict() for h in own]}
            for text, own in zip(texts, found, strict=True)
        ]

    lines.answer_lines(answer, encoding, as_json)
