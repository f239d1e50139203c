"""A study from start to end: prepare and check it, train what its plan wants, and report."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from etils import epath

from jaxformer.config import Settings, to_dict
from jaxformer.config.study import Study
from jaxformer.distributed import hosts
from jaxformer.errors import RunError
from jaxformer.judging.ladder import rungs_wanted
from jaxformer.judging.table import Rung
from jaxformer.planning.preflight import preflight
from jaxformer.runs import files
from jaxformer.runs.results import environment
from jaxformer.studies import folder as stored
from jaxformer.studies.checking import Checker
from jaxformer.studies.expansion import Expanded, Prepare, expand_study, preparer
from jaxformer.studies.outline import Outline
from jaxformer.studies.progress import StudyProgress
from jaxformer.studies.queue import Queue
from jaxformer.studies.repeat import Kit
from jaxformer.studies.results import Results
from jaxformer.studies.reuse import with_stored_runs
from jaxformer.studies.rungs import expand_rung
from jaxformer.studies.scores import choose_scores
from jaxformer.studies.shards import Shard
from jaxformer.studies.trunks import shared_trunks
from jaxformer.studies.worker import work
from jaxformer.training import agreement
from jaxformer.training.loop.progress import Display
from jaxformer.training.loop.signals import stop_requests

logger = logging.getLogger(__name__)


def run_study(
    name: str, study: Study, out: str | os.PathLike[str], progress: bool, shard: Shard | None = None
) -> dict[str, Any]:
    """Trains what `out` does not hold yet, and returns the content of results.json.

    While the runs of other shards are missing, a `shard` returns only how many.
    """
    with Display(progress) as display:
        root, shown = files.as_path(out), StudyProgress(display)
        compiles = shard is None and not (root / "runs").exists()  # Else some may not be needed.
        try:
            opened = open_study(name, study, root, shown, shard, compiles=compiles)
        except KeyboardInterrupt:
            raise RunError("Interrupted. Run the same command again to resume.") from None
        # First, as opening the folder may move the very copies of plug-ins that were passed.
        configs = (program.run.config for program in opened.checker.programs.values())
        kit = Kit.gather(study, configs, out, opened.outline.environment["versions"])
        folder = stored.StudyFolder.open(opened.root, study, opened.outline, opened.base)
        folder.write_kit(kit)
        outline = dataclasses.replace(
            opened.outline,
            command=kit.command(folder.subset),
            notes=[stored.SUBSET_NOTE] if folder.subset else [],
            environment=opened.outline.environment | kit.facts,
        )
        with stop_requests() as stop:
            results = _train(outline, opened, folder, stop, shard)
            if study.config.extend_control and (extended := _with_rungs(results, opened)):
                results = _train(extended, opened, folder, stop, shard)
    if shard and (missing := sum(map(sum, results.plan.left))):
        return {"shard": str(shard), "missing_runs": missing}
    with hosts.together():
        return _report(results, folder)


@dataclasses.dataclass(frozen=True)
class Opened:
    """A study that is prepared and checked. base: what pins its folder to one base run."""

    root: epath.Path
    sizes: list[Expanded]
    base: Settings
    prepare: Prepare
    checker: Checker
    outline: Outline


def open_study(
    name: str,
    study: Study,
    root: epath.Path,
    progress: StudyProgress,
    shard: Shard | None = None,
    narrow: Callable[[Expanded], Expanded] | None = None,
    compiles: bool = False,
) -> Opened:
    """Raises for any mistake in the study. It writes nothing.

    narrow: picks the variants to train, for a folder that is not this one study's.
    compiles: whether the first variants' steps are compiled while the others are checked.
    """
    config, prepare = study.config, preparer(root)
    sizes, base = agreement.on_every_host(
        lambda: expand_study(study, prepare), lambda prepared: _facts(study, prepared[0], shard)
    )
    sizes = list(map(narrow, sizes)) if narrow else sizes
    baseline, (metric, scores) = sizes[0].baseline, choose_scores(config, sizes)
    seeds = config.seed_list(baseline.run.config.seed)
    identity = stored.base_identity(base)
    if narrow is None:
        with hosts.together():
            stored.check_same_study(root, identity)
        count = f"up to {len(seeds)}" if config.seed_limit else len(seeds)
        logger.info("Variants × seeds: %d × %s, in %s", len(study.variants), count, root)
    logger.info("The baseline has %s", preflight(*baseline.peek()))
    baseline.run.task.corpus.report_origins()
    checker = Checker(study, metric, progress, [] if compiles else None)
    outline = Outline(
        name=name,
        metric=metric,
        higher_is_better=scores[metric],
        other_metrics={name: higher for name, higher in scores.items() if "." in name},
        seeds=seeds,
        sizes=[checker.outline(size, sizes[0]) for size in sizes],
        max_seeds=config.seed_limit,
        grid=study.factors,
        environment=environment(baseline.meshes[0]),
        **{k: getattr(config, k) for k in ("split", "margin", "equal", "tokens_per_parameter")},
    )
    wait(checker.compiling or ())  # So that no run's seconds are shared with the compiler.
    checker.compiling = None
    runs = {key: program.run for key, program in checker.programs.items()}
    outline = dataclasses.replace(outline, trunks=shared_trunks(runs, checker.identity))
    for note in dict.fromkeys(note for size in outline.sizes for note in size.notes):
        logger.warning("%s", note)
    return Opened(root, sizes, identity, prepare, checker, outline)


def _train(
    outline: Outline,
    opened: Opened,
    folder: stored.StudyFolder,
    stop: threading.Event,
    shard: Shard | None,
) -> Results:
    checker = opened.checker
    outline = with_stored_runs(outline, checker, opened.root)
    with hosts.together():
        folder.write_outline(checker.study, outline)
        results = Results(opened.root, outline)
    if (before := len(results.ended)) and outline.sizes[-1].beyond is None:
        logger.info("%d runs are already done.", before)
    may_extend = checker.study.config.extend_control and outline.sizes[-1].beyond is None

    def size_ended() -> None:
        done, table = results.plan.sizes_ended, results.plan.table
        if done < len(outline.sizes):
            folder.write_forecast(outline.sizes[done], table)
        elif not (may_extend and rungs_wanted(table)):
            return  # Nothing is left to train, so the final report follows.
        if shard is None and len(results.ended) > before:
            _report(results, folder)
            logger.info("The report now covers the size %r.", outline.sizes[done - 1].name)

    work(Queue(results, checker.programs, shard, checker.progress, stop, size_ended), checker)
    return results


def _with_rungs(results: Results, opened: Opened) -> Outline | None:
    """The outline with the controls that must be trained beyond the ladder, if there are any."""
    own = [dataclasses.astuple(rung) for rung in rungs_wanted(results.plan.table)]
    outline, added = results.outline, []
    for rung in hosts.exchange(own)[0]:
        size, end = expand_rung(Rung(*rung), opened.sizes, opened.prepare)
        added.append(opened.checker.outline(size, opened.sizes[0], beyond=end.name))
    return dataclasses.replace(outline, sizes=outline.sizes + added) if added else None


def _report(results: Results, folder: stored.StudyFolder) -> dict[str, Any]:
    with folder.writing() as writes:
        found, looks = results.judge(stored.read_looks(folder.root), folder.subset or ".")
        if writes:
            stored.write_looks(folder.root, looks)
            stored.write_reports(folder.path, found)
    return found


def _facts(study: Study, sizes: list[Expanded], shard: Shard | None) -> Settings:
    """What several hosts must have in common."""
    facts = to_dict(study.config) | {"variants": list(study.variants), "--shard": str(shard)}
    facts |= {"sizes": list(study.sizes), "tune": study.tune}
    for size in sizes:
        for name, program in size.programs():
            own = agreement.run_facts(program.run.config, program.run.hashes)
            own["the number of devices"] = program.meshes[0].size
            where = "" if size.name is None else f" at {size.name!r}"
            facts |= {f"{key} of {name!r}{where}": value for key, value in own.items()}
    return facts
