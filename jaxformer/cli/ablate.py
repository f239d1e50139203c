"""`jaxformer ablate`."""

import os
import shlex
import sys
from typing import Annotated

import typer

from jaxformer.cli import hosts
from jaxformer.cli.common import Json, Plugins, console, print_json, printable, start


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[STUDY] [KEY=VALUE]...",
            help="A YAML file or a study preset, then changes to it or to its base run.",
        ),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The study's folder. [default: runs/NAME]")
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Train only share I of N, counted from 0, in --out."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="List the runs and estimate their cost. Train nothing."),
    ] = False,
    plugin: Plugins = None,
    as_json: Json = False,
    distributed: hosts.Distributed = None,
    coordinator: hosts.Coordinator = None,
    num_processes: hosts.Processes = None,
    process_id: hosts.ProcessId = None,
    coordinator_timeout: hosts.Timeout = 120,
) -> None:
    """Compare variants over seeds. With no STUDY, run the quick one."""
    start(None, training=True)
    from jaxformer.api.running import ablate, default_folder
    from jaxformer.cli.process import warn_of_idle_gpu
    from jaxformer.distributed import cpu
    from jaxformer.reports.study import dry_run_table, study_table

    if shard is not None and distributed is None:  # Slurm's tasks are then shards, not one job.
        distributed = False
    if not (distributed or coordinator):
        cpu.one_device_for_each_core()
    reports = hosts.join(distributed, coordinator, num_processes, process_id, coordinator_timeout)
    start(plugin)  # Only now: a plugin may make an array, which settles the devices.
    warn_of_idle_gpu()
    overrides = list(arguments or [])
    named = overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0]))
    study = overrides.pop(0) if named else "quick"
    out = out or str(default_folder(study, "study"))
    results = ablate(study, overrides, out=out, shard=shard, dry_run=dry_run)
    if reports and as_json:
        print_json(results)
    elif dry_run:
        console().print(dry_run_table(results))
    elif reports and "shard" in results:
        print(
            f"Shard {results['shard']} has ended, and the study still lacks runs of other shards. "
            "The last shard to end writes the report. So does: "
            + printable(shlex.join(["jaxformer", "report", out]))
        )
    elif reports:
        console().print(study_table(results))
        folder = out if results["folder"] == "." else os.path.join(out, results["folder"])
        print(f"Report: {printable(os.path.join(folder, 'report.html'))}", file=sys.stderr)
