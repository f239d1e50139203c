"""A study's variants: listed by name, or made from a grid, and then edited by overrides."""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxformer.config.files import Settings, beside, flatten
from jaxformer.config.run import RunConfig
from jaxformer.errors import InputError, suggest

Grid = dict[str, list[Any]]

_MOST_VARIANTS = 1000
# A name, a key and a value, for error messages.
_EXAMPLES = {"variant": ("one-head", "model.heads", 1), "size": ("large", "model.width", 96)}
_GRID_EXAMPLE = "as in `grid: {model.norm: [layernorm, rmsnorm]}`"
_SECTIONS = {"against", "variants", *(field.name for field in dataclasses.fields(RunConfig))}


@dataclasses.dataclass(frozen=True)
class Variants:
    """Each variant's dotted changes, the controls that were named, and the grid if any."""

    changes: dict[str, Settings]
    against: dict[str, str]
    grid: Grid


def read_variants(listed: Any, edits: Settings, near: Path) -> Variants:
    """The variants under `variants:`, with `edits`, whose keys start `variants.` or `grid.`."""
    if edits.get("variants", ...) is None:  # So that an override can put a grid in their place.
        listed, edits = None, {key: value for key, value in edits.items() if key != "variants"}
    grid = _grid({key: value for key, value in edits.items() if key.split(".")[0] == "grid"})
    cells = {name: beside(changes, near) for name, changes in grid_cells(grid).items()}
    variants = {name: dict(changes) for name, changes in cells.items()}
    for name, changes in named_changes(listed, "variant").items():
        variants.setdefault(name, {}).update(beside(changes, near))
    for key, value in edits.items():
        if key.split(".")[0] == "variants":
            apply_edit(variants, key.removeprefix("variants").removeprefix("."), value, "variant")
    if not variants:
        raise InputError("A study needs `variants:`, of which the first is the baseline.")
    if len(variants) > _MOST_VARIANTS:
        raise InputError(f"A study may have {_MOST_VARIANTS:,} variants, not {len(variants):,}.")

    against = {name: own.pop("against", None) for name, own in variants.items()}
    controls = {name: str(control) for name, control in against.items() if control is not None}
    _check_controls(list(variants), controls)
    for name, changes in variants.items():
        if grid and changes != cells.get(name):
            raise InputError(
                f"A grid takes the place of variants, but this study also has the variant {name!r}."
                " Remove one of the two; variants=null removes every listed variant."
            )
    return Variants(variants, controls, grid)


def grid_cells(grid: Grid) -> dict[str, Settings]:
    """Every combination of the factors' values, by name. The first has each one's first value."""
    if not grid:
        return {}
    labels = factor_names(grid)
    cells = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return {", ".join(f"{labels[k]} {as_text(v)}" for k, v in cell.items()): cell for cell in cells}


def factor_names(keys: Iterable[str]) -> dict[str, str]:
    """A short name for each dotted key: without `model.`, which most of them start with."""
    return {key: key.removeprefix("model.") for key in keys}


def as_text(value: Any) -> str:
    """A setting's value, the way the command line takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def named_changes(given: Any, noun: str) -> dict[str, Settings]:
    """The dotted changes under each name in `variants:` or `sizes:`."""
    example = "as in `{}: {{{}: {}}}`".format(*_EXAMPLES[noun])
    if not isinstance(given or {}, Mapping):
        raise InputError(f"`{noun}s` maps each name to its changes, {example}.")
    for name, count in collections.Counter(map(str, given or {})).items():
        if count > 1:
            raise InputError(f"Two {noun}s are named {name!r}. Rename one of them.")
        if not name.strip():
            raise InputError(f"A {noun} has no name. Give it one, {example}.")
    found = {}
    for name, changes in (given or {}).items():
        if not isinstance(changes or {}, Mapping):
            raise InputError(f"The {noun} {name!r} must map keys to values, {example}.")
        found[str(name)] = flatten(changes or {})
    return found


def apply_edit(named: dict[str, Settings], key: str, value: Any, noun: str) -> None:
    """Applies `variants.KEY=value` or `sizes.KEY=value`."""
    if key in named and value is None:
        del named[key]
        return
    if value == {}:
        named.setdefault(key, {})
        return
    name, setting = split_name(key, named)
    if setting.split(".")[0] not in _SECTIONS and value is None:
        raise InputError(f"There is no {noun} {key!r} to leave out. {suggest(key, named)}")
    if not setting or key in named:
        name, setting, value = _EXAMPLES[noun]
        raise InputError(
            f"Add a {noun} as in {noun}s.{name}.{setting}={value}, or leave one out with "
            f"{noun}s.{name}=null."
        )
    named.setdefault(name, {})[setting] = value


def split_name(key: str, names: Collection[str]) -> tuple[str, str]:
    """The two parts of NAME.SETTING. A name may hold dots: it ends where a setting starts."""
    splits = [(key[:at], key[at + 1 :]) for at, mark in enumerate(key) if mark == "." and at]
    settings = [(name, rest) for name, rest in splits if rest.split(".")[0] in _SECTIONS]
    existing = [(name, rest) for name, rest in settings if name in names]
    return existing[-1] if existing else (settings or splits or [(key, "")])[0]


def _grid(edits: Settings) -> Grid:
    if edits.pop("grid", None) is not None:
        raise InputError(f"`grid` maps each key to a list of its values, {_GRID_EXAMPLE}.")
    grid = {key.removeprefix("grid."): values for key, values in edits.items()}
    for key, values in grid.items():
        if not isinstance(values, list) or len(values) < 2:
            raise InputError(
                f"The grid gives {key} as {values!r}. List two or more values, {_GRID_EXAMPLE}, "
                "or set a single one in the base."
            )
    if (cells := math.prod(map(len, grid.values()))) > _MOST_VARIANTS:
        raise InputError(
            f"The grid has {cells:,} cells, and the limit is {_MOST_VARIANTS:,}. Use fewer values."
        )
    for key, values in grid.items():
        if len(set(map(as_text, values))) < len(values) or max(map(values.count, values)) > 1:
            raise InputError(f"The grid gives {key} as {values}. List each value only once.")
    return grid


def _check_controls(names: list[str], against: dict[str, str]) -> None:
    for name, control in against.items():
        if name == names[0]:
            raise InputError(
                f"The first variant, {name!r}, is the baseline, so it cannot have `against`. "
                "Remove that, or put another variant first."
            )
        if control == name:
            raise InputError(f"The variant {name!r} is set against itself. Name another variant.")
        if control not in names:
            raise InputError(
                f"The variant {name!r} is set against {control!r}, which is not in the study. "
                f"{suggest(control, [other for other in names if other != name])}"
            )
