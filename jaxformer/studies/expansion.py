"""From a study's settings to its variants, each checked before anything is trained."""

import dataclasses
import functools
from typing import Any

import jax

from jaxformer.config import Settings
from jaxformer.config.files import merge
from jaxformer.config.study import StudyConfig
from jaxformer.distributed.mesh import build_mesh
from jaxformer.errors import InputError, suggest
from jaxformer.planning.memory import runs_that_fit
from jaxformer.planning.placement import device_counts, on_fewest
from jaxformer.planning.preflight import preflight
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import PreparedRun, prepare_run


@dataclasses.dataclass(frozen=True)
class Variant:
    """One row of the table. `programs` has its compiled step on each mesh that works on it."""

    name: str
    changes: Settings
    job: PreparedRun
    programs: list[CompiledStep]


def expand(
    base: Settings, changes: dict[str, Settings], roles_by_name: bool = False
) -> list[Variant]:
    """Prepares each variant's data, and shares the devices out among the variants."""
    variants = []
    for index, (name, change) in enumerate(changes.items()):
        try:
            job = prepare_run(merge(base, change), roles_by_name=roles_by_name)
            counts = device_counts(job.config.mesh, jax.local_device_count(), jax.device_count())
            programs = on_fewest(counts, functools.partial(_programs, job, index, len(changes)))
        except InputError as error:
            raise InputError(f"In the variant {name!r}: {error}" if index else str(error)) from None
        variants.append(Variant(name, change, job, programs))
    return variants


def choose_metric(study: StudyConfig, variants: list[Variant]) -> str:
    """The study's metric, if it means the same thing for every variant."""
    first = variants[0].job
    metric = study.metric or next(iter(first.task.metrics))
    if metric not in first.task.metrics:
        raise InputError(
            f"This task has no metric {metric!r}. {suggest(metric, first.task.metrics)}"
        )
    if study.split not in first.task.corpus.splits:
        raise InputError(f"The study is scored on {study.split}, so set data.{study.split}.")

    def differing(fact: Any) -> str | None:
        return next((v.name for v in variants if fact(v.job) != fact(first)), None)

    if name := differing(lambda job: job.hashes.get(f"{study.split} data")):
        raise InputError(
            f"The variant {name!r} has another {study.split} split than the baseline, so their "
            f"scores cannot be compared. Give every variant the same data.{study.split}."
        )
    per_token = metric in first.task.per_token_metrics
    if per_token and (name := differing(lambda job: job.hashes["tokenizer"])):
        raise InputError(
            f"The variant {name!r} has another tokenizer than the baseline, and losses for "
            f"different tokens cannot be compared. Use metric={next(iter(first.task.metrics))}."
        )
    if metric in first.task.text_metrics and (
        name := differing(lambda j: (j.config.data.lowercase, j.config.decoding.bleu_tokenize))
    ):
        raise InputError(
            f"The variant {name!r} changes data.lowercase or decoding.bleu_tokenize, which changes "
            f"what {metric} measures. Set them for the whole study."
        )
    return metric


def _programs(job: PreparedRun, index: int, variants: int, size: int) -> list[CompiledStep]:
    """The steps of variant `index`, each on `size` devices: this host's, unless it takes all."""
    devices = jax.devices() if size == jax.device_count() else jax.local_devices()
    groups = [devices[i : i + size] for i in range(0, len(devices), size)]
    meshes = [build_mesh(job.config.mesh, group) for group in groups]
    first = CompiledStep(job.config, job.task.model, meshes[index % len(meshes)])
    preflight(job, first)
    meshes = meshes[: runs_that_fit(first)]
    # A step is compiled for its devices, so a variant stays on as few as will fill them.
    own = meshes[index::variants] or [meshes[index % len(meshes)]]
    return [
        first if mesh == first.mesh else CompiledStep(job.config, job.task.model, mesh)
        for mesh in own
    ]
