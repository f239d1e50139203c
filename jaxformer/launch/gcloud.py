"""The few gcloud commands that manage one slice. Each is printed before it runs."""

import dataclasses
import json
import shlex
import subprocess

from jaxformer.config.slices import Slice
from jaxformer.errors import RunError

IMAGES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
# A slice in one of these states cannot be started again, only replaced.
LOST = ("PREEMPTED", "TERMINATED")
AGENT_ADVICE = (
    "gcloud copies to several workers only if its key is in the ssh agent. "
    "Run: ssh-add ~/.ssh/google_compute_engine"
)


@dataclasses.dataclass(frozen=True)
class Gcloud:
    """One slice, which may not exist yet. With `dry_run`, commands are only printed."""

    name: str
    zone: str
    project: str | None = None
    dry_run: bool = False

    def state(self, quiet: bool = False) -> str | None:
        """Such as READY or PREEMPTED, or None if there is no such slice."""
        listing = self._call("list", "--format=json", capture=True, quiet=quiet)
        if self.dry_run:
            print("# The rest is for a slice that the list shows as PREEMPTED.")
            return "PREEMPTED"
        states = {node["name"].split("/")[-1]: node["state"] for node in json.loads(listing)}
        return states.get(self.name)

    def create(self, tpu: Slice, image: str | None, spot: bool) -> None:
        """Creates the slice. It is billed from then on."""
        self._call(
            "create",
            self.name,
            f"--accelerator-type={tpu.accelerator_type}",
            f"--version={image or IMAGES[tpu.generation]}",
            *(["--spot"] if spot else []),
        )

    def delete(self) -> None:
        """Deletes the slice and its disks."""
        self._call("delete", self.name, "--quiet")

    def copy(self, paths: list[str], folder: str) -> None:
        """Copies local files and folders into `folder` on every worker."""
        try:
            self._call("scp", *paths, f"{self.name}:{folder}/", "--recurse", "--worker=all")
        except RunError as error:
            raise RunError(f"{error} {AGENT_ADVICE}") from None

    def run(self, script: str) -> None:
        """Runs a shell script on every worker."""
        self._call("ssh", self.name, "--worker=all", f"--command={script}")

    def ask(self, script: str, worker: str = "all", quiet: bool = False) -> str:
        """What a shell script prints."""
        words = ("ssh", self.name, f"--worker={worker}", f"--command={script}")
        return self._call(*words, capture=True, quiet=quiet)

    def _call(self, *words: str, capture: bool = False, quiet: bool = False) -> str:
        command = ["gcloud", "compute", "tpus", "tpu-vm", *words, f"--zone={self.zone}"]
        command += [f"--project={self.project}"] if self.project else []
        if self.dry_run or not quiet:
            print(shlex.join(command), flush=True)
        if self.dry_run:
            return ""
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE if capture else None,
            stderr=subprocess.PIPE if quiet else None,
            text=True,
        )
        if done.returncode:
            cause = (done.stderr or "").strip()
            raise RunError(
                f"gcloud's {words[0]} failed with status {done.returncode}. {cause}".strip()
            )
        return done.stdout
