"""Faster routes to the ids of our own tokenizers, for corpora of gigabytes."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxformer.data.tokenizers import vocabulary
from jaxformer.data.tokenizers.tokenizer import Tokenizer

Encode = Callable[[Sequence[str]], list[np.ndarray]]

# Byte-level BPE never merges a word with the space after it. To Python alone, 1C to 1F are space.
_WORD = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]++|\s+")
# How much text is remembered as words, which bounds the memory that they take.
REMEMBERED = 8 << 20


def own_kind(tokenizer: Tokenizer) -> str | None:
    """`char`, `byte` or `bpe` if the pipeline is exactly one that we build."""
    if not tokenizer.backend.encode_special_tokens:
        return None

    def design(backend: Any) -> list[Any]:
        pipeline = json.loads(backend.to_str())
        model = pipeline["model"] | {"vocab": None}
        model["merges"] = bool(model.get("merges"))
        return [model, *(pipeline[key] for key in ("normalizer", "pre_tokenizer", "added_tokens"))]

    theirs, lowercase = design(tokenizer.backend), tokenizer.backend.normalizer is not None
    task = "lm" if tokenizer.mask_id is None else "masked_lm"
    for kind in vocabulary.KINDS:
        if theirs == design(vocabulary.build(kind, ["ab"], task, 260 + (task != "lm"), lowercase)):
            return kind
    return None


def by_table(tokenizer: Tokenizer, kind: str, dtype: np.dtype) -> Encode:
    """Looks up the id of each character or byte."""
    vocab, normalizer = tokenizer.backend.get_vocab(), tokenizer.backend.normalizer
    if kind == "byte":
        table = np.array([vocab[symbol] for symbol in vocabulary.byte_symbols()], dtype)
    else:
        table = np.full(0x110000, vocab[vocabulary.UNK], dtype)
        for token, i in vocab.items():
            if len(token) == 1:
                table[ord(token)] = i

    def encode(text: str) -> np.ndarray:
        if normalizer:
            text = text.lower() if text.isascii() else normalizer.normalize_str(text)
        if kind == "byte":
            return table[np.frombuffer(text.encode(), np.uint8)]
        return table[vocabulary.code_points(text)]

    return lambda texts: [encode(text) for text in texts]


def by_word(tokenizer: Tokenizer, dtype: np.dtype) -> Encode:
    """Asks the library about each distinct word once."""
    known: dict[str, bytes] = {}
    size = 0

    def encode(texts: Sequence[str]) -> list[np.ndarray]:
        nonlocal size
        if size > REMEMBERED:
            known.clear()
            size = 0
        words = [_WORD.findall(text) for text in texts]
        new = list(set().union(*words).difference(known))
        size += sum(map(len, new))
        for word, ids in zip(new, tokenizer.encode_batch(new, special=False), strict=True):
            known[word] = np.array(ids, dtype).tobytes()
        return [np.frombuffer(b"".join(map(known.__getitem__, row)), dtype) for row in words]

    return encode
