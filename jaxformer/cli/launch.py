"""`jaxformer launch`: runs `train`, `ablate` or `evaluate` on a Cloud TPU slice."""

import logging
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxformer.cli.common import start
from jaxformer.errors import InputError, suggest

logger = logging.getLogger(__name__)

_CREATE, _INSTALL, _RUN = ("tpu", "spot", "image"), ("copy", "with"), ("out",)
# The options that each action reads, besides those that all do.
ACTIONS = {
    "watch": (*_CREATE, *_INSTALL, *_RUN, "retries", "delete"),
    "create": _CREATE,
    "install": _INSTALL,
    "run": _RUN,
    "resume": (*_CREATE, *_INSTALL, *_RUN),
    "logs": (),
    "delete": (),
}
_WORKER_COMMANDS = ("train", "ablate", "evaluate")
_RETRIES = 20


def command(
    context: typer.Context,
    action: Annotated[str, typer.Argument(metavar="ACTION", help=f"{', '.join(ACTIONS)}.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The slice's name.")],
    zone: Annotated[str, typer.Option(help="The slice's zone, as in us-west4-a.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="For the workers: train, ablate or evaluate, as usual."
        ),
    ] = None,
    project: Annotated[str | None, typer.Option(help="[default: gcloud's own]")] = None,
    tpu: Annotated[str | None, typer.Option(help="The kind of slice, as in v5e-16.")] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Cheaper, and may be preempted.")] = False,
    image: Annotated[
        str | None, typer.Option(help="The TPU software. [default: the generation's usual one]")
    ] = None,
    copy: Annotated[
        list[str] | None, typer.Option(help="A local or gs:// file or folder for every worker.")
    ] = None,
    packages: Annotated[
        list[str] | None, typer.Option("--with", help="A package that your plug-ins import.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="Where the command writes, as in gs://bucket/run.")
    ] = None,
    retries: Annotated[
        int | None, typer.Option(min=0, help=f"How often to start again. [default: {_RETRIES}]")
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete the slice when the work ends or fails.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print gcloud's commands and run none.")
    ] = False,
) -> None:
    """Run train, ablate or evaluate on a Cloud TPU slice, through gcloud.

    `watch` does it all: it creates the slice, installs, starts the command, and replaces the
    slice after each preemption. The other actions are its single steps.
    """
    options: dict[str, Any] = {"tpu": tpu, "spot": spot or None, "image": image, "out": out}
    options |= {"copy": copy, "with": packages, "retries": retries, "delete": delete or None}
    _check_options(action, name, {k: v for k, v in options.items() if v is not None}, arguments)
    start(None)
    from jaxformer.config.slices import find_slice
    from jaxformer.launch.gcloud import AGENT_ADVICE, Gcloud
    from jaxformer.launch.launcher import Launcher
    from jaxformer.launch.rehearsal import rehearse
    from jaxformer.launch.watch import watch

    kind, lacking = find_slice(tpu) if tpu else None, []
    if arguments and out:
        arguments, given = _parse_worker_command(context, arguments, out)
        lacking = rehearse(arguments[0], given, None if action == "run" else copy or [], kind)
    if not dry_run and not shutil.which("gcloud"):
        raise InputError("gcloud is not on PATH. Install the Google Cloud CLI, or use --dry-run.")
    if kind and not os.environ.get("SSH_AUTH_SOCK"):
        logger.warning("No ssh agent is running. %s", AGENT_ADVICE)

    gcloud = Gcloud(name, zone, project, dry_run)
    launcher = Launcher(
        gcloud, kind, image, spot, copy or [], packages or [], arguments or [], out or ""
    )
    state = gcloud.state() if action == "resume" else None
    # A slice that is already up may have got these files from an earlier install.
    if lacking and action != "run" and state != "READY":
        raise InputError(
            f"The workers would not have {', '.join(lacking)}. Send each with --copy, which puts "
            "it in the workers' folder under its own name, and use that name in the command."
        )
    if action == "watch":
        watch(launcher, _RETRIES if retries is None else retries, delete)
    elif action == "resume":
        launcher.resume(state)
    else:
        getattr(launcher, action)()


def _check_options(action: str, name: str, given: dict[str, Any], words: list[str] | None) -> None:
    if action not in ACTIONS:
        raise InputError(f"There is no action {action!r}. {suggest(action, ACTIONS)}")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        raise InputError(
            f"{name!r} cannot name a slice. Use lowercase letters, digits and hyphens."
        )
    for option in ("tpu", "out"):
        if option in ACTIONS[action] and not given.get(option):
            raise InputError(f"The action {action} needs --{option}.")
    for option in given.keys() - ACTIONS[action]:
        takers = ", ".join(other for other, own in ACTIONS.items() if option in own)
        raise InputError(f"The action {action} takes no --{option}. These do: {takers}.")
    for path in given.get("copy", ()):
        if not path.startswith("gs://") and not Path(path).exists():
            raise InputError(f"--copy {path} does not exist.")
    if words and "out" not in given:
        raise InputError("Only watch, run and resume take arguments after `--`.")
    if "out" in given and not words:
        raise InputError("Say what to train after `--`, as in: -- ablate study.yaml")
    if "out" in given and not given["out"].startswith("gs://"):
        raise InputError(
            f"--out is {given['out']}, but a worker's disk is not shared and is lost on "
            "preemption. Give a bucket path, as in gs://bucket/run."
        )


def _parse_worker_command(
    context: typer.Context, words: list[str], out: str
) -> tuple[list[str], dict[str, Any]]:
    """The command with its name first, and its arguments as the workers will read them."""
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    words = words[1:] if words[0] == "jaxformer" and words[1:] else words
    if words[0] not in commands:
        words = ["train", *words]
    name = words[0]
    if name not in _WORKER_COMMANDS:
        raise InputError(f"A slice runs {', '.join(_WORKER_COMMANDS)}. Run {name} on this machine.")
    given = commands[name].make_context(name, words[1:], parent=context.find_root()).params
    for option in ("out", "coordinator", "num_processes", "process_id", "shard"):
        if given.get(option) is not None:
            flag = f"--{option.replace('_', '-')}"
            raise InputError(
                f"Leave {flag} out of the command after `--`. The launcher joins the workers, "
                "and gives them its own --out."
            )
    if name == "evaluate" and not out.endswith(".json"):
        raise InputError(f"For evaluate, --out is the file for the scores, as in {out}/eval.json.")
    return words, given
