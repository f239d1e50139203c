"""Trains on a Cloud TPU slice through gcloud. docs/tpu.md is the guide.

    python scripts/launch_tpu.py create  NAME --zone ZONE --tpu v5e-16 --spot
    python scripts/launch_tpu.py install NAME --zone ZONE --copy gs://bucket/corpus
    python scripts/launch_tpu.py run     NAME --zone ZONE --out gs://bucket/run -- CONFIG KEY=VALUE
    python scripts/launch_tpu.py logs    NAME --zone ZONE
    python scripts/launch_tpu.py delete  NAME --zone ZONE

`resume` takes the options of the first three, and repeats those that a preemption undid.
What follows `--` goes to `jaxformer train`. With --dry-run, the commands are only printed.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxformer.config.slices import find_slice
from jaxformer.errors import InputError, RunError

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "jaxformer", "configs")
FOLDER = "jaxformer-work"  # In the home folder of each worker.
IMAGES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
# A slice in one of these states cannot be started again, only replaced.
LOST = ("PREEMPTED", "TERMINATED")


class Launcher:
    """Each action is a method."""

    def __init__(self, options: argparse.Namespace, training: list[str]) -> None:
        self.options, self.training, self.name = options, training, options.name

    def create(self) -> None:
        """Create the slice. It is billed from then on."""
        tpu = find_slice(self.options.tpu)
        self._gcloud(
            "create",
            self.name,
            f"--accelerator-type={tpu.accelerator_type}",
            f"--version={self.options.image or IMAGES[tpu.generation]}",
            *(["--spot"] if self.options.spot else []),
        )

    def install(self) -> None:
        """Install this checkout on every worker, and copy data, configs and plugins there."""
        self._ssh(f"mkdir -p {FOLDER}")
        remote = [path for path in self.options.copy if path.startswith("gs://")]
        local = [str(Path(path).resolve()) for path in self.options.copy if path not in remote]
        with tempfile.TemporaryDirectory() as scratch:
            archive = f"{scratch}/jaxformer-source.tar.gz"
            self._call(["tar", "-czf", archive, "--exclude=__pycache__", "-C", str(ROOT), *SOURCES])
            target = f"{self.name}:{FOLDER}/"
            self._gcloud("scp", archive, *local, target, "--recurse", "--worker=all")
        steps = [
            f"cd {FOLDER}",
            "rm -rf .source && mkdir .source && tar -xzf jaxformer-source.tar.gz -C .source",
            # The images' own Python is older than jaxformer needs. gcsfs opens gs:// paths.
            "python3 -m pip install --quiet --user uv",
            "python3 -m uv venv --allow-existing --python 3.12 .venv",
            "python3 -m uv pip install --python .venv --reinstall-package jaxformer "
            "'./.source[tpu]' gcsfs",
            *(shlex.join(["gcloud", "storage", "cp", "--recursive", path, "."]) for path in remote),
        ]
        self._ssh(" && ".join(steps))

    def run(self) -> None:
        """Start training on every worker, in the background. It resumes if --out has a run."""
        out = self.options.out
        train = [".venv/bin/jaxformer", "train", *self.training, "--out", out, "--distributed"]
        self._ssh(
            f"cd {FOLDER} && test -x .venv/bin/jaxformer"
            " || { echo 'jaxformer is not installed here. Use the install action.' >&2; exit 1; }; "
            "flock -n train.lock true"
            " || { echo 'Training is already running here.' >&2; exit 1; }; "
            f"nohup flock -n train.lock {shlex.join(train)} >> train.log 2>&1 < /dev/null &"
        )

    def resume(self) -> None:
        """Replace the slice if it was preempted or is gone, install, and train on."""
        listing = self._gcloud("list", "--format=json", capture=True)
        if self.options.dry_run:
            print("# The rest is for a slice that the list shows as PREEMPTED.")
            state = "PREEMPTED"
        else:
            states = {node["name"].split("/")[-1]: node["state"] for node in json.loads(listing)}
            state = states.get(self.name)
        if state not in (None, "READY", *LOST):
            raise RunError(f"{self.name} is {state}. Try again once it is READY or PREEMPTED.")
        if state in LOST:
            self.delete()
        if state != "READY":
            self.create()
            self.install()
        self.run()

    def logs(self) -> None:
        """Show the end of each worker's log."""
        self._ssh(f"tail -n 30 {FOLDER}/train.log")

    def delete(self) -> None:
        """Delete the slice and its disks. The run in the bucket stays."""
        self._gcloud("delete", self.name, "--quiet")

    def _ssh(self, script: str) -> None:
        self._gcloud("ssh", self.name, "--worker=all", f"--command={script}")

    def _gcloud(self, *words: str, capture: bool = False) -> str:
        place = [f"--zone={self.options.zone}"]
        if self.options.project:
            place.append(f"--project={self.options.project}")
        return self._call(["gcloud", "compute", "tpus", "tpu-vm", *words, *place], capture)

    def _call(self, command: list[str], capture: bool = False) -> str:
        print(shlex.join(command), flush=True)
        if self.options.dry_run:
            return ""
        done = subprocess.run(command, stdout=subprocess.PIPE if capture else None, text=True)
        if done.returncode:
            raise RunError(f"The command above failed with status {done.returncode}.")
        return done.stdout


def build_parser() -> argparse.ArgumentParser:
    """One sub-command for each action, with only the options that it reads."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = parser.add_subparsers(dest="action", required=True)
    for name in ("create", "install", "run", "resume", "logs", "delete"):
        add = actions.add_parser(name, help=getattr(Launcher, name).__doc__).add_argument
        add("name", help="the slice's name")
        add("--zone", required=True)
        add("--project", help="by default, gcloud's own")
        add("--dry-run", action="store_true", help="print the commands and run none")
        if name in ("create", "resume"):
            add("--tpu", required=True, help="the kind of slice, as in v5e-16")
            add("--spot", action="store_true", help="cheaper, and may be preempted")
            add("--image", help="the TPU software version; by default, the generation's usual one")
        if name in ("install", "resume"):
            add("--copy", action="append", default=[], help="a local or gs:// file or folder")
        if name in ("run", "resume"):
            add("--out", required=True, help="the run folder, as in gs://bucket/run")
    return parser


def check(options: argparse.Namespace, training: list[str]) -> None:
    """Finds every mistake that it can before anything is created or deleted."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", options.name):
        raise InputError(
            f"{options.name!r} cannot name a slice. Use lowercase letters, digits and hyphens."
        )
    if "tpu" in options:
        find_slice(options.tpu)
    for path in getattr(options, "copy", []):
        if not path.startswith("gs://") and not Path(path).exists():
            raise InputError(f"--copy {path} does not exist.")
    if "out" not in options and training:
        raise InputError("Only run and resume take arguments after `--`.")
    if "out" in options and not training:
        raise InputError("Say what to train after `--`, as in: -- gpt2-124m data.train=corpus")
    if "out" in options and not options.out.startswith("gs://"):
        raise InputError(
            f"--out is {options.out}, but a worker's disk is not shared and is lost on "
            "preemption. Give a bucket path, as in gs://bucket/run."
        )
    if not options.dry_run and not shutil.which("gcloud"):
        raise InputError("gcloud is not on PATH. Install the Google Cloud CLI, or use --dry-run.")


def main(arguments: list[str]) -> int:
    """Returns the exit status: 2 for a mistake, 1 for a command that failed."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, training = build_parser().parse_args(arguments[:split]), arguments[split + 1 :]
    try:
        check(options, training)
        getattr(Launcher(options, training), options.action)()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
