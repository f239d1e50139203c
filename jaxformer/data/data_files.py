"""From `data.train`, `data.valid` and `data.test` to the text of each split."""

import dataclasses
import difflib
import os
from collections.abc import Collection
from pathlib import Path

from jaxformer.config import DataConfig
from jaxformer.data.datasets import named
from jaxformer.data.formats import DataFormat
from jaxformer.data.readers import records
from jaxformer.data.splits import SplitText
from jaxformer.data.texts import Texts, read_texts
from jaxformer.data.warnings import ReadWarnings, count
from jaxformer.errors import InputError

SPLITS = ("train", "valid", "test")


@dataclasses.dataclass(frozen=True)
class _Source:
    """Paths, or a named set's split. `held_out` takes only the validation share of it."""

    patterns: tuple[str, ...] = ()
    data_set: tuple[str, str] | None = None
    held_out: bool = dataclasses.field(default=False, compare=False)


def read_splits(
    data_format: DataFormat, config: DataConfig, wanted: Collection[str]
) -> tuple[dict[str, SplitText], dict[str, list[str]]]:
    """The text of each wanted split that exists, and the notes from reading it."""
    sources = _sources(data_format, config)
    if "train" not in sources and ("train" in wanted or not sources.keys() & set(wanted)):
        raise InputError(
            f"data.{'train' if 'train' in wanted else next(iter(wanted))} is not set. Give a "
            f"file, folder or glob, or one of: {', '.join(_names(data_format))}."
        )
    held_out = [source for source in sources.values() if source.held_out]
    found: dict[str, SplitText] = {}
    notes: dict[str, list[str]] = {}
    read: dict[_Source, Texts] = {}
    for split, source in sources.items():
        if split not in wanted:
            continue
        notes[split] = []
        if source not in read:
            read[source] = _read(data_format, source, config, f"data.{split}", notes[split])
        texts = read[source]
        if source.held_out:
            found[split] = data_format.hold_out(texts, config.valid_fraction, notes[split])[1]
        elif split == "train" and source in held_out:
            found[split] = data_format.hold_out(texts, config.valid_fraction, [])[0]
        else:
            found[split] = data_format.whole(texts)
    return found, notes


def _sources(data_format: DataFormat, config: DataConfig) -> dict[str, _Source]:
    sources = {}
    own = named.DATA_SETS.get(config.train) if isinstance(config.train, str) else None
    for split in SPLITS:
        value = getattr(config, split)
        if value is None and own and split in own.splits:
            value = config.train
        if value is not None:
            sources[split] = _source(data_format, split, value)
        elif split == "valid" and "train" in sources:
            sources[split] = dataclasses.replace(sources["train"], held_out=True)
    return sources


def _source(data_format: DataFormat, split: str, value: str | tuple[str, str]) -> _Source:
    if not isinstance(value, str):
        if not data_format.parallel:
            raise InputError(
                f"data.{split} is a pair of files, which is for task=translation. Give several "
                "files as a folder or a glob."
            )
        return _Source(patterns=value)
    name, _, chosen = value.partition(":")
    if name not in named.DATA_SETS:
        return _Source(patterns=(value,))
    data_set, chosen = named.DATA_SETS[name], chosen or split
    if data_set.format.roles != data_format.roles:
        raise InputError(
            f"{name} is a data set for task={data_set.format.task}, and this is "
            f"task={data_format.task}. Change the task, or choose from: "
            f"{', '.join(_names(data_format))}."
        )
    if chosen in data_set.splits:
        return _Source(data_set=(name, chosen))
    if chosen == "valid":
        return _Source(data_set=(name, "train"), held_out=True)
    known = [f"{name}:{s}" for s in SPLITS if s in data_set.splits or s == "valid"]
    raise InputError(
        f"{name} has no {chosen} split. Set data.{split} to one of {', '.join(known)}."
    )


def _read(
    data_format: DataFormat, source: _Source, config: DataConfig, key: str, said: list[str]
) -> Texts:
    notes = ReadWarnings()
    if source.data_set:  # The settings for users' own files are not about these.
        groups, config = [named.fetch(*source.data_set)], DataConfig(documents=config.documents)
    else:
        only_tables = not data_format.plain_text and len(source.patterns) == 1
        sides = [records.find_files(pattern, only_tables, notes) for pattern in source.patterns]
        for pattern, files in zip(source.patterns, sides, strict=True):
            if not files:
                raise InputError(_not_found(data_format, key, pattern))
        if len(sides[0]) != len(sides[-1]):
            raise InputError(
                f"{key} names {count(len(sides[0]), 'source file')} but "
                f"{count(len(sides[1]), 'target file')}. They are paired in order of name."
            )
        groups = list(zip(*sides, strict=True))
    texts = read_texts(data_format.read, data_format.roles, groups, config)
    said += notes.sentences() + texts.notes
    return texts


def _names(data_format: DataFormat) -> list[str]:
    return [name for name, s in named.DATA_SETS.items() if s.format.roles == data_format.roles]


def _not_found(data_format: DataFormat, key: str, pattern: str) -> str:
    path = Path(pattern)
    if pattern and os.path.isdir(path):
        return f"The folder {pattern} in {key} is empty. Check the path."
    if "://" in pattern:
        return f"{key} is an address, {pattern}. Download the file and give its path."
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    known = [*_names(data_format), *(str(path.parent / name) for name in beside)]
    nearest = difflib.get_close_matches(pattern, known, n=1, cutoff=0.8)
    hint = (
        f"Did you mean {nearest[0]!r}?"
        if nearest
        else f"Named sets: {', '.join(_names(data_format))}."
    )
    return f"No file matches {pattern!r} in {key}, looking from {Path.cwd()}. {hint}"
