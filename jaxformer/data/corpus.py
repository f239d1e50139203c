"""Prepares a run's data: reads it, splits it, trains the tokenizer and tokenises, each once."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxformer.config import DataConfig
from jaxformer.data import cache
from jaxformer.data.documents import Documents
from jaxformer.data.examples import Labelled, Pairs
from jaxformer.data.overlap import find_overlap
from jaxformer.data.sources import SPLITS, read_splits
from jaxformer.data.splits import Part, Selection, Span
from jaxformer.data.tokenizers import vocabulary
from jaxformer.data.tokenizers.tokenizer import Tokenizer
from jaxformer.data.warnings import count, listing
from jaxformer.errors import InputError

Split = Documents | Labelled | Pairs


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """A run's tokenised splits. `hashes` depend on their text alone; `notes` are for the user."""

    tokenizer: Tokenizer
    labels: tuple[str, ...] | None
    splits: dict[str, Split]
    hashes: dict[str, str]
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        """What was prepared, as JSON values."""
        splits = {n: split.summary() | {"hash": self.hashes[n]} for n, split in self.splits.items()}
        return {
            "vocab_size": self.tokenizer.vocab_size,
            "labels": list(self.labels) if self.labels else None,
            "splits": splits,
            "notes": self.notes,
            "cache": str(cache.cache_dir()),
        }


def prepare(
    task: str,
    config: DataConfig,
    length: int,
    *,
    tokenizer: Tokenizer | None = None,
    labels: Sequence[str] | None = None,
    splits: Sequence[str] = SPLITS,
) -> Corpus:
    """Those of `splits` that exist, in rows of at most `length` tokens.

    The tokenizer and the labels come from the training split unless they are given.
    """
    if config.prefix and task != "translation":
        raise InputError("data.prefix goes before a translator's source. Remove it for this task.")
    if tokenizer is None and config.tokenizer not in vocabulary.KINDS:
        tokenizer = _load_tokenizer(config)
    learns = tokenizer is None or (task == "classification" and labels is None)
    parts, notes = read_splits(task, config, [*splits, "train"] if learns else splits)
    if task == "classification" and "train" in parts:
        found = _labels(parts["train"], notes["train"])
        labels = found if labels is None else labels
    tokenizer = tokenizer or _train_tokenizer(task, config, parts["train"])
    made = {}
    for name, part in parts.items():
        if name in splits:
            made[name] = split = _split(task, name, part, tokenizer, length, config, labels or ())
            notes[name] += split.notes
            if name != "train" and "train" in parts:
                notes[name] += find_overlap(parts["train"], part, config.documents == "line")
    return Corpus(
        tokenizer,
        tuple(labels) if labels and task == "classification" else None,
        made,
        {name: parts[name].hash for name in made},
        [f"{name}: {note}" for name in parts for note in notes[name]],
    )


def _split(
    task: str,
    name: str,
    part: Part,
    tokenizer: Tokenizer,
    length: int,
    config: DataConfig,
    labels: Sequence[str],
) -> Split:
    if isinstance(part, Selection) and task == "translation":
        return Pairs(part, tokenizer, length, config.prefix, training=name == "train")
    if isinstance(part, Selection):
        if name == "train" and (new := sorted(set(part.column(1)) - set(labels))):
            raise InputError(
                f"The training data has labels that this model lacks: {listing(new, len(new))}. "
                "Start a new run for the changed data."
            )
        return Labelled(part, tokenizer, length, labels)
    split = Documents(part, tokenizer, length)
    if name == "train" and split.tokens <= length:
        raise InputError(
            f"The training text is too short: it has {count(split.tokens, 'token')}, and one row "
            f"takes {length + 1}. Add text, or lower model.max_len."
        )
    if not split.targets:
        raise InputError(
            f"The {name} split is too short: it has no token to predict. Add text, or raise "
            "data.valid_fraction."
        )
    return split


def _labels(train: Part, notes: list[str]) -> list[str]:
    assert isinstance(train, Selection)
    counts, file = collections.Counter(train.column(1)), train.texts.files[0]
    labels = sorted(counts)
    if len(labels) < 2:
        raise InputError(
            f"Every row of {file} has the label {labels[0]!r}, and a classifier needs at least "
            "two. Check data.label_column."
        )
    if rare := [repr(label) for label in labels if counts[label] == 1]:
        few = count(len(rare), "label")
        notes.append(f"{few} with one training example ({listing(rare, len(rare))}).")
    spellings = collections.Counter(label.casefold() for label in labels)
    if twins := [repr(label) for label in labels if spellings[label.casefold()] > 1]:
        notes.append(
            f"labels that differ only in letter case are separate classes "
            f"({listing(sorted(twins, key=str.casefold), len(twins))})."
        )
    return labels


def _load_tokenizer(config: DataConfig) -> Tokenizer:
    if config.lowercase:
        raise InputError(
            f"data.lowercase cannot change the ready-made tokenizer {config.tokenizer}. Set it to "
            "false, or use data.tokenizer=bpe."
        )
    if config.tokenizer.lower().rstrip("s") in (*vocabulary.KINDS, "character"):
        raise InputError(f"data.tokenizer is {config.tokenizer!r}. Write char, byte or bpe.")
    try:
        return Tokenizer.load(config.tokenizer)
    except InputError as error:
        raise InputError(f"data.tokenizer is not char, byte or bpe, and: {error}") from None


def _train_tokenizer(task: str, config: DataConfig, train: Part) -> Tokenizer:
    def texts() -> Iterator[str]:
        if isinstance(train, Span):
            yield from (text for text, _ in train.pieces())
            return
        yield from (config.prefix + text for text in train.column(0))
        if task == "translation":
            yield from train.column(1)

    options: dict[str, Any] = {"task": task, "lowercase": config.lowercase}
    if config.tokenizer == "bpe":
        options["vocab_size"] = config.vocab_size
    folder, _ = cache.entry(
        "tokenizer",
        [train.hash, config.tokenizer, config.prefix, options],
        lambda out: Tokenizer.train(config.tokenizer, texts(), **options).save(out),
    )
    return Tokenizer.load(folder)
