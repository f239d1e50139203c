"""The plan of a study that the first release stored, which wrote no plan.json."""

import collections
import shlex
from typing import Any

from etils import epath

from jaxformer.config import RunConfig, Settings, to_dict
from jaxformer.config.files import flatten, merge, parse_yaml
from jaxformer.config.plugins import SOURCE_OF
from jaxformer.config.study import TUNING_SEED, read_study
from jaxformer.errors import InputError
from jaxformer.runs import files
from jaxformer.studies import stored_runs
from jaxformer.studies.plan import Plan, PlannedVariant
from jaxformer.studies.results import score
from jaxformer.studies.stored_runs import StoredRun
from jaxformer.tasks import TASKS

_DEFAULTS = flatten(to_dict(RunConfig()))
_FROM_THE_ROW = ("parameters", "flops_per_token", "kv_cache_bytes", "failed_checks")
_NOT_CHECKED = "The study never ended, so whether this variant passed its checks is not on record."


def recover_plan(root: epath.Path, folder: epath.Path) -> Plan:
    """From study.yaml, the runs' own configs and, if the study ever ended, results.json."""
    study = read_study(parse_yaml((folder / "study.yaml").read_bytes(), folder / "study.yaml"))
    config, base = study.config, _DEFAULTS | flatten(study.base)
    earlier = files.read_json(folder / "results.json") or {}
    metrics = TASKS[base["task"]].metrics
    metric, seeds = config.metric or next(iter(metrics)), config.seed_list(base["seed"])
    rates = sorted(config.learning_rates or ())
    groups = _groups(root)
    used: list[StoredRun] = []

    def planned(name: str, changes: Settings) -> PlannedVariant:
        settings = flatten(merge(study.base, changes))
        rows = [row for row in earlier.get("variants", ()) if row["name"] == name]
        row: Settings = next((row for row in rows if row["changes"] == changes), {})
        reported = {value for value in row.get("values", ()) if value is not None}

        def group(rate: float) -> dict[int, StoredRun]:
            """Of several versions of a plug-in: the one last reported, or else the latest."""
            wanted = settings | {"optimizer.learning_rate": rate}
            found = [runs for runs in groups if _holds(next(iter(runs.values())), name, wanted)]

            def rank(runs: dict[int, StoredRun]) -> tuple[bool, int]:
                ended = [run.result for run in runs.values() if run.result and row]
                scores = {score(result, earlier["split"], earlier["metric"]) for result in ended}
                times = [(run.folder.path / "run.json").stat().mtime for run in runs.values()]
                return bool(scores & reported), max(times)

            runs = max(found, key=rank, default={})
            used.extend(runs.values())
            return runs

        rate = (_DEFAULTS | settings)["optimizer.learning_rate"]
        by_rate = [group(tried) for tried in rates or [rate]]
        return PlannedVariant(
            name=name,
            changes=changes,
            against=None,
            steps=int((_DEFAULTS | settings)["train.steps"]),
            learning_rate=rate,
            warnings=[_NOT_CHECKED] if not row or _NOT_CHECKED in row.get("warnings", ()) else [],
            runs=[[_path(runs.get(seed)) for seed in seeds] for runs in by_rate],
            tuning_runs=[_path(runs.get(TUNING_SEED)) for runs in by_rate if rates],
            **{key: row[key] for key in _FROM_THE_ROW if row},
        )

    variants = [planned(name, changes) for name, changes in study.variants.items()]
    plugins = any(key.startswith(SOURCE_OF) for run in used for key in run.manifest.hashes)
    command = ["jaxformer", "ablate", str(folder / "study.yaml"), "--out", f"{root}-again"]
    same_scale = (earlier.get("metric"), earlier.get("split")) == (metric, config.split)
    return Plan(
        name=earlier.get("name", root.name),
        metric=metric,
        higher_is_better=metrics[metric],
        split=config.split,
        seeds=seeds,
        max_seeds=None,
        margin=config.margin,
        learning_rates=rates,
        grid={},
        # study.json has what the tokenizer and `init_from` filled in.
        base=merge({}, base | _resolved(files.read_json(root / "study.json")["base"])),
        command=shlex.join(command + ["--plugin", "FILE.py"] * plugins),
        references=earlier["references"] if same_scale else {},
        notes=earlier.get("notes", []),
        environment=earlier.get("environment", {}),
        variants=variants,
    )


def _groups(root: epath.Path) -> list[dict[int, StoredRun]]:
    """The sound runs of each folder under runs/, by seed."""
    groups: dict[str, dict[int, StoredRun]] = collections.defaultdict(dict)
    for path in stored_runs.run_paths(root):
        try:
            run = stored_runs.read_run(root, path)
        except InputError:
            continue  # The report counts it among the runs that have yet to end.
        if run and not run.manifest.replanned:
            groups[path.rpartition("/")[0]][run.settings["seed"]] = run
    return list(groups.values())


def _holds(run: StoredRun, name: str, settings: Settings) -> bool:
    """Whether the run is of that variant. Paths are left out, since they are stored absolute."""
    stored = _DEFAULTS | flatten(run.settings)
    decided = ("optimizer.", "decoding.", "train.steps", "train.batch_", "runtime.precision")
    inherited = () if stored["init_from"] else ("model.",)
    keys = {key for key in _DEFAULTS | stored if key.startswith(decided + inherited)}
    keys = (keys - {"model.vocab_size"}) | {key for key in settings if key.startswith("model.")}
    wanted = _DEFAULTS | settings
    return run.slug == stored_runs.first_release_slug(name) and all(
        _same(stored.get(key), wanted.get(key)) for key in keys if _is_comparable(key, wanted)
    )


def _is_comparable(key: str, wanted: Settings) -> bool:
    """An optional section, such as model.rope_scaling, is stored with its defaults filled in."""
    return key in wanted or key.startswith("model.options.") or key.count(".") < 2


def _same(stored: Any, written: Any) -> bool:
    return stored == written or str(stored).lower() == str(written).lower()


def _resolved(identity: Settings) -> Settings:
    return {key: value for key, value in identity.items() if key.startswith("model.")}


def _path(run: StoredRun | None) -> str:
    return run.path if run else "runs/not-started"
