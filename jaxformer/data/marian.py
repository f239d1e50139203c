"""Marian's tokenizer, which comes as a SentencePiece model and a vocab.json, as a pipeline."""

import struct
from collections.abc import Iterator
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

# Field numbers in SentencePiece's ModelProto and its parts.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE = 1, 2
_MODEL_TYPE, _UNIGRAM = 3, 1
_CHARACTER_MAP = 2


def build(source_model: bytes, vocab: dict[str, int]) -> tokenizers.Tokenizer:
    """Splits text as the source side does, into the ids of the vocabulary that both sides share."""
    fields = list(_fields(source_model))
    specs = {number: dict(_fields(value)) for number, value in fields if number != _PIECES}
    if specs[_TRAINER].get(_MODEL_TYPE, _UNIGRAM) != _UNIGRAM:
        raise ValueError("its source.spm is not a unigram model")
    pieces = (dict(_fields(value)) for number, value in fields if number == _PIECES)
    scores = {p[_TEXT].decode(): struct.unpack("<f", p.get(_SCORE, bytes(4)))[0] for p in pieces}
    tokens = {i: token for token, i in vocab.items()}
    ordered = [tokens.get(i, f"<unused{i}>") for i in range(max(tokens) + 1)]
    # The target side's own pieces score so badly that only a lone character is ever chosen.
    scored = [(token, scores.get(token, -100.0 * len(token) ** 2)) for token in ordered]
    backend = tokenizers.Tokenizer(models.Unigram(scored, vocab["<unk>"]))
    if character_map := specs[_NORMALIZER].get(_CHARACTER_MAP):
        backend.normalizer = normalizers.Precompiled(character_map)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace()
    languages = [token for token in vocab if token.startswith(">>") and token.endswith("<<")]
    backend.add_special_tokens([t for t in ("</s>", "<unk>", "<pad>", *languages) if t in vocab])
    backend.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", vocab["</s>"])]
    )
    return backend


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and the integer or bytes of each field in a protocol buffer."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while True:
            byte, at = message[at], at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while at < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            yield number, varint()
        else:
            size = varint() if kind == 2 else {1: 8, 5: 4}[kind]
            yield number, message[at : at + size]
            at += size
