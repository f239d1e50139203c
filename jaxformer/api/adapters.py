"""Exporting a LoRA run's adapters, apart from its base model."""

import logging
import os

from flax.traverse_util import flatten_dict

from jaxformer.errors import InputError
from jaxformer.hub.differences import differences
from jaxformer.hub.peft import export_peft
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.stored_model import StoredModel, is_run, read_architecture, read_joined
from jaxformer.tasks import TASKS

logger = logging.getLogger(__name__)

# Settings that transformers' class for a classifier brings, whatever the base's config says.
_OF_THE_HEAD = ("pooling", "pooler", "pooler_activation", "causal", "head_bias")


def export_adapters(run: str | os.PathLike[str], folder: str | os.PathLike[str]) -> str:
    """Writes a folder for PEFT. Returns transformers' class for the base model."""
    stored = read_architecture(run) if is_run(run) else None
    if stored is None or not stored.config.lora.rank:
        raise InputError(
            f"{run} is not a run with lora.rank, so it has no adapters. Use --format hf."
        )
    config, model = stored.config, stored.model
    if config.init_from is None:
        raise InputError(f"{run} has no init_from, so no base model exists. Use --format hf.")
    _check_base(stored, config.init_from)
    trained = flatten_dict(TASKS[config.task].tuning(config, model).trained, sep="/")
    whole = [path for path in trained if not path.endswith(("_lora_a", "_lora_b"))]
    base = None if is_run(config.init_from) else config.init_from
    tokenizer = RunFolder(run).tokenizer()
    name = export_peft(folder, model, read_joined(run), whole, base, tokenizer, stored.labels)
    if base is None:
        logger.info("For its base model, export %s with --format hf.", config.init_from)
    if config.train.frozen_dtype == "bfloat16":
        logger.info("It was trained on the base model's matrices rounded to bfloat16.")
    return name


def _check_base(stored: StoredModel, base: str) -> None:
    """An adapter holds no config, so the base must compute what the run did without it."""
    try:
        theirs = read_architecture(base).config.model
    except InputError as error:
        logger.warning("The base model could not be compared with the run's: %s", error)
        return
    changed = differences(stored.model, stored.model.clone(config=theirs))
    if keys := [key for key in changed if not (stored.labels and key in _OF_THE_HEAD)]:
        raise InputError(
            f"The run changed model.{keys[0]} from that of {base}, which an adapter cannot say. "
            "Use --format hf, which merges the adapters into the weights."
        )
