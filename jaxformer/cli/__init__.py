"""The `jaxformer` command. Each sub-command is the function `command` in a file of its name.

`CONFIG` is a YAML file or a preset. `MODEL` is a run, a Hugging Face folder or a hub name. Config
overrides follow as `key=value`. Results go to standard output, and progress and warnings to
standard error. The exit status is one of these:

- 0 means that the command succeeded.
- 1 means that the run diverged, was interrupted or could not be saved, or that `check` found a
  fault. In Python, a run raises `jf.RunError`.
- 2 means a mistake in the input. The message gives the cause and the fix. In Python, that is
  `jf.InputError`.
- 3 means that `try` discarded the change, and 4 that it found it invalid.

The commands read these environment variables:

JAXFORMER_CACHE: prepared data and compiled programs, by default `~/.cache/jaxformer`. It is safe
    to delete between runs.
JAXFORMER_SHARED_CACHE: a `gs://` folder through which machines share prepared data.
JAXFORMER_DATA: the named data sets, as `NAME/FILE`. By default it is `data` in the cache.

The commands keep JAX's compilation cache in `JAXFORMER_CACHE`, unless `JAX_COMPILATION_CACHE_DIR`
names another folder. An entry there that is damaged is deleted and compiled again. `train` and
`ablate` also tell glibc's allocator to keep freed memory, and turn off JAX's asynchronous dispatch
on the CPU, which together speed up the step there. On Linux, `ablate` and `try` set
`GLIBC_TUNABLES` to ask for huge pages, unless you have set it. Importing the library changes none
of these settings.
"""

import importlib
import os
import sys
from typing import Annotated

import typer

import jaxformer
from jaxformer.cli.common import guarded

COMMANDS = (
    "ablate",
    "try",
    "report",
    "list",
    "compare",
    "forecast",
    "train",
    "prepare",
    "evaluate",
    "generate",
    "translate",
    "classify",
    "inspect",
    "patch",
    "check",
    "describe",
    "plan",
    "launch",
    "export",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(jaxformer.__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """A Transformer laboratory: does this change to the architecture help?

    Start with `jaxformer ablate`, which runs a small study offline.
    """


def build_app() -> typer.Typer:
    """The command with all its sub-commands. None of them imports JAX until it runs."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name)(guarded(importlib.import_module(f"jaxformer.cli.{name}").command))
    return app


def main() -> None:
    """The entry point of the installed command."""
    if sys.argv[1:2] in (["ablate"], ["try"]):
        from jaxformer.cli.process import restart_with_huge_pages

        restart_with_huge_pages()
    try:
        build_app()(prog_name="jaxformer")
    except SystemExit as end:
        # Everything is saved by now, and nothing can stop a compilation that is under way.
        compilation = sys.modules.get("jaxformer.training.loop.compilation")
        if compilation and compilation.is_running() and isinstance(end.code, int):
            sys.stdout.flush()
            os._exit(end.code)
        raise
