"""Tokenises much text at once, to the same ids as `Tokenizer.encode` gives."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxformer.data.tokenizers import fast_encode
from jaxformer.data.tokenizers.tokenizer import Tokenizer
from jaxformer.data.warnings import SHOWN, count

# The library holds some 200 bytes for each character in flight.
BATCH = 1 << 20
PIECE = 1 << 15
# How many characters on each side of a cut may bear on the tokens there.
_CONTEXT = 128
_WORD_END = re.compile(r"(?<=\S)\s")


class BulkEncoder:
    """Encodes texts without their template, and counts what becomes the unknown token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
        self.kind = fast_encode.own_kind(tokenizer)
        self._encode: fast_encode.Encode = self._by_library
        if self.kind == "bpe":
            self._encode = fast_encode.by_word(tokenizer, self.dtype)
        elif self.kind:
            self._encode = fast_encode.by_table(tokenizer, self.kind, self.dtype)
        self._unknown = 0
        self._unknown_characters: set[str] = set()

    def documents(self, pieces: Iterable[tuple[str, bool]]) -> Iterator[tuple[np.ndarray, bool]]:
        """The ids of documents that come in pieces, each with whether its document ends there."""
        cut_anywhere = self.kind in ("char", "byte")
        recut = ((text, 0, ends) for text, ends in pieces) if cut_anywhere else self._recut(pieces)
        while batch := _take(recut):
            texts, skips, ends = zip(*batch, strict=True)
            encoded = [ids[skip:] for ids, skip in zip(self._encode(texts), skips, strict=True)]
            self._count_unknown(texts, encoded)
            yield from zip(encoded, ends, strict=True)

    def notes(self) -> list[str]:
        """A note on the text so far that the vocabulary lacks, if any."""
        if not self._unknown:
            return []
        examples = ", ".join(map(repr, sorted(self._unknown_characters)[:SHOWN]))
        unit = "unknown character" if self.kind else "unknown piece"
        token = self.tokenizer.pieces([self.tokenizer.unk_id or 0])[0]
        return [f"{count(self._unknown, unit)} became {token}{f' ({examples})' * bool(examples)}."]

    def _by_library(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self.tokenizer.encode_batch(texts, special=False)
        return [np.array(ids, self.dtype) for ids in encoded]

    def _count_unknown(self, texts: Sequence[str], encoded: list[np.ndarray]) -> None:
        unknown = self.tokenizer.unk_id
        if unknown in (None, self.tokenizer.eos_id):
            return
        found = int(np.count_nonzero(np.concatenate(encoded) == unknown))
        self._unknown += found
        if found and len(self._unknown_characters) < SHOWN:
            seen = list(set().union(*texts))
            pairs = zip(seen, self._encode(seen), strict=True)
            self._unknown_characters.update(character for character, ids in pairs if unknown in ids)

    def _recut(self, pieces: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, int, bool]]:
        """Cuts long documents between tokens: (text, leading ids to drop, whether it ends).

        Each text repeats the end of the one before, so it is not tokenised as a beginning.
        """
        text, skip = "", 0
        for piece, ends in pieces:
            text, start = text + piece, 0
            while len(text) - start > PIECE + _CONTEXT:
                cut, context, following = self._find_cut(text, start + PIECE)
                yield text[start:cut], skip, False
                start, skip = cut - context, following
            text = text[start:]
            if ends:
                yield text, skip, True
                text, skip = "", 0
        if text:
            yield text, skip, False

    def _find_cut(self, text: str, near: int) -> tuple[int, int, int]:
        """A place whose tokens ignore what follows, and its context in characters and in ids."""
        words = [match.start() for match in _WORD_END.finditer(text, near - PIECE // 8, near)]
        for cut in itertools.chain(words[:-9:-1], range(near, near - _CONTEXT, -1)):
            before = self.tokenizer.encode(text[cut - _CONTEXT : cut], special=False)
            around = self.tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT], special=False)
            if around[: len(before)] == before:
                return cut, _CONTEXT, len(before)
        return near, 0, 0


def _take(items: Iterator[tuple[str, int, bool]]) -> list[tuple[str, int, bool]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item[0]) + 16
        if size >= BATCH:
            break
    return batch
