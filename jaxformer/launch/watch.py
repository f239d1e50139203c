"""Keeps a slice's work going through preemptions and crashes, until it ends or retries run out."""

import contextlib
import logging
import re
import time

from jaxformer.errors import InputError, RunError
from jaxformer.launch import scripts
from jaxformer.launch.gcloud import LOST
from jaxformer.launch.launcher import Launcher

logger = logging.getLogger(__name__)

POLL_SECONDS = 60
# A slice that gives no answer, or is being repaired, is waited for this many polls in a row.
PATIENCE = 60


def watch(launcher: Launcher, retries: int, delete: bool) -> None:
    """Returns once every worker has ended well. With `delete` the slice goes, however it ends."""
    gcloud, watcher = launcher.gcloud, _Watcher(launcher, retries)
    billed = f"The slice {gcloud.name} is billed until you delete it."
    try:
        watcher.see_through()
    except KeyboardInterrupt:
        raise RunError(f"Stopped watching, but the workers go on. {billed}") from None
    except (InputError, RunError) as error:
        if not watcher.in_charge:  # The slice, if there is one, may be doing other work.
            raise
        raise type(error)(f"{error} {_wind_up(launcher, delete) or billed}") from None
    logger.info("The work has ended, in %s. %s", launcher.out, _wind_up(launcher, delete) or billed)


def _wind_up(launcher: Launcher, delete: bool) -> str | None:
    """Shows the logs, which go with the slice. Returns a sentence if no slice is left."""
    state = launcher.gcloud.state(quiet=True)
    if state is None:
        return "No slice is left."
    if state == "READY":
        with contextlib.suppress(RunError):  # gcloud has said why.
            launcher.logs()
    if not delete:
        return None
    launcher.delete()
    return "The slice is deleted."


class _Watcher:
    """in_charge: whether the slice has been found, or made, to serve this command."""

    def __init__(self, launcher: Launcher, retries: int) -> None:
        self._launcher, self._retries, self._starts = launcher, retries, 0
        self.in_charge = False

    def see_through(self) -> None:
        if self._launcher.gcloud.dry_run:
            self._launcher.resume(self._launcher.gcloud.state())
            self._workers()
            return
        unanswered = 0
        while True:
            try:
                state = self._launcher.gcloud.state(quiet=True)
                if state not in (None, "READY", *LOST):
                    raise RunError(f"The slice is {state}.")
                workers = self._workers() if state == "READY" else set()
            except RunError as error:
                unanswered += 1
                if unanswered > PATIENCE or not self.in_charge:
                    raise
                logger.warning("%s Asking again.", error)
            else:
                unanswered = 0
                if self._respond(state, workers):
                    return
            time.sleep(POLL_SECONDS)

    def _workers(self) -> set[str]:
        """The states that the workers are in, as `scripts.state` names them."""
        launcher = self._launcher
        answer = launcher.gcloud.ask(scripts.state(launcher.arguments, launcher.out), quiet=True)
        return set(re.findall(rf"{scripts.STATE}(\w+)", answer or ""))

    def _respond(self, state: str | None, workers: set[str]) -> bool:
        """Does what these states call for, and says whether the work has ended."""
        if "busy" in workers:
            self.in_charge = False
            raise InputError(
                f"{self._launcher.gcloud.name} is running another command. Wait for it to end, "
                "or name another slice."
            )
        # A status from before we began may be that of older files, so it settles nothing.
        ours, self.in_charge = self.in_charge, True
        if ours and workers == {"0"}:
            return True
        if "running" in workers and workers <= {"running", "0"}:
            self._starts = max(self._starts, 1)
            return False
        if ours and "2" in workers:
            raise InputError("The workers refused the command. Their logs, above, say why.")
        if self._starts > self._retries:
            raise RunError(
                f"Gave up after {self._retries} retries. What was saved in {self._launcher.out} "
                "is intact, and the same command resumes it."
            )
        if self._starts:
            cause = "A worker stopped" if workers else f"The slice is {state or 'not there'}"
            logger.warning("%s. Retry %d of %d.", cause, self._starts, self._retries)
        self._starts += 1
        try:
            self._start(state, workers)
        except RunError as error:  # Often there is no spot capacity, or the slice is lost again.
            logger.warning("%s", error)
        return False

    def _start(self, state: str | None, workers: set[str]) -> None:
        if "running" in workers:  # They would wait for the one that has stopped.
            self._launcher.gcloud.run(scripts.STOP)
        # A slice that we did not make may lack this command's --copy files.
        if "bare" in workers or (workers and self._starts == 1):
            self._launcher.install()
        self._launcher.resume(state)
