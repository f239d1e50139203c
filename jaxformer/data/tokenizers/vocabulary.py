"""Builds the character, byte and BPE tokenizers as `tokenizers` pipelines."""

import random
from collections.abc import Iterable, Iterator

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxformer.errors import InputError, suggest

KINDS = ("char", "byte", "bpe")
PAD, BOS, EOS, UNK, MASK = "<pad>", "<s>", "</s>", "<unk>", "<mask>"
TEMPLATES = {
    "lm": "$A",
    "translation": f"$A {EOS}",
    "classification": f"{BOS} $A",
    "masked_lm": f"{BOS} $A",
}
# Merges are learnt from at most this much text, which bounds the trainer's memory.
SAMPLE_BYTES = 16 << 20
_PIECE = 4096


def byte_symbols() -> list[str]:
    """The printable character that stands for each of the 256 bytes in a byte-level vocabulary."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def code_points(text: str) -> np.ndarray:
    """[len(text)] uint32."""
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def build(
    kind: str, texts: Iterable[str], task: str, vocab_size: int, lowercase: bool
) -> tokenizers.Tokenizer:
    """A pipeline whose first ids are <pad>, <s>, </s> and, where needed, <unk> and <mask>."""
    if kind not in KINDS:
        raise InputError(f"{kind!r} is not a kind of tokenizer. {suggest(kind, KINDS)}")
    if task not in TEMPLATES:
        raise InputError(f"{task!r} is not a task. {suggest(task, TEMPLATES)}")
    specials = [PAD, BOS, EOS, UNK] if kind == "char" else [PAD, BOS, EOS]
    specials += [MASK] * (task == "masked_lm")
    symbols = _characters(texts, lowercase) if kind == "char" else byte_symbols()
    vocab = {token: i for i, token in enumerate(specials + symbols)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], unk_token=UNK if UNK in vocab else None))
    if lowercase:
        backend.normalizer = normalizers.Lowercase()
    if kind == "char":
        backend.decoder = decoders.Fuse()
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=kind == "bpe"
        )
        backend.decoder = decoders.ByteLevel()
    if kind == "bpe":
        if vocab_size < len(vocab):
            raise InputError(
                f"data.vocab_size is {vocab_size}, but byte-level BPE starts from {len(vocab)} "
                "tokens. Raise it, or use data.tokenizer=char."
            )
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=specials,
            initial_alphabet=symbols,
            show_progress=False,
        )
        backend.train_from_iterator(_sample(texts), trainer)
    backend.add_special_tokens(specials)
    backend.post_processor = processors.TemplateProcessing(
        single=TEMPLATES[task], special_tokens=[(BOS, vocab[BOS]), (EOS, vocab[EOS])]
    )
    return backend


def _characters(texts: Iterable[str], lowercase: bool) -> list[str]:
    seen = np.zeros(0x110000, bool)
    for text in texts:
        seen[code_points(text)] = True
    found = "".join(map(chr, np.flatnonzero(seen)))
    return sorted(set(normalizers.Lowercase().normalize_str(found) if lowercase else found))


def _sample(texts: Iterable[str]) -> list[str]:
    """Every piece of a small corpus, or a fixed, even sample of a large one."""
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    share, size = 1.0, 0
    for text in texts:
        for piece in _pieces(text):
            if (ticket := draw()) < share:
                kept.append((ticket, piece))
                size += len(piece.encode())
            while size > SAMPLE_BYTES:
                share *= 0.8
                kept = [item for item in kept if item[0] < share]
                size = sum(len(item[1].encode()) for item in kept)
    return [piece for _, piece in kept]


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _PIECE:
        space = text.rfind(" ", start + 1, start + _PIECE)
        end = space if space > 0 else start + _PIECE
        yield text[start:end]
        start = end
    yield text[start:]
