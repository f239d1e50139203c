"""What the commands share: their options, their two streams, and how they end on an error."""

import functools
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxformer.errors import InputError, RunError

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a Hugging Face folder or a hub name.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, as in train.steps=100."),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE.py", help="A file that registers your own variants."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def start(plugins: list[Path] | None, *, training: bool = False) -> None:
    """Sets this process up for JAX, and then runs the plugins. Call it before importing JAX."""
    from jaxformer.cli.process import configure
    from jaxformer.config.registry import load_plugin

    configure(training)
    for path in plugins or []:
        load_plugin(path)


def console(stderr: bool = False) -> Any:
    """A rich console that prints strings as they are, never as markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(value: Any) -> None:
    """Prints strict JSON to standard output."""
    print(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal does not act on them."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, since a progress bar redirects it.
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Shows the library's notices, and turns its errors into a message and an exit status."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        logger, notices = logging.getLogger("jaxformer"), _Notices()
        before = logger.level, logger.propagate
        logger.addHandler(notices)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            command(*args, **kwargs)
        except BrokenPipeError:  # The reader, such as `head`, has all it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(141) from None
        except (InputError, RunError, OSError) as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            wrong_path = (
                FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError
            )
            raise typer.Exit(2 if isinstance(error, InputError | wrong_path) else 1) from None
        finally:
            logger.removeHandler(notices)
            logger.setLevel(before[0])
            logger.propagate = before[1]

    return run
