"""The part of a run's key that its settings cannot give: its traced programs, and its tokens.

Source code says too little, since it may call a helper or read a global, and too much, since it
has comments. A traced program holds exactly the operations, constants and initialisers.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from pathlib import Path

import jax

import jaxformer
from jaxformer.config import RunConfig, Settings, to_dict
from jaxformer.data.cache import digest
from jaxformer.nn.runtime import resolve
from jaxformer.runs import files
from jaxformer.runs.folder import WATCHING, RunFolder
from jaxformer.training.compiled_step import CompiledStep
from jaxformer.training.prepared_run import PreparedRun

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_JAX_OPTIONS = (
    *("jax_default_matmul_precision", "jax_enable_x64", "jax_default_prng_impl"),
    *("jax_threefry_partitionable", "jax_use_shardy_partitioner"),
)
# A Pallas kernel is embedded with the file names and line numbers of its callers.
_KERNEL_BODY = re.compile(r"((?:tpu_custom_call|triton|mosaic_gpu)\w*\(.*?backend_config = ).*")


@dataclasses.dataclass(frozen=True)
class Trace:
    """Hashes of what a run computes, whatever its seed and learning rate.

    lowered: of its initialisation, its training step and its scoring, as they are compiled.
    program: of those, and of the optimizer's numbers that they are given.
    tracer: of all that shapes those besides the user's own code: libraries, devices and settings.
    tokens: of every split as it is tokenised.
    """

    lowered: str
    program: str
    tracer: str
    tokens: str


@dataclasses.dataclass(frozen=True)
class Record:
    """key.json, which says what a stored run is known to have computed.

    programs: its program under each tracer that has trained it or replayed it.
    began_with: the settings of its first steps that a resume may change.
    """

    tokens: str | None = None
    programs: dict[str, str] = dataclasses.field(default_factory=dict)
    began_with: Settings = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, folder: RunFolder) -> "Record":
        """The folder's record, which is empty if it has none."""
        return cls(**files.read_json(folder.key) or {})

    def has(self, trace: Trace) -> bool:
        """Whether the run is known to compute just that."""
        return self.tokens == trace.tokens and trace.program in self.programs.values()

    def write(self, folder: RunFolder, trace: Trace) -> None:
        """Stores this record, with `trace` added to it."""
        programs = self.programs | {trace.tracer: trace.program}
        record = dataclasses.replace(self, tokens=trace.tokens, programs=programs)
        files.write_json(folder.key, dataclasses.asdict(record))


def resumable_settings(config: RunConfig) -> Settings:
    """The settings that change the numbers and yet may change on a resume. Call it under a mesh."""
    return {
        "train.steps": config.train.steps,
        "train.micro_batches": config.train.micro_batches,
        "runtime.precision": resolve(config.runtime).precision,
    }


def began_with(folder: RunFolder) -> Settings:
    """A stored run's `resumable_settings` in its first steps, as far as they are on record."""
    stored, replanned = folder.settings(), folder.manifest().replanned
    return Record.read(folder).began_with or {
        "train.steps": replanned[0]["planned_steps"] if replanned else stored["train"]["steps"],
        "train.micro_batches": stored["train"]["micro_batches"],
        "runtime.precision": stored["runtime"]["precision"],
    }


def trace_run(run: PreparedRun, compiled: CompiledStep) -> Trace:
    """Lowers the run's programs, which JAX then need not do again to compile them."""
    forms = run.train_batches(compiled.sharder.shards).shapes
    longest = max(forms, key=lambda form: form["inputs"][0][1])
    batch = compiled.abstract_batch({k: jax.ShapeDtypeStruct(*v) for k, v in longest.items()})
    with jax.set_mesh(compiled.mesh):
        lowered = [compiled.lower_start(), compiled.step.lower(compiled.abstract_state, batch)]
        if "valid" in run.task.corpus.splits:
            params = compiled.whole(compiled.abstract_state)
            lowered += run.task.lower_scoring(params, "valid", compiled.sharder)
        runtime = repr(resolve(run.config.runtime))
    program = hashlib.sha256()
    for part in lowered:
        program.update(_KERNEL_BODY.sub(r"\1", part.as_text()).encode())
    shared = program.hexdigest()
    program.update(b"".join(number.tobytes() for number in jax.tree.leaves(compiled.numbers)))

    settings = to_dict(run.config) | {"seed": None}
    settings["optimizer"]["learning_rate"] = None
    settings["train"] |= {key.removeprefix("train."): None for key in WATCHING}
    devices = [compiled.mesh.devices.flat[0].device_kind, dict(compiled.mesh.shape)]
    options = [str(jax.config.values.get(name)) for name in _JAX_OPTIONS]
    tracer = digest([_libraries(), options, devices, runtime, settings])
    return Trace(
        shared, program.hexdigest(), tracer[:16], digest(run.task.corpus.token_hashes)[:16]
    )


@functools.cache
def _libraries() -> str:
    """Our own source stands for our version, since a clone changes without a release."""
    source = hashlib.sha256()
    for path in sorted(Path(jaxformer.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return " ".join([source.hexdigest(), *map(importlib.metadata.version, _LIBRARIES)])
