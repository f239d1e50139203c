import random

import numpy as np
import pytest
import tokenizers

from jaxformer.data import Tokenizer
from jaxformer.data.tokenizers import bulk_encode, fast_encode

WORDS = ["the", "cat's", "ΟΔΟΣ", "İz", "Straße", "12", "😀", "猫", "</s>", "...", "\0"]
GAPS = [" ", " ", " ", "  ", "\n", "\n\n   ", "\t", "", "\x1c", "\xa0", "\x85 ", "\u180e", "\u3000"]


def prose(words, gaps=GAPS, seed=0):
    draw = random.Random(seed)
    return "".join(draw.choice(WORDS) + draw.choice(gaps) for _ in range(words))


def in_pieces(tokenizer, text):
    pieces = [(text[i : i + 777], i + 777 >= len(text)) for i in range(0, len(text), 777)]
    chunks, ends = zip(*bulk_encode.BulkEncoder(tokenizer).documents(pieces), strict=True)
    assert len(chunks) > 5 and ends[-1] and sum(ends) == 1
    return np.concatenate(chunks).tolist()


def sentencepiece_style():
    """Marks the start of every text and merges across spaces, as Llama 2's does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=120, show_progress=False)
    backend.train_from_iterator([prose(500)], trainer)
    return Tokenizer.from_backend(backend)


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_the_shortcuts_equal_the_library(kind, lowercase, monkeypatch):
    monkeypatch.setattr(bulk_encode, "PIECE", 600)
    monkeypatch.setattr(bulk_encode, "BATCH", 3000)
    monkeypatch.setattr(fast_encode, "REMEMBERED", 1000)
    tokenizer = Tokenizer.train(kind, [prose(2000)], lowercase=lowercase)
    assert bulk_encode.BulkEncoder(tokenizer).kind == kind
    text = prose(2000, seed=1) + "".join(map(chr, range(0x600))) + "PLAIN Text " * 200
    assert in_pieces(tokenizer, text) == tokenizer.encode(text)


@pytest.mark.parametrize("gaps", [GAPS, [""]], ids=["words", "no-spaces"])
@pytest.mark.parametrize("style", ["ours", "sentencepiece"])
def test_a_long_document_gets_the_ids_of_the_whole_text(style, gaps, monkeypatch):
    monkeypatch.setattr(bulk_encode, "PIECE", 600)
    monkeypatch.setattr(bulk_encode, "BATCH", 3000)
    if style == "ours":
        tokenizer = Tokenizer.train("bpe", [prose(500)], vocab_size=330)
    else:
        tokenizer = sentencepiece_style()
    text = prose(6000, gaps, seed=2)
    assert in_pieces(tokenizer, text) == tokenizer.encode(text)
