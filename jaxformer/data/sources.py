"""From `data.train`, `data.valid` and `data.test` to the text of each split."""

import dataclasses
import difflib
import os
from collections.abc import Collection
from pathlib import Path

from jaxformer.config import DataConfig
from jaxformer.data import splits
from jaxformer.data.datasets import named
from jaxformer.data.readers import records
from jaxformer.data.texts import Texts, read_texts
from jaxformer.data.warnings import Notes, count
from jaxformer.errors import InputError

SPLITS = ("train", "valid", "test")


@dataclasses.dataclass(frozen=True)
class _Source:
    """Paths, or a named set's split. `carved` takes only the validation share of it."""

    patterns: tuple[str, ...] = ()
    data_set: tuple[str, str] | None = None
    carved: bool = dataclasses.field(default=False, compare=False)


def read_splits(
    task: str, config: DataConfig, wanted: Collection[str]
) -> tuple[dict[str, splits.Part], dict[str, list[str]]]:
    """The text of each wanted split that exists, and the notes from reading it."""
    sources = _sources(task, config)
    if "train" not in sources and ("train" in wanted or not sources.keys() & set(wanted)):
        raise InputError(
            f"data.{'train' if 'train' in wanted else next(iter(wanted))} is not set. Give a "
            f"file, folder or glob, or one of: {', '.join(_names(task))}."
        )
    carved = [source for source in sources.values() if source.carved]
    found: dict[str, splits.Part] = {}
    notes: dict[str, list[str]] = {}
    read: dict[_Source, Texts] = {}
    for split, source in sources.items():
        if split not in wanted:
            continue
        notes[split] = []
        if source not in read:
            read[source] = _read(task, source, config, f"data.{split}", notes[split])
        texts = read[source]
        if source.carved or (split == "train" and source in carved):
            found[split] = splits.carve(task, texts, config.valid_fraction)[source.carved]
        else:
            found[split] = splits.whole(task, texts)
        capped = round(config.valid_fraction * texts.records) > splits.MOST_VALID_PAIRS
        if source.carved and task == "translation" and capped:
            notes[split].append(
                f"held out {splits.MOST_VALID_PAIRS:,} pairs, the most that data.valid_fraction "
                "takes. For more, set data.valid."
            )
    return found, notes


def _sources(task: str, config: DataConfig) -> dict[str, _Source]:
    sources = {}
    own = named.DATA_SETS.get(config.train) if isinstance(config.train, str) else None
    for split in SPLITS:
        value = getattr(config, split)
        if value is None and own and split in own.splits:
            value = config.train
        if value is not None:
            sources[split] = _source(task, split, value)
        elif split == "valid" and "train" in sources:
            sources[split] = dataclasses.replace(sources["train"], carved=True)
    return sources


def _source(task: str, split: str, value: str | tuple[str, str]) -> _Source:
    if not isinstance(value, str):
        if task != "translation":
            raise InputError(
                f"data.{split} is a pair of files, which is for task=translation. Give several "
                "files as a folder or a glob."
            )
        return _Source(patterns=value)
    name, _, chosen = value.partition(":")
    if name not in named.DATA_SETS:
        return _Source(patterns=(value,))
    data_set, chosen = named.DATA_SETS[name], chosen or split
    if data_set.task != task:
        raise InputError(
            f"{name} is a data set for task={data_set.task}, and this is task={task}. Change the "
            f"task, or choose from: {', '.join(_names(task))}."
        )
    if chosen in data_set.splits:
        return _Source(data_set=(name, chosen))
    if chosen == "valid":
        return _Source(data_set=(name, "train"), carved=True)
    known = [f"{name}:{s}" for s in SPLITS if s in data_set.splits or s == "valid"]
    raise InputError(
        f"{name} has no {chosen} split. Set data.{split} to one of {', '.join(known)}."
    )


def _read(task: str, source: _Source, config: DataConfig, key: str, said: list[str]) -> Texts:
    notes = Notes()
    if source.data_set:  # The settings for users' own files are not about these.
        groups, config = [named.fetch(*source.data_set)], DataConfig(documents=config.documents)
    else:
        only_tables = task != "lm" and len(source.patterns) == 1
        sides = [records.find_files(pattern, only_tables, notes) for pattern in source.patterns]
        for pattern, files in zip(source.patterns, sides, strict=True):
            if not files:
                raise InputError(_not_found(task, key, pattern))
        if len(sides[0]) != len(sides[-1]):
            raise InputError(
                f"{key} names {count(len(sides[0]), 'source file')} but "
                f"{count(len(sides[1]), 'target file')}. They are paired in order of name."
            )
        groups = list(zip(*sides, strict=True))
    texts = read_texts(task, groups, config)
    said += notes.sentences() + texts.notes
    return texts


def _names(task: str) -> list[str]:
    return [name for name, data_set in named.DATA_SETS.items() if data_set.task == task]


def _not_found(task: str, key: str, pattern: str) -> str:
    path = Path(pattern)
    if pattern and os.path.isdir(path):
        return f"The folder {pattern} in {key} is empty. Check the path."
    if "://" in pattern:
        return f"{key} is an address, {pattern}. Download the file and give its path."
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    known = [*_names(task), *(str(path.parent / name) for name in beside)]
    nearest = difflib.get_close_matches(pattern, known, n=1, cutoff=0.8)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Named sets: {', '.join(_names(task))}."
    return f"No file matches {pattern!r} in {key}, looking from {Path.cwd()}. {hint}"
