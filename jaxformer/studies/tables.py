"""`compare` and `forecast`: a study's judgement on runs from any trainer, without JAX.

The table is a CSV, TSV, JSON, JSON Lines or Parquet file, or a study's folder or results.json. In
Python it may also be a list of dicts, a data frame, or what `ablate` returned. It may have
1,000,000 runs, 1,000 variants and 200 sizes. Columns are found in any letter case, and behind a
tracker's prefix such as `config.`. `--column ROLE=NAME`, or `columns={ROLE: NAME}`, names one that
is not found.

variant: the variant's name. The first one is the baseline, unless `--baseline` names another.
- The metric: the score, or `nan` for a run that diverged. It is the only score there is, or a
  `loss` that has no `val_loss` or the like beside it, unless `--metric` names it.
  If its name does not show which way it improves, give
  `--higher-is-better` or `--lower-is-better`.
seed: two variants are paired by seed if they share at least two seeds, and more than half of those
    of the one with fewer. Otherwise all their runs go into Welch's test.
size: the size's name. Without it, runs are grouped by what they spent, to within 10%.
parameters, tokens, flops, seconds: what the run spent. A count may be written `1.2e9` or `1.2B`.
    FLOPs default to 6 × parameters × tokens.
status: `diverged` marks a run that did. A run that is `running` or has `crashed` is an error.
against, max_seeds: the variant's own control, and the limit of automatic seeds.

If the variants are every combination of some other columns' values, those columns are a grid, and
get effects. A missing column, an empty or unreadable number, and a seed that a variant has twice
are errors that name the line. Without seeds, identical rows get a warning, since two runs can tie,
or an error if no other run differs.

A study's own `runs.csv` gives back each row's `seed_interval`, except where `seeds: auto` gave both
sides of a closed comparison more seeds for other comparisons. With one run at each size there are
multipliers, but no intervals and no trends.

Where several models are each trained for several lengths, the runs lie on no single curve. A
multiplier is then the tokens that the control's model of the same size needs, over those that the
variant used.
"""

import contextlib
import dataclasses
import math
import os
import shlex
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from etils import epath

from jaxformer.errors import InputError
from jaxformer.judging import forecast as forecasting
from jaxformer.judging.columns import read_columns
from jaxformer.judging.reading import read_table
from jaxformer.judging.results import results
from jaxformer.judging.table import Table
from jaxformer.reports.notebook import StudyResults
from jaxformer.reports.study_csv import run_records
from jaxformer.runs import files

Folder = str | os.PathLike[str]


def compare(
    table: Any,
    metric: str | None = None,
    baseline: str | None = None,
    margin: float | None = None,
    higher_is_better: bool | None = None,
    out: Folder | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Judges runs from anywhere, and returns what `ablate` does.

    table: a study, or a file, a list of dicts or a data frame with one row for each run. Its
    columns are `variant`, the metric, and any of `seed`, `size`, `flops`, `parameters`, `tokens`.
    columns: the column for each of those that has another name. out: a folder for the reports.
    """
    _check_positive(margin=margin)
    runs = load_table(table, metric, higher_is_better, baseline, columns)
    words = ["jaxformer", "compare", os.fspath(table) if _is_path(table) else "runs.csv"]
    words += ["--metric", runs.metric, "--baseline", baseline or ""][: 4 if baseline else 2]
    words += ["--higher-is-better" if runs.higher_is_better else "--lower-is-better"]
    words += ["--margin", str(margin)] * (margin is not None)
    words += [
        f"--column={role}={name}" for role, name in (columns or {}).items() if _is_path(table)
    ]
    found = results(dataclasses.replace(runs, margin=margin, command=shlex.join(map(str, words))))
    if out is not None:
        from jaxformer.reports.study import study_files

        _write(table, out, "results.json", found, study_files(found, for_paper=True))
    return StudyResults(found)


def forecast(
    table: Any,
    parameters: float | None = None,
    tokens: float | None = None,
    metric: str | None = None,
    flops: float | None = None,
    baseline: str | None = None,
    higher_is_better: bool | None = None,
    out: Folder | None = None,
    columns: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """Each variant's `predicted` score and its `interval`, at a size that has not been trained.

    table: as for `compare`. flops: a budget, in place of `parameters` and `tokens`.
    out: a folder for forecast.json and the figure.
    """
    runs = load_table(table, metric, higher_is_better, baseline, columns)
    target = {"parameters": parameters, "tokens": tokens, "flops": flops}
    return forecast_table(runs, target, table, out)


def forecast_table(
    runs: Table, target: dict[str, float | None], source: Any, out: Folder | None
) -> list[dict[str, Any]]:
    """`forecast`, for a table that has been loaded from `source`."""
    _check_positive(**target)
    if (target["flops"] is None) == (target["parameters"] is None and target["tokens"] is None):
        raise InputError("Give the size to forecast as parameters and tokens, or else as flops.")
    rows = forecasting.forecast(runs, target)
    if out is not None:
        from jaxformer.reports.forecast import forecast_files

        _write(source, out, "forecast.json", rows, forecast_files(rows, runs.metric))
    return rows


def load_table(
    table: Any,
    metric: str | None,
    higher_is_better: bool | None,
    baseline: str | None,
    columns: Mapping[str, str] | None,
) -> Table:
    """The runs in a file, a study, a list of dicts or a data frame."""
    name = Path(table).name.partition(".")[0] if _is_path(table) else "runs"
    study, table = _study(table) or (None, table)
    if study and metric in (None, study["metric"]):
        name, metric, higher_is_better = (study[k] for k in ("name", "metric", "higher_is_better"))
    baseline = None if baseline is None else str(baseline)
    return read_table(read_columns(table), name, metric, higher_is_better, baseline, columns)


def _study(table: Any) -> tuple[Mapping[str, Any], Any] | None:
    """The results and the runs of a study that is given as its folder, its file or its dict."""
    study, path = table, Path(table).expanduser() if _is_path(table) else None
    if path and path.is_dir():
        study = files.read_json(files.as_path(path / "results.json"))
        if not isinstance(study, dict) or not (path / "runs.csv").is_file():
            raise InputError(f"{path} holds no study's runs.csv. Give a table's file or a study.")
        return study, path / "runs.csv"
    if path and path.suffix.lower() == ".json":
        with contextlib.suppress(InputError):  # The reader of tables says what is wrong with it.
            study = files.read_json(files.as_path(path))
    if not (isinstance(study, Mapping) and {"variants", "metric"} <= study.keys()):
        return None
    try:
        return study, run_records(dict(study))
    except KeyError as error:
        raise InputError(
            f"These results have no {error}, so an earlier version may have written them. Run "
            "`jaxformer report` on the study's folder, and give that folder."
        ) from None


def _is_path(table: Any) -> bool:
    return isinstance(table, str | os.PathLike)


def _check_positive(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{name} is {value!r}. Give a number above 0.")


def _write(
    source: Any, out: Folder, name: str, found: Any, reports: Mapping[str, str | bytes]
) -> None:
    """Into a new folder, or over what the same command wrote there. The table itself is safe."""
    folder: epath.Path = files.as_path(out)
    if _is_path(source) and os.path.realpath(source) in (
        os.path.realpath(folder / n) for n in (name, *reports)
    ):
        raise InputError(f"The reports in {folder} would replace {source}. Choose another --out.")
    earlier = files.read_json(folder / name) if folder.is_dir() else None
    command = earlier.get("command", "") if isinstance(earlier, dict) else ""
    if not (isinstance(earlier, list) or command.startswith("jaxformer compare")):
        files.check_vacant(folder)
    files.write_all(folder, reports)
    files.write_json(folder / name, found)
