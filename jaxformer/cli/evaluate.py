"""`jaxformer evaluate`."""

from typing import Annotated

import typer

from jaxformer.cli import hosts
from jaxformer.cli.common import Json, Model, Overrides, Plugins, print_json, start
from jaxformer.cli.scores import print_scores


def command(
    model: Model,
    overrides: Overrides = None,
    stride: Annotated[
        int | None, typer.Option(help="Slide a language model's window by this many tokens.")
    ] = None,
    plugin: Plugins = None,
    as_json: Json = False,
    distributed: hosts.Distributed = None,
    coordinator: hosts.Coordinator = None,
    num_processes: hosts.Processes = None,
    process_id: hosts.ProcessId = None,
    coordinator_timeout: hosts.Timeout = 120,
) -> None:
    """Score a model on its held-out splits, or on data.test=FILE."""
    start(None)
    from jaxformer.api import evaluate

    reports = hosts.join(distributed, coordinator, num_processes, process_id, coordinator_timeout)
    start(plugin)  # Only now: a plugin may make an array, which settles the devices.
    scores = evaluate(model, overrides or (), stride=stride)
    if reports:
        (print_json if as_json else print_scores)(scores)
