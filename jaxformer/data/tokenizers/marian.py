"""Marian's tokenizer, which comes as a SentencePiece model and a separate list of ids."""

import struct
from collections import defaultdict
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from jaxformer.errors import InputError

# Field numbers in SentencePiece's ModelProto and in the messages inside it.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_CHARACTER_MAP = 2
# The settings that we rely on, by message and field. Each value is also the field's default.
_ASSUMED = {
    "model_type": (_TRAINER, 3, 1),  # Unigram
    "split_by_whitespace": (_TRAINER, 22, 1),
    "treat_whitespace_as_suffix": (_TRAINER, 24, 0),
    "byte_fallback": (_TRAINER, 35, 0),
    "add_dummy_prefix": (_NORMALIZER, 3, 1),
    "remove_extra_whitespaces": (_NORMALIZER, 4, 1),
}
_NORMAL, _USER_DEFINED = 1, 4
# For each character of a piece that only the target language has: any other cut is better.
_LAST_RESORT = -1000.0


class UnsupportedError(InputError):
    """The files are whole, but no pipeline would cut text as they do."""


def build(source_model: bytes, ids: dict[str, int], separate: bool) -> tokenizers.Tokenizer:
    """Cuts text as source.spm does, into the `ids` of vocab.json, and decodes either language."""
    from google.protobuf.message import DecodeError

    try:
        model = _fields(source_model)
        messages = {n: _fields(b"".join(model[n])) for n in (_TRAINER, _NORMALIZER)}
        pieces = [_fields(piece) for piece in model[_PIECES]]
        if not model[_NORMALIZER]:  # It comes last, so a cut between two fields loses it.
            raise DecodeError
    except DecodeError:
        raise ValueError("its source.spm is damaged") from None

    reasons = [
        f"source.spm has an unusual {name}"
        for name, (message, field, value) in _ASSUMED.items()
        if messages[message][field] not in ([], [value])
    ]
    if any(piece[_TYPE] == [_USER_DEFINED] for piece in pieces):
        reasons.append("source.spm has user-defined symbols")
    if separate:
        reasons.append("its two languages have separate vocabularies")
    elif not {"<unk>", "</s>"} <= ids.keys() or set(ids.values()) != set(range(len(ids))):
        reasons.append("vocab.json is missing or incomplete")
    if reasons:
        raise UnsupportedError(f"Marian's tokenizer cannot be read, since {' and '.join(reasons)}.")

    scores = {
        piece[_TEXT][0].decode(): struct.unpack("<f", struct.pack("<I", *piece[_SCORE] or [0]))[0]
        for piece in pieces
        if piece[_TYPE] in ([], [_NORMAL])
    }
    return _pipeline(ids, scores, b"".join(messages[_NORMALIZER][_CHARACTER_MAP]))


def _pipeline(
    ids: dict[str, int], scores: dict[str, float], characters: bytes
) -> tokenizers.Tokenizer:
    vocabulary = [
        (piece, scores.get(piece, _LAST_RESORT * len(piece)))
        for piece in sorted(ids, key=ids.__getitem__)
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, ids["<unk>"], False))
    backend.normalizer = normalizers.Sequence(
        [
            *([normalizers.Precompiled(characters)] if characters else []),
            normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""),
        ]
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A $B </s>", special_tokens=[("</s>", ids["</s>"])]
    )
    backend.add_special_tokens([name for name in ("</s>", "<unk>", "<pad>") if name in ids])
    # A multilingual model is told its target language by a first token such as >>fra<<.
    codes = [piece for piece in ids if piece.startswith(">>") and piece.endswith("<<")]
    backend.add_tokens([tokenizers.AddedToken(code, normalized=False) for code in codes])
    return backend


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """The values of a protocol buffer's fields by number, which needs no schema."""
    from google.protobuf import empty_pb2, unknown_fields

    fields = defaultdict(list)
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields
