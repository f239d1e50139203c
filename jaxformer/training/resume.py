"""Before any training: whether a job starts, resumes, has already ended, or is refused."""

import dataclasses
import logging
from typing import Any

from jaxformer.config import RunConfig, from_dict, to_dict
from jaxformer.errors import InputError
from jaxformer.runs import files
from jaxformer.runs.checkpoints import saved_steps
from jaxformer.runs.folder import RunFolder, differences, identity
from jaxformer.training.prepared_run import PreparedRun

logger = logging.getLogger(__name__)


def check_same_run(folder: RunFolder, job: PreparedRun) -> None:
    """Raises unless the folder is free or holds an earlier sitting of this very run."""
    if not folder.holds_run():
        folder.check_vacant()
        return
    manifest = folder.manifest()
    if not manifest.trained:
        raise InputError(
            f"{folder.path} holds a saved model, and nothing was changed. To train it further, "
            f"choose another --out and set init_from={folder.path}."
        )
    try:
        old = identity(from_dict(RunConfig, folder.settings()), manifest.hashes)
    except InputError as error:
        raise InputError(f"{folder.path} holds a different run: {error}") from None
    if changed := differences(old, job.identity):
        raise InputError(
            f"{folder.path} holds a different run, and nothing was changed:{changed}\n"
            "Choose another --out, or undo these changes to resume."
        )
    reached = max(saved_steps(folder.checkpoints), default=0)
    if job.config.train.steps < reached:
        raise InputError(
            f"{folder.path} has already reached step {reached}, beyond train.steps "
            f"({job.config.train.steps}). Raise train.steps, or choose another --out."
        )


def finished_result(folder: RunFolder, job: PreparedRun) -> dict[str, Any] | None:
    """The stored result, if this job has nothing to add to it."""
    result = folder.result() if folder.holds_run() else None
    if result is None:
        return None
    then, now = folder.settings(), to_dict(job.config)
    if result["status"] == "diverged":  # Another precision, or more patience, may get past it.
        same = (then["runtime"], then["train"]) == (now["runtime"], now["train"])
    else:
        same = result["step"] == job.config.train.steps and then["decoding"] == now["decoding"]
        same = same and saved_steps(folder.checkpoints)[-1:] == [result["step"]]
    return result if same else None


def begin(folder: RunFolder, job: PreparedRun) -> None:
    """Sets the folder up, or brings its record up to date for one more sitting."""
    if not folder.holds_run():
        folder.create(job.config, job.manifest, job.task.corpus.tokenizer)
        return
    manifest, planned = folder.manifest(), folder.settings()["train"]["steps"]
    reached, steps = max(saved_steps(folder.checkpoints), default=0), job.config.train.steps
    if reached and planned != steps:
        logger.warning(
            "train.steps changed from %d to %d, so the schedule is replanned from step %d on. "
            "The result will differ from that of an unbroken run of %d steps.",
            *(planned, steps, reached, steps),
        )
        change = {"step": reached, "planned_steps": planned}
        if change not in manifest.replanned:
            replanned = [*manifest.replanned, change]
            folder.write_manifest(dataclasses.replace(manifest, replanned=replanned))
    with files.writing(folder.path):
        (folder.path / "result.json").unlink(missing_ok=True)
    folder.write_config(job.config)
