"""What `generate`, `translate` and `classify` share: their options, and lines in and out."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from jaxformer.cli.common import printable
from jaxformer.errors import InputError

Encoding = Annotated[
    str | None, typer.Option(help="The encoding of standard input.", show_default="utf-8")
]
JsonLines = Annotated[bool, typer.Option("--json", help="Print a JSON line for each input line.")]
BatchSize = Annotated[int, typer.Option(min=1, help="The most lines to compute at once.")]
MinNewTokens = Annotated[
    int | None, typer.Option(min=0, help="Do not end before this many tokens.", show_default="0")
]
NoRepeatNgram = Annotated[
    int | None,
    typer.Option(min=0, help="Never repeat an n-gram of this many tokens.", show_default="0, off"),
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, discourages repeated tokens.", show_default="1")
]
GenerationConfig = Annotated[
    bool | None,
    typer.Option(
        "--generation-config/--no-generation-config",
        help="Apply the settings in the model's generation_config.json, or ignore them quietly.",
        show_default="warn of them",
    ),
]

# Piped lines are gathered in this number, so that those of like length can share a batch.
GATHERED = 2048

_BREAKS = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def answer_lines(
    answer: Callable[[list[str], int], list[Any]], encoding: str | None, as_json: bool
) -> None:
    """Writes one line for each line read. `answer` takes lines and the number of the first."""
    answer([], 1)  # A wrong model or setting is refused before anyone types.
    if sys.stdin.isatty():
        print("Type a line and press Enter. Ctrl-D ends.", file=sys.stderr)
    first = 1
    for lines in _gather(encoding, 1 if sys.stdin.isatty() else GATHERED):
        for result in answer(lines, first):
            write((json_line(result) if as_json else _BREAKS.sub(" ", result)) + "\n")
        first += len(lines)


def json_line(value: Any) -> str:
    """Strict JSON in which no reader can find a line break."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def write(text: str) -> None:
    """Writes UTF-8 and flushes. Control characters are escaped for a terminal, not for a file."""
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def _gather(encoding: str | None, size: int) -> Iterator[list[str]]:
    from jaxformer.data.readers.lines import read_lines

    lines: list[str] = []
    try:
        for line in read_lines(sys.stdin.buffer, "Standard input", encoding):
            lines.append(line)
            if len(lines) == size:
                yield lines
                lines = []
    except InputError as error:
        yield lines  # Those before the fault are still answered.
        message = str(error).replace("data.encoding=", "--encoding ")
        raise InputError(message.replace("data.encoding", "--encoding")) from None
    yield lines
