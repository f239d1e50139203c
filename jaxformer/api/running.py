"""`train` and `ablate`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxformer.config import read_settings
from jaxformer.config.files import Overrides, Source
from jaxformer.config.study import read_study
from jaxformer.distributed.mesh import build_mesh
from jaxformer.errors import RunError
from jaxformer.runs.folder import RunFolder
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.loop import fit, preflight
from jaxformer.training.prepared_run import prepare_run
from jaxformer.training.progress import Display
from jaxformer.training.resume import check_same_run
from jaxformer.training.signals import stop_requests
from jaxformer.training.trainer import Run

logger = logging.getLogger(__name__)
Folder = str | os.PathLike[str]


def train(
    config: Source, overrides: Overrides = (), *, out: Folder | None = None, progress: bool = True
) -> dict[str, Any]:
    """Trains a preset, YAML file or dict of settings, and returns the content of result.json.

    overrides: "key=value" strings or a dict. out: the run's folder, by default runs/NAME.
    The same call again resumes. Raises `RunError` if the run diverges or is interrupted.
    """
    settings = read_settings(config, overrides)
    folder = RunFolder(default_folder(config, "run") if out is None else out)
    if not folder.holds_run():
        folder.check_vacant()
    job = prepare_run(settings, folder)
    check_same_run(folder, job)
    program = CompiledStep(job.config, job.task.model, build_mesh(job.config.mesh))
    for note in job.task.corpus.notes:
        logger.warning("%s", note)
    logger.info("%s", preflight(job, program))
    with Display(progress) as display, stop_requests() as stop:
        (result,) = fit([Run(job, program, folder, display, folder.path.name, alone=True)], stop)
    if result["status"] == "diverged":
        raise RunError(
            f"The run diverged at step {result['step']}: from there on its loss or gradient was "
            "not finite. No such value reached the weights. In a new folder, try a lower "
            f"optimizer.learning_rate than {job.config.optimizer.learning_rate:g}, more "
            "optimizer.warmup_steps, or model.qk_norm=true."
        )
    return result


def ablate(
    study: Folder | Mapping[str, Any] = "quick",
    overrides: Overrides = (),
    *,
    out: Folder | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs a study preset, YAML file or dict, and returns the content of results.json.

    overrides: the study's own keys or its base run's. out: its folder, by default runs/NAME.
    The same call again runs only what is missing.
    """
    settings = read_study(study, overrides)
    from jaxformer.studies.study import run_study  # With SciPy, which a single run does not need.

    folder = default_folder(study, "study")
    return run_study(folder.name, *settings, folder if out is None else out, progress)


def default_folder(source: Any, unnamed: str) -> Path:
    """runs/NAME, after the preset or the file."""
    return Path("runs", Path(source).stem if isinstance(source, str | os.PathLike) else unnamed)
