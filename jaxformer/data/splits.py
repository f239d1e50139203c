"""The text of one split, and how a validation split is held out from the training data."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxformer.data import cache
from jaxformer.data.readers.lines import BLOCK
from jaxformer.data.texts import Texts
from jaxformer.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """A range of bytes in a language model's documents."""

    texts: Texts
    start: int
    stop: int

    @property
    def hash(self) -> str:
        """Depends on the text alone."""
        return cache.digest(self.texts.hash, self.start, self.stop)

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Text of bounded size, each piece with whether its document ends after it."""
        bounds, at = self.texts.bounds(), self.start
        for block in self.texts.blocks(self.start, self.stop):
            first, last = np.searchsorted(bounds, [at, at + len(block)], side="right")
            start = 0
            for end in (bounds[first:last] - at).tolist():
                yield block[start : end - 1].decode(), True
                start = end
            if start < len(block):
                yield block[start:].decode(), False
            at += len(block)


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Some rows of a table, in their order."""

    texts: Texts
    indices: np.ndarray

    @functools.cached_property
    def hash(self) -> str:
        """Depends on the text alone."""
        mask = np.zeros(self.texts.records, bool)
        mask[self.indices] = True
        return cache.digest(self.texts.hash, np.packbits(mask).tobytes().hex())

    def column(self, column: int) -> Iterator[str]:
        """Texts or sources (0); labels or targets (1)."""
        return self.texts.rows(column, self.indices)

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Each text, as a document that ends there."""
        return ((text, True) for text in self.column(0))

    def places(self, rows: list[int] | np.ndarray) -> str:
        """Where the first few of these rows came from."""
        return self.texts.places(self.indices[rows])


SplitText = Span | Selection


def hold_out_rows(
    texts: Texts,
    fraction: float,
    minimum: str,
    *,
    strata: Sequence[str] | None = None,
    most: int | None = None,
) -> tuple[Selection, Selection]:
    """(train, valid), with `fraction` of each stratum's rows in valid, and at most `most`.

    `minimum` tells the user how much data that takes.
    """
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    order = np.random.RandomState(0).permutation(texts.records)
    groups = [order]
    if strata is not None:
        members: dict[str, list[int]] = {}
        for index in order.tolist():
            members.setdefault(strata[index], []).append(index)
        groups = [np.array(group) for group in members.values()]
    held = np.zeros(texts.records, bool)
    for group in groups:
        size = min(max(1, round(fraction * len(group))), len(group) - 1)
        held[group[:size][:most]] = True
    if not held.any():
        raise InputError(
            f"{texts.files[0]} is too short to hold out a validation split, which takes at least "
            f"{minimum}. Add data, check the columns, or set data.valid."
        )
    return Selection(texts, np.flatnonzero(~held)), Selection(texts, np.flatnonzero(held))


def hold_out_tail(texts: Texts, fraction: float) -> tuple[Span, Span]:
    """(train, valid), with about the last `fraction` of the characters in valid."""
    cut = _tail(texts, fraction)
    return Span(texts, 0, cut), Span(texts, cut, int(texts.bounds()[-1]))


def _tail(texts: Texts, fraction: float) -> int:
    """The byte where the last `fraction` of the characters starts, or a document start near it."""
    bounds = texts.bounds()
    total = texts.characters + texts.records - 1
    wanted, cut = total - int(total * (1 - fraction)), int(bounds[-1]) - 1
    while wanted > 0 and cut > 0:
        size = min(BLOCK, cut)
        block = np.fromfile(texts.folder / "0.txt", np.uint8, size, offset=cut - size)
        starts = np.flatnonzero(block & 0xC0 != 0x80)
        cut -= size - (int(starts[-wanted]) if wanted <= len(starts) else 0)
        wanted -= len(starts)
    after = int(np.searchsorted(bounds, cut))
    near = [int(bounds[i]) for i in (after - 1, after) if 0 < i < texts.records]
    near = [start for start in near if abs(start - cut) <= (bounds[-1] - cut) // 2]
    return min(near, key=lambda start: abs(start - cut), default=cut)
