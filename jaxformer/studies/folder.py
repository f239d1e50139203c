"""A study's folder: which base run it belongs to, and the reports written into it."""

from typing import Any

import yaml
from etils import epath

from jaxformer.config import FORMAT_VERSION, Settings, to_dict
from jaxformer.config.files import check_format
from jaxformer.config.registry import SOURCE_OF
from jaxformer.config.study import StudyConfig
from jaxformer.errors import InputError
from jaxformer.runs import files
from jaxformer.runs.folder import differences
from jaxformer.training.prepared_run import PreparedRun


def base_identity(base: PreparedRun) -> Settings:
    """Seeds, variants and plugins may come and go. The base run and its data may not."""
    fixed = {k: v for k, v in base.identity.items() if k != "seed" and SOURCE_OF not in k}
    return fixed | {"train.steps": base.config.train.steps}


def check_same_study(folder: epath.Path, identity: Settings) -> None:
    """Raises unless the folder is free, or holds a study of the same base run."""
    stored = files.read_json(folder / "study.json") if folder.is_dir() else None
    if stored is None:
        files.check_vacant(folder)
        return
    check_format(stored["format_version"], folder / "study.json")
    if changed := differences(stored["base"], identity):
        raise InputError(
            f"{folder} holds a study of a different base run, and nothing was changed:{changed}\n"
            "Choose another --out, or undo these changes to add to it."
        )


def write_study(
    folder: epath.Path,
    identity: Settings,
    study: StudyConfig,
    base: Settings,
    variants: dict[str, Settings],
) -> None:
    """study.json pins the base run, and study.yaml is the study as `ablate` can run it again."""
    version = {"format_version": FORMAT_VERSION}
    files.write_json(folder / "study.json", version | {"base": identity})
    values = version | to_dict(study) | {"base": base, "variants": variants}
    files.write(folder / "study.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def write_reports(folder: epath.Path, results: dict[str, Any]) -> None:
    """results.json, results.csv and report.html."""
    from jaxformer.reports.study import study_csv, study_html

    files.write_json(folder / "results.json", results)
    files.write(folder / "results.csv", study_csv(results))
    files.write(folder / "report.html", study_html(results))
