"""The launcher's actions: create a slice, install on it, start a command, and replace it."""

import dataclasses
import logging
from pathlib import Path

from jaxformer.config.slices import Slice
from jaxformer.errors import RunError
from jaxformer.launch import scripts
from jaxformer.launch.gcloud import LOST, Gcloud
from jaxformer.launch.snapshot import Snapshot

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Launcher:
    """A slice and its work. Each action reads only some of the fields.

    copies: local or gs:// paths that every worker gets. packages: what plug-ins import.
    arguments: the command for the workers, as in ["ablate", "study.yaml"]. out: where it writes.
    """

    gcloud: Gcloud
    tpu: Slice | None = None
    image: str | None = None
    spot: bool = False
    copies: list[str] = dataclasses.field(default_factory=list)
    packages: list[str] = dataclasses.field(default_factory=list)
    arguments: list[str] = dataclasses.field(default_factory=list)
    out: str = ""

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.gcloud.name, self.gcloud.zone, self.gcloud.project)

    def create(self) -> None:
        """Creates the slice. It is billed from then on."""
        assert self.tpu is not None
        self.gcloud.create(self.tpu, self.image, self.spot)

    def install(self) -> None:
        """Installs on every worker. Work that has begun keeps the code and versions that it had."""
        snapshot, gcloud = self.snapshot, self.gcloud
        gcloud.run(scripts.MAKE_FOLDER)
        if snapshot.serves(self.out, self.packages):
            logger.info(
                "Installing the code and versions that %s began with. To install today's "
                "instead, delete %s.",
                *(self.out, snapshot.folder),
            )
        else:
            self._take_snapshot()
        remote = [path for path in self.copies if path.startswith("gs://")]
        local = [str(Path(path).resolve()) for path in self.copies if path not in remote]
        gcloud.copy([str(snapshot.archive), str(snapshot.pins), *local], scripts.FOLDER)
        gcloud.run(scripts.install(remote))

    def run(self) -> None:
        """Starts the command on every worker, in the background."""
        self.gcloud.run(scripts.start(self.arguments, self.out))
        if not self.gcloud.dry_run:
            self.snapshot.assign(self.out)

    def resume(self, state: str | None) -> None:
        """Replaces the slice if its `state` is lost or None, and starts the command."""
        if state not in (None, "READY", *LOST):
            raise RunError(
                f"{self.gcloud.name} is {state}. Try again once it is READY or PREEMPTED."
            )
        if state in LOST:
            self.delete()
        if state != "READY":
            self.create()
            self.install()
        self.run()

    def logs(self) -> None:
        """Shows the end of each worker's log."""
        self.gcloud.run(scripts.LOGS)

    def delete(self) -> None:
        """Deletes the slice and its disks. What is in the bucket stays."""
        self.gcloud.delete()

    def _take_snapshot(self) -> None:
        """One worker settles the versions, so that all install the same."""
        snapshot, gcloud = self.snapshot, self.gcloud
        if not gcloud.dry_run:
            snapshot.take(self.packages)
        gcloud.copy([str(snapshot.archive)], scripts.FOLDER)
        pins = gcloud.ask(scripts.RESOLVE, worker="0")
        if not gcloud.dry_run:
            snapshot.pins.write_text(pins)
