"""A study: one base run, its variants, and the seeds and rates to try them with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxformer.config.files import (
    Overrides,
    Settings,
    beside,
    find_file,
    flatten,
    merge,
    parse_overrides,
    parse_yaml,
    presets,
    read_settings,
)
from jaxformer.config.run import RunConfig
from jaxformer.config.schema import Count, Positive, Seed, all_keys, from_dict, section
from jaxformer.errors import InputError, suggest

# Rates are chosen on a seed of their own, so that the choice cannot flatter a verdict.
TUNING_SEED = 999_999


@section
class StudyConfig:
    """What a study file says besides `base` and `variants`."""

    seeds: Count | tuple[Seed, ...] = 3
    margin: Positive | None = None
    learning_rates: tuple[Positive, ...] | None = None
    metric: str | None = None
    split: Literal["valid", "test"] = "valid"
    batch_seeds: bool | None = None

    def __post_init__(self) -> None:
        for key in ("seeds", "learning_rates"):
            values = getattr(self, key)
            if isinstance(values, tuple) and (not values or len(set(values)) < len(values)):
                raise InputError(f"{key} is {list(values)}. List at least one, and each only once.")

    def seed_list(self, first: int) -> list[int]:
        """The seeds of the verdict. A count starts from the base run's seed."""
        count = self.seeds
        seeds = list(range(first, first + count) if isinstance(count, int) else count)
        if TUNING_SEED in seeds:
            raise InputError(f"The seed {TUNING_SEED} is kept for choosing rates. Use another.")
        return seeds


def read_study(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()
) -> tuple[StudyConfig, Settings, dict[str, Settings]]:
    """A study's own settings, its base run's settings, and each variant's dotted changes.

    In the file and in `overrides` alike, a key that is not the study's own changes the base.
    """
    if isinstance(source, Mapping):
        values, near = dict(source), Path()
    elif str(source) in presets() and str(source) not in presets("studies"):
        raise InputError(f"{source} is a run, not a study. Name it as `base:` in a study file.")
    else:
        path = find_file(source, "studies").resolve()
        values, near = parse_yaml(path.read_bytes(), path), path.parent
    changes = parse_overrides(overrides)
    variants = _variants(values.pop("variants", None), near)
    base = read_settings(changes.pop("base", values.pop("base", {})), near=near)

    own, own_keys = {}, all_keys(StudyConfig)
    known = {*own_keys, "base", "variants", *(key.split(".")[0] for key in all_keys(RunConfig))}
    for layer in (beside(flatten(values), near), changes):
        for key in list(layer):
            head, _, rest = key.partition(".")
            if head not in known and not any(k.endswith(f".{key}") for k in all_keys(RunConfig)):
                raise InputError(f"Unknown key {key!r}. {suggest(head, known)}")
            if key in own_keys:
                own[key] = layer.pop(key)
            elif head == "variants":
                name, _, setting = rest.partition(".")
                if not setting:
                    raise InputError("Add a variant as in variants.two-heads.model.heads=2.")
                variants.setdefault(name, {})[setting] = layer.pop(key)
        base = merge(base, layer)

    study = from_dict(StudyConfig, own)
    if not variants:
        raise InputError("A study needs `variants:`, of which the first is the baseline.")
    shared = {"task", "seed", *(["optimizer.learning_rate"] if study.learning_rates else [])}
    for name, variant in variants.items():
        for key in shared & variant.keys():
            raise InputError(f"The variant {name!r} sets {key}, which the study sets for all.")
    return study, base, variants


def _variants(given: Any, near: Path) -> dict[str, Settings]:
    example = "as in `one-head: {model.heads: 1}`"
    if not isinstance(given or {}, Mapping):
        raise InputError(f"`variants` maps each name to its changes, {example}.")
    variants = {}
    for name, changes in (given or {}).items():
        if name is None or isinstance(name, bool):
            raise InputError(f"YAML read a variant's name as {name}. Put the name in quotes.")
        if not isinstance(changes or {}, Mapping):
            raise InputError(f"The variant {name!r} must map keys to values, {example}.")
        variants[str(name)] = beside(flatten(changes or {}), near)
    return variants
